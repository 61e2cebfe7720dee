"""The layer inside an engine's HTTP server that lets its answers be continued elsewhere."""
