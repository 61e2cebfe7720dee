"""A range of addresses whose pages can be replaced while tensors and graphs point into it."""

import os

from shadow_core.base.errors import OutOfMemory, ShadowError, size_text
from shadow_core.pages.backend import PAGE, Backend, round_up

# A prime number of pages, so that a run of equal tensors all begin on different ones.
SCRATCH = 127 * PAGE


def too_little(backend: Backend, needed: int, purpose: str) -> OutOfMemory:
    return OutOfMemory(
        f"too little memory on {backend.device} for {purpose}: "
        f"{size_text(needed)} needed, {size_text(backend.memory()[0])} free"
    )


class Arena:
    """Addresses are given out in order, so two engines that ask alike get the same offsets."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._capacity = round_up(8 * backend.memory()[1], SCRATCH)
        self.base = backend.reserve(self._capacity)
        self.used = 0
        self._mapped: dict[int, int] = {}
        self._scratch: int | None = None
        self._aliased = 0

    def take(self, size: int) -> int:
        address = self.base + self.used
        self.used += round_up(size)
        if self.used > self._capacity:
            raise ShadowError(f"{size_text(self.used)} is far more than {self.backend.device} has")
        return address

    def map(self, address: int, size: int, fd: int, writable: bool) -> None:
        self.backend.map(address, size, fd, writable)
        self._mapped[address] = size

    def map_private(self, address: int, size: int) -> None:
        fd = self.backend.create(size)
        try:
            self.map(address, size, fd, writable=True)
        finally:
            os.close(fd)

    def alias_scratch(self) -> None:
        """Back all that was taken with one small allocation, over and over."""
        if self._scratch is None:
            try:
                self._scratch = self.backend.create(SCRATCH)
            except OutOfMemory:
                raise too_little(self.backend, SCRATCH, "a shadow's scratch pages") from None
        while self._aliased < self.used:
            self.map(self.base + self._aliased, SCRATCH, self._scratch, writable=True)
            if not self._aliased:
                self.backend.zero(self.base, SCRATCH)
            self._aliased += SCRATCH

    def clear(self) -> None:
        """Unmap everything, once the device has finished with it. The addresses stay ours."""
        self.backend.synchronize()
        while self._mapped:
            self.backend.unmap(*self._mapped.popitem())
        if self._scratch is not None:
            os.close(self._scratch)
        self._scratch, self._aliased = None, 0
