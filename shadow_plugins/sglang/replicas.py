"""Data parallelism: each replica has schedulers and a cache of its own.

With DP attention they are *coupled*: each pass of one's loop waits for all the others.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

from shadow_core.in_engine.hooks import Original
from shadow_plugins.sglang import ranks
from shadow_plugins.sglang.lockstep import Notice

_IDLE_POLL_MS = 500


def make_process(original: Original, process: Any, *args: Any, **kwargs: Any) -> None:
    """0.5 loads no plugin in the process that hands requests to the replicas."""
    if getattr(kwargs.get("target"), "__name__", "") == "run_data_parallel_controller_process":
        kwargs["target"] = functools.partial(_with_plugins, kwargs["target"])
    original(process, *args, **kwargs)


def _with_plugins(run: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    from sglang.srt.plugins import load_plugins

    load_plugins()
    run(*args, **kwargs)


def await_request(original: Original, sock: Any, *args: Any, **kwargs: Any) -> Any:
    """In 0.5 that process would spin, in a parked engine too."""
    sock.poll(_IDLE_POLL_MS)
    return original(sock, *args, **kwargs)


def keep_notice_in_replica(original: Original, receiver: Any, requests: Any) -> Any:
    """What SGLang does not know as a replica's own work, it takes from the first replica."""
    if not (requests and isinstance(requests[0], Notice)):
        return original(receiver, requests)
    work, control = original(receiver, requests[1:])
    return [requests[0], *work], control


class Coupling:
    """A parked replica holds up the others, which could then take no order. So all park at once."""

    def __init__(self, size: int) -> None:
        """Every rank makes it, and only leaders use it. `size` is a replica's count of ranks."""
        self._leaders = ranks.Ranks(range(0, ranks.connect().count, size))

    def all_agree(self, is_ready: bool) -> bool:
        return all(self._leaders.gather(is_ready))

    def wait_for_others(self, obey: Callable[[], object]) -> None:
        """One that lost its journal stays parked, until every replica has been told to go cold."""
        have_come = self._leaders.arrive()
        while not have_come():
            obey()
            time.sleep(0.001)
