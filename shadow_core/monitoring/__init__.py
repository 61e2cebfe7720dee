"""How one of our processes watches another. Runs in whichever does the watching."""
