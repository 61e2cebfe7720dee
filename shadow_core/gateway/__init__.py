"""The public port: forwards to the active engine and carries requests over a takeover."""
