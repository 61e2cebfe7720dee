"""The journal: what each unit of KV memory holds, valid at whatever instruction its writer dies.

A unit is an engine's block or slot. Each has one row and one checksum, and is in one of three
states:

- kept: the device has finished writing it, and the row's payload says what it holds;
- empty: it holds nothing, and nobody is writing it;
- hot: its checksum is wrong. A dead engine's GPU may still be writing it.

So a torn or corrupt row is a hot one, and costs cache but never a wrong token.
"""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

VERSION = 1
_MAGIC = int.from_bytes(b"shadowKV", "little")
_HEADER_WORDS = 4
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)

Words = NDArray[np.uint64]
Units = NDArray[np.intp]


class Changes(NamedTuple):
    units: Units  # all that changed, in any way
    kept: Units  # those of them that are kept now, oldest first
    payloads: Words


def _checksums(units: Units, rows: Words) -> Words:
    # Each step is a bijection of the state, so a change within one word always shows.
    state = (units.astype(np.uint64) + np.uint64(1)) * _GOLDEN
    for column in rows.T:
        state = (state ^ column) * _GOLDEN
        state ^= state >> np.uint64(29)
    return np.maximum(state, np.uint64(1))  # zero is the mark of a claim


class Journal:
    """A view of shared memory. One engine writes; a parked one follows with `changes`."""

    def __init__(self, memory: Any, units: int, width: int) -> None:
        words = np.frombuffer(memory, np.uint64, self.size(units, width) // 8)
        self._expected = np.array([_MAGIC, VERSION, units, width], np.uint64)
        self._header = words[:_HEADER_WORDS]
        self._checks = words[_HEADER_WORDS : _HEADER_WORDS + units]
        self._rows = words[_HEADER_WORDS + units :].reshape(units, 1 + width)  # stamp, payload
        self._seen = np.zeros(units, np.uint64)

    @staticmethod
    def size(units: int, width: int) -> int:
        """Bytes for `units` payloads of `width` 64-bit words."""
        return 8 * (_HEADER_WORDS + units * (2 + width))

    @property
    def valid(self) -> bool:
        return bool((self._header == self._expected).all())

    def invalidate(self) -> None:
        """Call before the pages are wiped: whoever dies while wiping must leave a cold cache."""
        self._header[0] = 0

    def format(self) -> None:
        """Call once the pages are wiped and no earlier engine can write them."""
        self._empty(np.arange(len(self._checks)))
        self._header[:] = self._expected

    def claim(self, units: Sequence[int] | Units) -> None:
        """Call before any work that writes these units is given to the device."""
        self._checks[units] = 0

    def publish(self, units: Sequence[int] | Units, payloads: Words) -> None:
        """Call after the device has written these units."""
        indexes = np.asarray(units, np.intp)
        rows = np.empty((len(indexes), self._rows.shape[1]), np.uint64)
        rows[:, 0] = time.monotonic_ns()
        rows[:, 1:] = payloads
        self._rows[indexes] = rows
        self._checks[indexes] = _checksums(indexes, rows)

    def forget(self) -> None:
        """Drop all that is kept. Hot units stay hot."""
        self._empty(self._sound(np.flatnonzero(self._checks))[0])

    def changes(self) -> Changes:
        """What differs from the last call. Safe while the writer writes."""
        units = np.flatnonzero(self._checks != self._seen)
        sound, rows, checks = self._sound(units)
        self._seen[units] = 0
        self._seen[sound] = checks
        order = np.argsort(rows[:, 0], kind="stable")
        order = order[rows[order, 0] != 0]
        return Changes(units, sound[order], rows[order, 1:])

    def hot(self) -> Units:
        """As of the last `changes`."""
        return np.flatnonzero(self._seen == 0)

    def _sound(self, units: Units) -> tuple[Units, Words, Words]:
        checks, rows = self._checks[units], self._rows[units]
        sound = checks == _checksums(units, rows)
        return units[sound], rows[sound], checks[sound]

    def _empty(self, units: Units) -> None:
        self._rows[units] = 0
        self._checks[units] = _checksums(units, self._rows[units])
