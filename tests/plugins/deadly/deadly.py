"""A plugin for vLLM and SGLang that raises in any step that has a certain token, as a bug would."""

import functools

TEXT, TOKEN = "\a", 195  # the tiny model writes it only if a grammar demands it


@functools.cache
def register():
    import torch

    def before_forward(module, inputs):
        if type(module).__name__ == "VocabParallelEmbedding" and TOKEN in inputs[0]:
            raise IndexError("index out of range in self")

    torch.nn.modules.module.register_module_forward_pre_hook(before_forward)
