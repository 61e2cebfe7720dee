"""Quieting torch's process groups, each of which has a thread that wakes 100 times a second."""

import ctypes
from typing import Any

from shadow_core.in_engine.hooks import Hook, Original

_PR_SET_TIMERSLACK = 29
SLACK_NS = 1_000_000_000


def _new_group(original: Original, group_size: int, *args: Any, **kwargs: Any) -> Any:
    """A group of one has nothing to poll for. Threads inherit their maker's timer slack."""
    if group_size != 1:
        return original(group_size, *args, **kwargs)
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(SLACK_NS), 0, 0, 0)
    try:
        return original(group_size, *args, **kwargs)
    finally:
        prctl(_PR_SET_TIMERSLACK, 0, 0, 0, 0)  # back to this thread's default


HOOK = Hook(
    "torch.distributed.distributed_c10d:_new_process_group_helper",
    _new_group,
    ("group_size",),
    fires=False,
)
