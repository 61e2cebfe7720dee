"""Putting an engine's weights and KV cache on shared pages."""
