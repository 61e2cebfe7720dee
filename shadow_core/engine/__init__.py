"""One engine's life: start, park, election, promotion and end."""
