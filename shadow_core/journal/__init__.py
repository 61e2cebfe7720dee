"""The shared record of which KV memory holds which prefix. Runs in engines."""
