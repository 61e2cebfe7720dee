"""A plugin for vLLM and SGLang that changes engines which start while the file $DRIFT says so.

"layout" stands for a kernel that an engine chose for itself, and "bypass" for an upgrade after
which KV memory is taken without our hook.
"""

import functools
import os
from pathlib import Path

from shadow_core.base.settings import IN_ENGINE_VARIABLE


def _wanted():
    if IN_ENGINE_VARIABLE not in os.environ:
        return ""
    os.environ.setdefault("DRIFTED", Path(os.environ["DRIFT"]).read_text())  # for a whole engine
    return os.environ["DRIFTED"]


@functools.cache
def vllm():
    if _wanted() == "layout":
        from vllm.model_executor.layers.attention import Attention

        def bind(layer, name, value):
            turned = name == "kv_cache" and getattr(value, "ndim", 0) > 2
            super(Attention, layer).__setattr__(name, value.transpose(0, 1) if turned else value)

        Attention.__setattr__ = bind
    elif _wanted() == "bypass":
        from vllm.v1.core.block_pool import BlockPool

        import shadow_plugins.vllm

        shadow_plugins.vllm.register()
        BlockPool.get_new_blocks = BlockPool.get_new_blocks.__wrapped__


def sglang():
    if _wanted() == "layout":
        from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

        TorchNativeAttnBackend.__name__ = "AnotherBackend"
    elif _wanted() == "bypass":
        from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator as Allocator

        import shadow_plugins.sglang

        shadow_plugins.sglang.register()
        Allocator.alloc = Allocator.alloc.__wrapped__
