"""Host pages through memfd and mmap."""

import ctypes
import mmap
import os

import psutil

from shadow_core.base import kernel
from shadow_core.base.errors import OutOfMemory
from shadow_core.pages.backend import HOST

_PROT_NONE, _MAP_FIXED, _MAP_NORESERVE = 0, 0x10, 0x4000
_RESERVED = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_long]
_libc.madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]


class HostBackend:
    device = HOST

    def create(self, size: int) -> int:
        if size > self.memory()[0]:  # a memfd fills lazily, and would fail later with a signal
            raise OutOfMemory("the host is out of memory")
        fd = kernel.memory_file("shadow-engine")
        os.ftruncate(fd, size)
        kernel.seal_size(fd)
        return fd

    def reserve(self, size: int) -> int:
        return kernel.checked(_libc.mmap(0, size, _PROT_NONE, _RESERVED, -1, 0))

    def map(self, address: int, size: int, fd: int, writable: bool) -> None:
        access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        kernel.checked(_libc.mmap(address, size, access, mmap.MAP_SHARED | _MAP_FIXED, fd, 0))

    def unmap(self, address: int, size: int) -> None:
        kernel.checked(_libc.mmap(address, size, _PROT_NONE, _RESERVED | _MAP_FIXED, -1, 0))

    def zero(self, address: int, size: int) -> None:
        kernel.checked(_libc.madvise(address, size, mmap.MADV_REMOVE))

    def copy(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def synchronize(self) -> None:
        """Host writes are done when they return."""

    def memory(self) -> tuple[int, int]:
        memory = psutil.virtual_memory()
        return memory.available, memory.total
