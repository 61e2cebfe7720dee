"""Runs in every process: errors, logs, settings, the worker's folder, sockets and children."""
