"""A plugin for vLLM, whose offloading needs CUDA only for its streams and its kernel that copies.

This supplies those on the CPU. If $BRAKES/die-in-a-copy exists, it dies half way through a copy.
"""

import ctypes
import functools
import os
import signal
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

from shadow_core.in_engine.hooks import Hook, Hooks
from tests.plugins.instant_device import Done

_CPU = "vllm.v1.kv_offload.cpu"


class Amended:
    def __init__(self, real, **own):
        self._real = real
        vars(self).update(own)

    def __getattr__(self, name):
        return getattr(self._real, name)


def copy(sources, targets, sizes, **_):
    order = Path(os.environ["BRAKES"], "die-in-a-copy")
    copies = [*zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True)]
    for number, each in enumerate(copies):
        if number == len(copies) // 2 and order.exists():
            order.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        ctypes.memmove(*each)


def get_worker(_original, spec, caches):
    import torch
    from vllm.v1.kv_offload.cpu import gpu_worker

    streams = {"Stream": Done, "current_stream": Done, "stream": nullcontext}
    gpu_worker.current_platform = Amended(gpu_worker.current_platform, **streams)
    gpu_worker.torch = Amended(torch, Event=Done)
    gpu_worker._select_swap_blocks_fn = lambda *_, **__: copy
    with mock.patch.object(torch.Tensor, "is_xpu", True):
        return spec.create_worker(caches)


@functools.cache
def register():
    Hooks("vllm", [], [Hook(f"{_CPU}.spec:CPUOffloadingSpec.get_worker", get_worker)]).install()
