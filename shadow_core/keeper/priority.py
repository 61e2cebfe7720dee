"""Keeping a start from slowing an engine that computes on the same processors."""

import functools
import os
import threading
from contextlib import suppress
from pathlib import Path

LOWER_BY = 10  # niceness, which leaves a start about a tenth of a busy core
_NICEST = 19


@functools.cache
def _can_be_raised_again() -> bool:
    """That takes CAP_SYS_NICE or RLIMIT_NICE. It is tried on a thread, which has its own."""
    allowed = threading.Event()

    def attempt() -> None:
        with suppress(OSError):
            os.nice(1)
            os.nice(-1)
            allowed.set()

    (thread := threading.Thread(target=attempt)).start()
    thread.join()
    return allowed.is_set()


def set_lowered(leader: int, threads: list[int], lowered: bool) -> None:
    """Without the right to undo niceness, they only stop taking a core from another thread."""
    usual = os.getpriority(os.PRIO_PROCESS, 0)
    by = min(LOWER_BY, _NICEST - usual) * lowered
    with suppress(OSError):  # outside a cgroup, Linux may first share the cores among sessions
        Path(f"/proc/{leader}/autogroup").write_text(str(by))
    for thread in threads:
        with suppress(OSError):
            if _can_be_raised_again():
                os.setpriority(os.PRIO_PROCESS, thread, usual + by)
            else:
                policy = os.SCHED_BATCH if lowered else os.SCHED_OTHER
                os.sched_setscheduler(thread, policy, os.sched_param(0))
