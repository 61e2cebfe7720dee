"""The journal: what each unit of KV memory holds, valid at whatever instruction its writer dies.

A unit is an engine's block or slot. Each has one row and one checksum, and is in one of three
states:

- kept: the device has finished writing it, and the row's payload says what it holds;
- empty: it holds nothing, and nobody is writing it;
- hot: its checksum is wrong. A dead engine's GPU may still be writing it.

So a torn or corrupt row is a hot one, and costs cache but never a wrong token.

A unit in any state may also be *lent*: a peer may be reading it, through the network card.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

VERSION = 3
_MAGIC = int.from_bytes(b"shadowKV", "little")
_HEADER_WORDS = 5  # what must match, and the moment before which rows are no longer recent
RECENT_STEPS = 3
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)

Words = NDArray[np.uint64]
Units = NDArray[np.intp]
Mask = NDArray[np.bool_]  # with an entry for each unit
NO_UNITS: Units = np.zeros(0, np.intp)


class Changes(NamedTuple):
    units: Units  # all that changed, in any way
    kept: Units  # those of them that are kept now, oldest first
    payloads: Words


def distinct(units: Units) -> Units:
    """As `np.unique`, which hashes, and takes a third of a second for a large cache's slots."""
    ordered = np.sort(units)
    return ordered[np.flatnonzero(np.diff(ordered, prepend=-1))]


def _checksums(units: Units, rows: Words) -> Words:
    # Each step is a bijection of the state, so a change within one word always shows.
    state = (units.astype(np.uint64) + np.uint64(1)) * _GOLDEN
    for column in rows.T:
        state = (state ^ column) * _GOLDEN
        state ^= state >> np.uint64(29)
    return np.maximum(state, np.uint64(1))  # zero is the mark of a claim


class Journal:
    """A view of shared memory. One engine writes; a parked one follows with `changes`."""

    def __init__(
        self,
        memory: Any,
        units: int,
        width: int,
        on_publish: Callable[[Units], None] = lambda _: None,
    ) -> None:
        words = np.frombuffer(memory, np.uint64, self.size(units, width) // 8)
        self._expected = np.array([_MAGIC, VERSION, units, width], np.uint64)
        self._header, self._settled = np.split(words[:_HEADER_WORDS], [_HEADER_WORDS - 1])
        self._on_publish = on_publish
        self._step_ends: deque[int] = deque(maxlen=RECENT_STEPS + 1)
        self._checks, loans, rows = np.split(words[_HEADER_WORDS:], [units, 2 * units])
        self._rows = rows.reshape(units, 1 + width)  # stamp, payload
        self._loans = loans.view(np.int64)
        self._seen = np.zeros(units, np.uint64)
        self._stamps = np.zeros(units, np.uint64)  # of those that were last seen kept

    @staticmethod
    def size(units: int, width: int) -> int:
        """Bytes for `units` payloads of `width` 64-bit words."""
        return 8 * (_HEADER_WORDS + units * (3 + width))

    @property
    def valid(self) -> bool:
        return bool((self._header == self._expected).all())

    def invalidate(self) -> None:
        """Call before the pages are wiped: whoever dies while wiping must leave a cold cache."""
        self._header[0] = 0

    def format(self) -> None:
        """Call once the pages are wiped and no earlier engine can write them."""
        self._empty(np.arange(len(self._checks)))
        self._loans[:] = 0
        self.settle()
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
        self._on_publish(indexes)

    def lend(self, units: Sequence[int] | Units, count: int | NDArray[np.int64]) -> None:
        """Call before a peer is told of them, and with a count of -1 once it has done."""
        self._loans[units] += count

    def loans(self) -> tuple[Units, NDArray[np.int64]]:
        """The units that are lent, and how many times each is."""
        return (units := np.flatnonzero(self._loans != 0)), self._loans[units]

    def step_finished(self) -> None:
        self._step_ends.append(time.monotonic_ns())
        if len(self._step_ends) > RECENT_STEPS:
            self._settled[0] = self._step_ends[0]

    def settle(self) -> None:
        """No row so far is recent."""
        self._settled[0] = time.monotonic_ns()

    def forget(self) -> None:
        """Drop all that is kept. Hot units stay hot."""
        self._empty(self._sound(np.flatnonzero(self._checks))[0])

    def changes(self) -> Changes:
        """What differs from the last call. Safe while the writer writes."""
        units = np.flatnonzero(self._checks != self._seen)
        if not len(units):
            return Changes(units, units, self._rows[:0, 1:])
        sound, rows, checks = self._sound(units)
        self._seen[units] = self._stamps[units] = 0
        self._seen[sound], self._stamps[sound] = checks, rows[:, 0]
        order = np.argsort(rows[:, 0], kind="stable")
        order = order[rows[order, 0] != 0]
        return Changes(units, sound[order], rows[order, 1:])

    def hot(self) -> Units:
        """As of the last `changes`."""
        return np.flatnonzero(self._seen == 0)

    def kept(self) -> tuple[Mask, Mask]:
        """As of the last `changes`: the units that are kept, and those from the last steps."""
        return self._stamps != 0, self._stamps > self._settled[0]

    def unchanged(self) -> Mask:
        """The units that have not been claimed or forgotten since the last `changes`."""
        return np.equal(self._checks, self._seen)

    def _sound(self, units: Units) -> tuple[Units, Words, Words]:
        checks, rows = self._checks[units], self._rows[units]
        sound = checks == _checksums(units, rows)
        return units[sound], rows[sound], checks[sound]

    def _empty(self, units: Units) -> None:
        self._rows[units] = 0
        self._checks[units] = _checksums(units, self._rows[units])
