"""A stand-in with TensorRT-LLM's names, order of calls and process layout, and none of its code."""
