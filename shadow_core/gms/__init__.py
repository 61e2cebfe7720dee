"""The GPU memory service: one process for each device, which holds the shared pages."""
