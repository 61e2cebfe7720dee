"""Everything in shadow-engine that knows no engine. No name in here is public."""
