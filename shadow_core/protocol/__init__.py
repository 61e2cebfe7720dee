"""Everything that passes between two of our processes, and its version."""
