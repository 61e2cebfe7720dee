"""A plugin for vLLM and SGLang that raises in any step that has a certain token, as a bug would."""

import functools

TEXT, TOKEN = "\a", 195  # the tiny model writes it only if a grammar demands it
SALT = "unreadable"


@functools.cache
def register():
    import torch

    def before_forward(module, inputs):
        if type(module).__name__ == "VocabParallelEmbedding" and TOKEN in inputs[0]:
            raise IndexError("index out of range in self")

    torch.nn.modules.module.register_module_forward_pre_hook(before_forward)


@functools.cache
def refuse_to_decode():
    """In vLLM, a request with that salt raises in the thread that reads it."""
    from vllm.v1.serial_utils import MsgpackDecoder

    decode = MsgpackDecoder.decode

    def decode_or_raise(*args):
        if getattr(message := decode(*args), "cache_salt", None) == SALT:
            raise ValueError("a message that cannot be read")
        return message

    MsgpackDecoder.decode = decode_or_raise
