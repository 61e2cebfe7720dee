"""What a kind of memory must offer. `cuda` is the product; `host` serves engines' CPU builds."""

from typing import Protocol

HOST = "host"
PAGE = 2 << 20  # every size and address is a multiple of this


def round_up(size: int, unit: int = PAGE) -> int:
    return -(-size // unit) * unit


class Backend(Protocol):
    device: str

    def create(self, size: int) -> int:
        """New pages, alive for as long as this descriptor or a mapping of it. Needs no context."""

    def reserve(self, size: int) -> int: ...

    def map(self, address: int, size: int, fd: int, writable: bool) -> None: ...

    def unmap(self, address: int, size: int) -> None: ...

    def zero(self, address: int, size: int) -> None: ...

    def copy(self, target: int, source: int, size: int) -> None: ...

    def synchronize(self) -> None: ...

    def memory(self) -> tuple[int, int]:
        """Bytes free, and bytes in all."""
