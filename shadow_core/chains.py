"""Journal payloads for a cache with one token to a slot, where a prefix is a chain of slots.

Slots that are published together form a *segment*. Each payload has the segment's number, the
token and its position, and where the segment begins: after a slot of another segment, or, at
position 0, under a 128-bit key. A slot that is claimed cuts every chain through it.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shadow_core.journal import Changes, Journal, Units, Words

WIDTH = 4


class Chain(NamedTuple):
    key: int
    tokens: Units
    slots: Units


@dataclass
class _Segment:
    slots: Units
    payloads: Words


class Chains:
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

    def publish(self, journal: Journal, chain: Chain, start: int, as_of: int) -> None:
        """Record written slots, the first of which is at position `start` of its prefix.

        `as_of` is `claims` at the moment when the slots were known to hold these tokens.
        """
        if (self._claimed[chain.slots] > as_of).any():
            return
        owners = self._owners[chain.slots]
        first = int(np.argmin(owners != 0))
        if owners[first] or (first == 0 and start):
            return  # nothing is new, or what leads to it is not recorded
        slots = chain.slots[first:]
        self._last = max(self._last + 1, time.monotonic_ns())  # above any earlier engine's too
        payloads = np.empty((len(slots), WIDTH), np.uint64)
        payloads[:, 0] = self._owners[slots] = self._last
        payloads[:, 1] = (np.arange(len(slots)) + start + first) << 32 | chain.tokens[first:]
        origin = (chain.slots[first - 1], owners[first - 1]) if first else divmod(chain.key, 2**64)
        payloads[:, 2], payloads[:, 3] = origin
        journal.publish(slots, payloads)

    def follow(self, changes: Changes) -> None:
        earlier = np.unique(self._owners[changes.units])
        self._owners[changes.units] = 0
        self._owners[changes.kept] = numbers = changes.payloads[:, 0]
        for number in earlier.tolist():
            if number in self._segments and not self._owned(number).any():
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
            _, by_position = np.unique(payloads[:, 1], return_index=True)
            self._segments[number] = _Segment(slots[by_position], payloads[by_position])

    def _owned(self, number: int) -> np.typing.NDArray[np.bool_]:
        return np.equal(self._owners[self._segments[number].slots], np.uint64(number))

    def take(self) -> Iterator[Chain]:
        """Each longest whole chain that was followed, oldest first."""
        whole: dict[int, Chain] = {}
        leaves: dict[int, Chain] = {}
        for number in sorted(self._segments):
            segment = self._segments[number]
            _, word, before, parent = segment.payloads[0].tolist()
            start = word >> 32
            words = segment.payloads[:, 1].astype(np.intp)
            unbroken = self._owned(number) & (words >> 32 == start + np.arange(len(words)))
            length = len(unbroken) if unbroken.all() else int(np.argmin(unbroken))
            tokens, slots = words[:length] & 0xFFFFFFFF, segment.slots[:length]
            if not length:
                continue
            if not start:
                whole[number] = leaves[number] = Chain(before << 64 | parent, tokens, slots)
            elif (head := whole.get(parent)) and head.slots[start - 1 : start].tolist() == [before]:
                tokens = np.concatenate([head.tokens[:start], tokens])
                slots = np.concatenate([head.slots[:start], slots])
                whole[number] = leaves[number] = Chain(head.key, tokens, slots)
                if len(head.slots) == start:
                    leaves.pop(parent, None)
        self._segments = {}
        yield from leaves.values()
