"""A worker's place in a fleet."""
