"""A checksum for each unit of KV memory. The sums lie in that memory too, and so outlive an engine.

Each word is mixed with its place by a bijection, and the results are added. So a change within one
word always shows.
"""

import ctypes
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from shadow_core.base.errors import ShadowError
from shadow_core.journal.rows import Units, Words

WORD = 8
SPREAD, MIX = 0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9  # odd, and positive as signed numbers too
_HOST_BATCH = 1 << 20  # words


class Checksums(Protocol):
    def record(self, units: Units) -> None:
        """Sum them once the device has done what it has in hand. This need not wait for it."""

    def damaged(self, units: Units) -> Units: ...

    def wipe(self, units: Units) -> None: ...


class DeviceChecksums(Checksums):
    """Those of one device's memory."""

    @abstractmethod
    def check(self, units: Units) -> Callable[[], Units]:
        """Set the device to work. Returns what waits for it, and gives the damaged ones."""

    def damaged(self, units: Units) -> Units:
        return self.check(units)()


class Stripe(NamedTuple):
    """Unit N has `length` bytes at `address + N * stride`. A layer's keys may be one stripe."""

    address: int
    stride: int
    length: int


def stripes_of(tensors: Iterable[Any], units: int) -> list[Stripe]:
    """They cover all of these tensors, whatever the order of their dimensions."""
    stripes: set[Stripe] = set()
    for tensor in tensors:
        size = tensor.element_size()
        steps = (step * size for step in tensor.stride())
        dimensions = sorted(zip(steps, tensor.shape, strict=True), reverse=True)
        addresses = [tensor.data_ptr()]
        while dimensions and dimensions[0][1] % units:
            step, count = dimensions.pop(0)
            addresses = [address + step * n for address in addresses for n in range(count)]
        if not dimensions:
            raise ShadowError(f"a KV tensor of shape {[*tensor.shape]} has no {units} blocks")
        (step, count), *inner = dimensions
        inner.append((step, count // units))  # a kernel's blocks may be smaller than the engine's
        length = size + sum(step * (count - 1) for step, count in inner)
        stripes |= {Stripe(address, step * count // units, length) for address in addresses}
    joined = _joined(sorted(stripes), units)
    if any(number % WORD for stripe in joined for number in stripe):
        raise ShadowError(f"the KV blocks are not made of {WORD}-byte words")
    return joined


def _joined(stripes: list[Stripe], units: int) -> list[Stripe]:
    """Layers may have different views of one memory. Each byte must be in one unit, and once."""
    joined: list[Stripe] = []
    first, end = Stripe(0, 0, 0), 0  # of the stripes that are interleaved with the next
    for stripe in stripes:
        address, stride, length = stripe
        if address >= end:
            first = stripe
        elif stride != first.stride or address + length > first.address + stride:
            raise ShadowError("the layers that share KV memory divide it into different blocks")
        end = max(end, address + (units - 1) * stride + length)
        if joined and (offset := address - joined[-1].address) < joined[-1].length:
            joined[-1] = joined[-1]._replace(length=max(joined[-1].length, offset + length))
        else:
            joined.append(stripe)
    return joined


def _words(address: int, count: int) -> Words:
    return np.ctypeslib.as_array((ctypes.c_uint64 * count).from_address(address))


class HostChecksums(DeviceChecksums):
    def __init__(self, stripes: Sequence[Stripe], units: int, sums: int) -> None:
        self._sums = _words(sums, units)
        self._stripes = [
            np.ndarray((units, length // WORD), np.uint64, memory, strides=(stride, WORD))
            for address, stride, length in stripes
            for memory in [_words(address, ((units - 1) * stride + length) // WORD)]
        ]

    def _sum(self, units: Units) -> Words:
        sums, place = np.zeros(len(units), np.uint64), 1
        for stripe in self._stripes:
            width = stripe.shape[1]
            places = np.arange(place, place := place + width, dtype=np.uint64) * np.uint64(SPREAD)
            for start in range(0, len(units), step := 1 + _HOST_BATCH // width):
                mixed = stripe[units[start : start + step]] + places
                mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(MIX)
                sums[start : start + step] += (mixed ^ mixed >> np.uint64(29)).sum(axis=1)
        return sums

    def record(self, units: Units) -> None:
        self._sums[units] = self._sum(units)

    def check(self, units: Units) -> Callable[[], Units]:
        return lambda: units[np.not_equal(self._sum(units), self._sums[units])]

    def wipe(self, units: Units) -> None:
        for stripe in self._stripes:
            stripe[units] = 0
