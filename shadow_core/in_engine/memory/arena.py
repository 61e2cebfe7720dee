"""A range of addresses whose pages can be replaced while tensors and graphs point into it."""

import os
from collections.abc import Container, Iterator
from contextlib import contextmanager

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
        self.used = self._used_at_end = 0
        self._mapped: dict[int, int] = {}
        self._scratch: int | None = None
        self._scratch_pages: dict[int, int] = {}
        self._aliased = 0

    def take(self, size: int) -> int:
        address = self.base + self.used
        self.used += round_up(size)
        if self.used + self._used_at_end > self._capacity:
            raise ShadowError(f"{size_text(self.used)} is far more than {self.backend.device} has")
        return address

    def take_page_at_end(self) -> int:
        """Far from what `take` gives, and so from the scratch."""
        self._used_at_end += PAGE
        return self.base + self._capacity - self._used_at_end

    def holds(self, address: int) -> bool:
        return 0 <= address - self.base < self._capacity

    def map(self, address: int, size: int, fd: int, writable: bool) -> None:
        self.backend.map(address, size, fd, writable)
        self._mapped[address] = size

    def map_private(self, address: int, size: int) -> None:
        fd = self.backend.create(size)
        try:
            self.map(address, size, fd, writable=True)
        finally:
            os.close(fd)

    def unmap(self, address: int) -> None:
        self.backend.unmap(address, self._mapped.pop(address))

    @contextmanager
    def view(self, size: int, fd: int, writable: bool = True) -> Iterator[int]:
        """The address of these pages, for a while. For an arena that has no other use."""
        self.map(address := self.base + sum(self._mapped.values()), size, fd, writable)
        yield address
        self.backend.synchronize()
        self.unmap(address)

    def alias_scratch(self, but: Container[int] = ()) -> None:
        """Back all that was taken with one small allocation, over and over.

        The pages at the offsets in `but` are real.
        """
        while self._aliased < self.used:
            offsets = range(self._aliased, self._aliased + SCRATCH, PAGE)
            if any(offset in but for offset in offsets):  # an allocation cannot be mapped in part
                for number, offset in enumerate(offsets):
                    if offset in but:
                        self.map_private(self.base + offset, PAGE)
                    else:
                        fd = self._scratch_pages.get(number)
                        self._scratch_pages[number] = self._alias(offset, PAGE, fd)
            else:
                self._scratch = self._alias(self._aliased, SCRATCH, self._scratch)
            self._aliased += SCRATCH

    def _alias(self, offset: int, size: int, fd: int | None) -> int:
        try:
            scratch = self.backend.create(size) if fd is None else fd
        except OutOfMemory:
            raise too_little(self.backend, SCRATCH, "a shadow's scratch pages") from None
        self.map(self.base + offset, size, scratch, writable=True)
        if fd is None:
            self.backend.zero(self.base + offset, size)
        return scratch

    def clear(self, but: Container[int] = ()) -> None:
        """Unmap all but these offsets, once the device has finished. The addresses stay ours."""
        self.backend.synchronize()
        for address in [address for address in self._mapped if address - self.base not in but]:
            self.unmap(address)
        for fd in (self._scratch, *self._scratch_pages.values()):
            if fd is not None:
                os.close(fd)
        self._scratch, self._scratch_pages, self._aliased = None, {}, 0
