"""Calls that conda's Pythons lack, since those are built against an old C library."""

import ctypes
import fcntl
import os

_libc = ctypes.CDLL(None, use_errno=True)
_SYS_PIDFD_OPEN = 434  # on x86-64 and Arm alike
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 2, 4


def checked(result: int) -> int:
    """For a call through a C library that was loaded with `use_errno`."""
    if result == -1:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


def pidfd(pid: int) -> int:
    """A descriptor that is readable once the process has ended."""
    return checked(_libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


def memory_file(name: str) -> int:
    return checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))


def seal_size(fd: int) -> None:
    fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)
