"""A small shared file through which an engine process shows that it lives and makes progress.

Its main thread holds a robust mutex there. The kernel frees such a mutex as the thread dies,
before the slow work of freeing the process's memory and closing its descriptors.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import time
from pathlib import Path
from typing import Self

from shadow_core.base.folder import is_locked

_PROCESS_SHARED = _ROBUST = 1
_libc = ctypes.CDLL(None)


class _Layout(ctypes.Structure):
    _fields_ = (("mutex", ctypes.c_char * 64), ("due", ctypes.c_double * 3))


PROCESS, SCHEDULER, FRONTEND = range(3)


class Heartbeat:
    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("r+b") as file:
            self._shared = _Layout.from_buffer(mmap.mmap(file.fileno(), ctypes.sizeof(_Layout)))
        self._due = self._shared.due

    @classmethod
    def create(cls, path: Path) -> Self:
        """Start the calling thread's heartbeat. The file's lock lasts as long as the process."""
        draft = path.with_suffix(".draft")
        fd = os.open(draft, os.O_RDWR | os.O_CREAT, 0o600)
        os.ftruncate(fd, ctypes.sizeof(_Layout))
        fcntl.flock(fd, fcntl.LOCK_EX)
        heartbeat = cls(draft)
        attributes = ctypes.create_string_buffer(64)
        _libc.pthread_mutexattr_init(attributes)
        _libc.pthread_mutexattr_setpshared(attributes, _PROCESS_SHARED)
        _libc.pthread_mutexattr_setrobust(attributes, _ROBUST)
        mutex = ctypes.byref(heartbeat._shared)
        if code := _libc.pthread_mutex_init(mutex, attributes) or _libc.pthread_mutex_lock(mutex):
            raise OSError(code, os.strerror(code))
        heartbeat._path = draft.rename(path)
        return heartbeat

    def beat(self, part: int, allowance: float = 0) -> None:
        """This part has made progress, and its next step may take `allowance` seconds extra."""
        self._due[part] = time.monotonic() + allowance

    def overdue(self) -> float:
        """Seconds since the slowest part that has ever beaten should have done so again."""
        now = time.monotonic()
        return max((now - due for due in self._due if due), default=0.0)

    def wait_for_death(self) -> None:
        """Return once the thread can run no more code."""
        mutex = ctypes.byref(self._shared)
        while is_locked(self._path):  # nobody ever frees a mutex left by an earlier boot
            until = (ctypes.c_long * 2)(int(time.time()) + 2, 0)
            code = _libc.pthread_mutex_timedlock(mutex, until)
            if code == errno.EOWNERDEAD:
                _libc.pthread_mutex_consistent(mutex)
            if code in (0, errno.EOWNERDEAD):
                _libc.pthread_mutex_unlock(mutex)
                return
