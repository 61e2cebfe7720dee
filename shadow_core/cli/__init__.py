"""The `shadow-engine` command."""
