"""Quieting what wakes in an idle engine: torch's process groups, and uvicorn's clock."""

import asyncio
import ctypes
from typing import Any

from shadow_core.in_engine.hooks import Hook, Original

_PR_SET_TIMERSLACK = 29
SLACK_NS = 1_000_000_000
BETWEEN_TICKS = 0.8


def _new_group(original: Original, group_size: int, *args: Any, **kwargs: Any) -> Any:
    """Its thread polls, and in a group of one for nothing. Threads inherit timer slack."""
    if group_size != 1:
        return original(group_size, *args, **kwargs)
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(SLACK_NS), 0, 0, 0)
    try:
        return original(group_size, *args, **kwargs)
    finally:
        prctl(_PR_SET_TIMERSLACK, 0, 0, 0, 0)  # back to this thread's default


async def _tick(original: Original, server: Any, _counter: int) -> Any:
    """uvicorn ticks ten times a second, and renews its Date header at each tenth tick."""
    should_exit = await original(server, 0)
    await asyncio.sleep(0 if should_exit else BETWEEN_TICKS)
    return should_exit


HOOKS = [
    Hook(
        "torch.distributed.distributed_c10d:_new_process_group_helper",
        _new_group,
        ("group_size",),
        fires=False,
    ),
    Hook("uvicorn.server:Server.on_tick", _tick, ("self", "counter"), fires=False),
]
