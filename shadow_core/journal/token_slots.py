"""Journal payloads for a cache with one token to a slot, where a prefix is a prefix of slots.

Slots that are published together form a *segment*. Each payload has the segment's number, the
token and its position, and where the segment begins: after a slot of another segment, or, at
position 0, under a 128-bit key. A slot that is claimed cuts every prefix through it.
"""

import time
from typing import NamedTuple

import numpy as np

from shadow_core.journal.rows import Changes, Journal, Units, Words

WIDTH = 4

Leaf = tuple[int, int]  # where a prefix ends: a segment and a position. It never means another.


class Prefix(NamedTuple):
    key: int
    tokens: Units
    slots: Units


class _Segment:
    """All that a takeover needs is worked out here, while the follower is parked."""

    def __init__(self, slots: Units, payloads: Words) -> None:
        _, by_position = np.unique(payloads[:, 1], return_index=True)
        self.slots, self.payloads = slots[by_position], payloads[by_position]
        self.number, word, self.before, self.parent = self.payloads[0].tolist()
        self.start: int = word >> 32
        words = self.payloads[:, 1].astype(np.intp)
        self.tokens = words & 0xFFFFFFFF
        self._in_place = words >> 32 == self.start + np.arange(len(words))
        self.end = self.start  # the position at which it is first broken

    def measure(self, owners: Words) -> bool:
        """False once it has no slot left."""
        owned = np.equal(owners[self.slots], np.uint64(self.number))
        unbroken = owned & self._in_place
        self.end = self.start + (len(unbroken) if unbroken.all() else int(np.argmin(unbroken)))
        return bool(owned.any())

    def continues(self, head: "_Segment") -> bool:
        inside = head.start < self.start <= head.end
        return inside and bool(head.slots[self.start - 1 - head.start] == self.before)


class TokenSlots:
    def __init__(self, units: int) -> None:
        self._owners = np.zeros(units, np.uint64)  # each slot's segment, or 0
        self._claimed = np.zeros(units, np.int64)
        self.claims = 0
        self._segments: dict[int, _Segment] = {}
        self._last = 0

    def claim(self, journal: Journal, slots: Units) -> None:
        journal.claim(slots)
        self.claims += 1
        self._owners[slots], self._claimed[slots] = 0, self.claims

    def publish(self, journal: Journal, prefix: Prefix, start: int, as_of: int) -> None:
        """Record written slots, the first of which is at position `start` of its prefix.

        `as_of` is `claims` at the moment when the slots were known to hold these tokens.
        """
        if (self._claimed[prefix.slots] > as_of).any():
            return
        owners = self._owners[prefix.slots]
        first = int(np.argmin(owners != 0))
        if owners[first] or (first == 0 and start):
            return  # nothing is new, or what leads to it is not recorded
        slots = prefix.slots[first:]
        self._last = max(self._last + 1, time.monotonic_ns())  # above any earlier engine's too
        payloads = np.empty((len(slots), WIDTH), np.uint64)
        payloads[:, 0] = self._owners[slots] = self._last
        payloads[:, 1] = (np.arange(len(slots)) + start + first) << 32 | prefix.tokens[first:]
        origin = (
            (prefix.slots[first - 1], owners[first - 1]) if first else divmod(prefix.key, 2**64)
        )
        payloads[:, 2], payloads[:, 3] = origin
        journal.publish(slots, payloads)

    def follow(self, changes: Changes) -> None:
        earlier = np.unique(self._owners[changes.units])
        self._owners[changes.units] = 0
        self._owners[changes.kept] = numbers = changes.payloads[:, 0]
        for number in earlier.tolist():
            if number in self._segments and not self._segments[number].measure(self._owners):
                del self._segments[number]
        order = np.argsort(numbers, kind="stable")
        for rows in (
            np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(order) else ()
        ):
            slots, payloads = changes.kept[rows], changes.payloads[rows]
            number = int(payloads[0, 0])
            if known := self._segments.get(number):  # we looked while it was being published
                slots = np.concatenate([known.slots, slots])
                payloads = np.concatenate([known.payloads, payloads])
            segment = self._segments[number] = _Segment(slots, payloads)
            segment.measure(self._owners)

    def leaves(self) -> dict[Leaf, None]:
        """The end of each longest whole prefix that has been followed, oldest first."""
        whole: dict[int, _Segment] = {}
        leaves: dict[Leaf, None] = {}
        for number, segment in sorted(self._segments.items()):
            head = whole.get(segment.parent) if segment.start else None
            if segment.end > segment.start and (
                not segment.start or (head and segment.continues(head))
            ):
                whole[number], leaves[number, segment.end] = segment, None
                leaves.pop((segment.parent, segment.start), None)
        return leaves

    def prefix_to(self, leaf: Leaf) -> Prefix:
        tokens, slots, (number, end) = [], [], leaf
        while True:
            segment = self._segments[number]
            tokens.append(segment.tokens[: end - segment.start])
            slots.append(segment.slots[: end - segment.start])
            if not (end := segment.start):
                key = segment.before << 64 | segment.parent
                return Prefix(key, np.concatenate(tokens[::-1]), np.concatenate(slots[::-1]))
            number = segment.parent

    def stop_following(self) -> None:
        self._segments = {}
