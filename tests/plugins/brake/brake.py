"""A plugin for vLLM and SGLang that slows one process's steps while $BRAKES/PID exists.

A tiny model would otherwise finish its answers before a test could kill it in their middle.
"""

import functools
import os
import time

STEP = 0.25


@functools.cache
def register():
    import torch

    def before_forward(module, _):
        is_last = type(module).__name__ == "LogitsProcessor"
        if is_last and os.path.exists(f"{os.environ['BRAKES']}/{os.getpid()}"):
            time.sleep(STEP)

    torch.nn.modules.module.register_module_forward_pre_hook(before_forward)
