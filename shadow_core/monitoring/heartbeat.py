"""A little shared memory through which an engine process shows that it lives and makes progress.

Its main thread holds a robust mutex there. The kernel frees such a mutex as the thread dies,
before the slow work of freeing the process's memory and closing its descriptors.
"""

import ctypes
import errno
import math
import mmap
import os
import time
from collections.abc import Sequence
from typing import Self

from shadow_core.base import kernel

TICK = 0.25  # seconds between a process's beats
PROCESS, SCHEDULER, FRONTEND = range(3)

_PROCESS_SHARED = _ROBUST = 1
_libc = ctypes.CDLL(None)


class _Layout(ctypes.Structure):
    _fields_ = (
        ("mutex", ctypes.c_char * 64),
        ("due", ctypes.c_double * 3),
        ("step_due", ctypes.c_double),
        ("is_coupled", ctypes.c_bool),
    )


class Heartbeat:
    def __init__(self, fd: int) -> None:
        self._shared = _Layout.from_buffer(mmap.mmap(fd, ctypes.sizeof(_Layout)))
        self._due = self._shared.due

    @classmethod
    def create(cls) -> tuple[Self, int]:
        """The calling thread's heartbeat, and the descriptor by which others can see it."""
        fd = kernel.memory_file("shadow-engine-heartbeat")
        os.ftruncate(fd, ctypes.sizeof(_Layout))
        heartbeat = cls(fd)
        attributes = ctypes.create_string_buffer(64)
        _libc.pthread_mutexattr_init(attributes)
        _libc.pthread_mutexattr_setpshared(attributes, _PROCESS_SHARED)
        _libc.pthread_mutexattr_setrobust(attributes, _ROBUST)
        mutex = ctypes.byref(heartbeat._shared)
        if code := _libc.pthread_mutex_init(mutex, attributes) or _libc.pthread_mutex_lock(mutex):
            raise OSError(code, os.strerror(code))
        return heartbeat, fd

    def beat(self, part: int, allowance: float = 0) -> None:
        """This part has made progress, and its next step may take `allowance` seconds extra."""
        self._due[part] = time.monotonic() + allowance

    def overdue(self, scheduler_due: float = 0) -> float:
        """Seconds since the slowest part that has ever beaten should have done so again."""
        now, dues = time.monotonic(), list(self._due)
        dues[SCHEDULER] = max(dues[SCHEDULER], scheduler_due)
        return max((now - due for due in dues if due), default=0.0)

    @property
    def is_coupled(self) -> bool:
        """Whether its scheduler's steps wait for those of the engine's other schedulers."""
        return bool(self._shared.is_coupled)

    @is_coupled.setter
    def is_coupled(self, value: bool) -> None:
        self._shared.is_coupled = value

    def expect_step(self, by: float) -> None:
        """By earlier steps, the one in hand is late at this moment.

        0 if there is no step, and infinite if there is no telling.
        """
        self._shared.step_due = by

    @property
    def step_due(self) -> float:
        return float(self._shared.step_due)

    def reading(self) -> list[float]:
        return [*self._due, self.step_due, float(self.is_coupled)]

    def is_dead(self, wait: float = 0) -> bool:
        """Whether the thread can run no more code, now or within `wait` seconds."""
        mutex = ctypes.byref(self._shared)
        until = (ctypes.c_long * 2)(*divmod(time.time_ns() + int(wait * 1e9), 10**9))
        code = _libc.pthread_mutex_timedlock(mutex, until)
        if code == errno.EOWNERDEAD:
            _libc.pthread_mutex_consistent(mutex)
        elif code:
            return False
        _libc.pthread_mutex_unlock(mutex)
        return True


class Mirror(Heartbeat):
    """Of a process on another host, by the readings that come from there."""

    def __init__(self) -> None:
        super().__init__(-1)
        self._moments: dict[
            float, float
        ] = {}  # theirs, on our clock; one that stands keeps its own

    def follow(self, reading: list[float], taken_at: float) -> None:
        *theirs, is_coupled = reading
        shift = time.monotonic() - taken_at + 2 * TICK  # the next reading may take that long
        self._moments = {due: self._moments.get(due, due and due + shift) for due in theirs}
        *self._due[:], self._shared.step_due = (self._moments[due] for due in theirs)
        self.is_coupled = bool(is_coupled)


def overdue(engine: Sequence[Heartbeat]) -> float:
    """Of a whole engine. A coupled scheduler has as long as the one with the longest step."""
    latest = max((beat._due[SCHEDULER] for beat in engine if beat.is_coupled), default=0)
    return max((beat.overdue(latest * beat.is_coupled) for beat in engine), default=0)


def step_due(engine: Sequence[Heartbeat]) -> float:
    """The moment at which a step of a whole engine's is late."""
    dues = [beat.step_due for beat in engine if not beat.is_coupled]
    dues.append(max((beat.step_due for beat in engine if beat.is_coupled), default=0))
    return min(filter(None, dues), default=math.inf)
