"""A plugin for vLLM and SGLang with which benchmarks and tests make a step go wrong.

On SIGUSR2 the scheduler's next step does what the file $FAULTS names, in order and parted by
commas. It needs an engine whose scheduler's process has the device. A prompt that begins with the
token DEADLY raises in the scheduler.
"""

import ctypes
import functools
import os
import signal
import time
from pathlib import Path
from typing import Any

from shadow_core.base.settings import IN_ENGINE_VARIABLE
from shadow_core.in_engine.hooks import Hook, Hooks, Original

DEADLY = 30_001
_ADMISSIONS = (
    "vllm.v1.core.sched.scheduler:Scheduler.add_request"
    "|sglang.srt.managers.scheduler:Scheduler._add_request_to_queue"
)


def _admit(original: Original, scheduler: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    tokens = getattr(request, "prompt_token_ids", None) or getattr(request, "origin_input_ids", ())
    if DEADLY in tokens[:1]:
        raise IndexError("a request has met a bug")
    return original(scheduler, request, *args, **kwargs)


def _commit(fault: str, kv: list[Any]) -> None:
    import torch

    device = kv[0].device
    if fault == "raise":
        raise IndexError("a fault of the engine's Python")
    if fault == "segfault":
        ctypes.string_at(0)
    elif fault == "assert":  # an index out of range, which on a GPU shows at some later call
        torch.ones(2, device=device).index_select(0, torch.full((1,), 5, device=device))
    elif fault == "spin" and device.type == "cuda":
        torch.cuda._sleep(1 << 60)
    elif fault == "spin":
        time.sleep(3600)
    elif fault == "flip":  # one bit in the middle of a layer
        layer = kv[len(kv) // 2].view(torch.uint8)
        layer[tuple(size // 2 for size in layer.shape)] ^= 1
    elif fault == "fill":
        for layer in kv:
            layer.fill_(torch.nan)


@functools.cache
def register() -> None:
    if IN_ENGINE_VARIABLE not in os.environ:
        return
    from shadow_core.in_engine.memory.rank import Rank
    from shadow_core.in_engine.pace import Pace

    Hooks("shadow-engine", [], [Hook(_ADMISSIONS, _admit)]).install()
    watch_kv, step_issued = Rank.watch_kv, Pace.step_issued
    kv: list[Any] = []
    due: list[str] = []

    def watching(rank: Rank, tensors: list[Any], units: int) -> None:
        kv.extend(tensors)
        signal.signal(
            signal.SIGUSR2, lambda *_: due.extend(Path(os.environ["FAULTS"]).read_text().split(","))
        )
        watch_kv(rank, tensors, units)

    def issuing(*args: Any) -> None:
        step_issued(*args)
        while due:
            _commit(due.pop(0), kv)

    Rank.watch_kv, Pace.step_issued = watching, issuing  # type: ignore[assignment,method-assign]
