"""A stand-in engine for testing the core: an HTTP process and a scheduler, up in under a second.

Its "model" is a hash chain whose state lives in real KV pages and whose key lives in real weight
pages, so a wrong cache or wrong weights give wrong tokens, as they would in a real engine.
"""
