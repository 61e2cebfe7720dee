"""Journal payloads for a cache in which a prefix is a chain of slots, each with a page of tokens.

Slots that are published together form a *segment*, which may grow at its end until one of them is
claimed. Each payload has the segment's number, the slot's position, its *link* and its tokens. The
link names the slot before it and that slot's segment, or, at position 0, is a 128-bit key. A slot
that is claimed cuts every prefix through it.

Layers with a sliding window have a pool of their own, whose units follow the slots. Such a unit is
the *peer* of the slot that it links to. A peer that is claimed cuts nothing.
"""

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from shadow_core.journal.rows import Changes, Journal, Mask, Units, Words

_NUMBER, _POSITION, _LINK, _TOKENS = 0, 1, slice(2, 4), slice(4, None)

Leaf = tuple[int, int]  # where a prefix ends: a segment and a position. It never means another.


class Prefix(NamedTuple):
    key: int
    tokens: Units  # a row for each slot
    slots: Units
    peers: Units  # of each slot, or 0


class Written(NamedTuple):
    """The end of a prefix, from position `start`, which the device has finished writing."""

    prefix: Prefix
    start: int
    as_of: int  # `claims` at a moment when these units were known to hold these tokens


class _Segment:
    """All that a takeover needs is worked out here, while the follower is parked."""

    def __init__(self, slots: Units, payloads: Words) -> None:
        positions = payloads[:, _POSITION].astype(np.intp)
        if (np.diff(positions) < 1).any():
            positions, order = np.unique(positions, return_index=True)
            slots, payloads = slots[order], payloads[order]
        self.slots, self.payloads = slots, payloads
        self.number, start, self.before, self.parent = self.payloads[0, : _LINK.stop].tolist()
        self.start: int = start
        self._in_place = positions == self.start + np.arange(len(positions))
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
    def __init__(self, slots: int, peers: int = 0, span: int = 1) -> None:
        """A slot's contents depend on `span` tokens besides those of the slots before it."""
        self.units, self.width = slots + peers, _TOKENS.start + span
        self._owners = np.zeros(self.units, np.uint64)  # each unit's segment, or 0
        self._links = np.zeros((self.units, 2), np.uint64)
        self._peers = np.zeros(slots, np.intp)  # the last that each slot was seen to have
        self._claimed = np.zeros(self.units, np.int64)
        self.claims = 0
        self._segments: dict[int, _Segment] = {}  # in the order in which they last grew
        self._growing: dict[int, int] = {}  # each such segment's last slot
        self._last = 0

    def claim(self, journal: Journal, units: Units) -> None:
        journal.claim(units)
        self.claims += 1
        self._claimed[units] = self.claims
        self._disown(units)

    def _disown(self, units: Units) -> None:
        for number in {*self._owners[units].tolist()}:
            self._growing.pop(number, None)
        self._owners[units] = 0

    def publish(self, journal: Journal, written: Iterable[Written]) -> None:
        if parts := [part for each in written for part in self._news_in(*each)]:
            units, payloads = map(np.concatenate, zip(*parts, strict=True))
            journal.publish(units, payloads)

    def _news_in(self, prefix: Prefix, start: int, as_of: int) -> Iterator[tuple[Units, Words]]:
        slots, peers = prefix.slots, prefix.peers
        if (self._claimed[slots] > as_of).any() or (start and not self._owners[slots[0]]):
            return  # they hold something else by now, or what leads to them is not recorded
        known = np.append(self._owners[slots[0]] != 0, self._are_linked(slots[1:], slots[:-1]))
        if not known.all():
            first = int(np.argmin(known))
            self._disown(slots[first:])
            number = int(self._owners[slots[first - 1]])
            if not first or self._growing.get(number) != slots[first - 1]:
                number = self._new_number()
            self._owners[slots[first:]], self._growing[number] = number, int(slots[-1])
            self._link(slots[max(first, 1) :], slots[max(first, 1) - 1 : -1])
            if not first:
                self._links[slots[0]] = divmod(prefix.key, 2**64)
            payloads = self._payloads(slots[first:])
            payloads[:, _POSITION] = np.arange(first, len(slots)) + start
            payloads[:, _TOKENS] = prefix.tokens[first:]
            yield slots[first:], payloads
        if peers.any():
            new = (peers != 0) & (self._claimed[peers] <= as_of) & ~self._are_linked(peers, slots)
            if new.any():
                self._owners[peers[new]] = self._new_number()
                self._link(peers[new], slots[new])
                yield peers[new], self._payloads(peers[new])

    def _new_number(self) -> int:
        self._last = max(self._last + 1, time.monotonic_ns())  # above any earlier engine's too
        return self._last

    def _link(self, units: Units, slots: Units) -> None:
        self._links[units, 0], self._links[units, 1] = slots, self._owners[slots]

    def _are_linked(self, units: Units, slots: Units) -> Mask:
        before, parents = self._links[units].T
        linked: Mask = (before.astype(np.intp) == slots) & (parents == self._owners[slots])
        linked &= self._owners[units] != 0
        return linked

    def _payloads(self, units: Units) -> Words:
        payloads = np.zeros((len(units), self.width), np.uint64)
        payloads[:, _NUMBER], payloads[:, _LINK] = self._owners[units], self._links[units]
        return payloads

    def follow(self, changes: Changes) -> Units:
        """Returns the slots that may have gained or lost a peer."""
        peers = changes.units[changes.units >= len(self._peers)]
        bereft = self._links[peers[self._owners[peers] != 0], 0].astype(np.intp)
        earlier = np.unique(self._owners[changes.units])
        self._owners[changes.units] = 0
        self._owners[changes.kept] = changes.payloads[:, _NUMBER]
        self._links[changes.kept] = changes.payloads[:, _LINK]
        for number in earlier.tolist():
            if number in self._segments and not self._segments[number].measure(self._owners):
                del self._segments[number]
        are_slots = changes.kept < len(self._peers)
        self._add_segments(changes.kept[are_slots], changes.payloads[are_slots])
        peers = changes.kept[~are_slots]
        self._peers[joined := self._links[peers, 0].astype(np.intp)] = peers
        return np.concatenate([bereft, joined])

    def _add_segments(self, kept: Units, all_payloads: Words) -> None:
        order = np.argsort(numbers := all_payloads[:, _NUMBER], kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(order) else []
        for rows in sorted(groups, key=lambda rows: rows[-1]):
            slots, payloads = kept[rows], all_payloads[rows]
            number = int(payloads[0, _NUMBER])
            if known := self._segments.pop(number, None):
                slots = np.concatenate([known.slots, slots])
                payloads = np.concatenate([known.payloads, payloads])
            segment = self._segments[number] = _Segment(slots, payloads)
            segment.measure(self._owners)

    def leaves(self) -> dict[Leaf, None]:
        """The end of each longest whole prefix that has been followed.

        Those that grew last come last, since of two that are alike a cache keeps the first to end.
        """
        whole: dict[int, _Segment] = {}
        leaves: dict[Leaf, None] = {}
        for number, segment in sorted(self._segments.items()):
            head = whole.get(segment.parent) if segment.start else None
            if segment.end > segment.start and (
                not segment.start or (head and segment.continues(head))
            ):
                whole[number], leaves[number, segment.end] = segment, None
                leaves.pop((segment.parent, segment.start), None)
        turns = {number: turn for turn, number in enumerate(self._segments)}
        return dict.fromkeys(sorted(leaves, key=lambda leaf: turns[leaf[0]]))

    def prefix_to(self, leaf: Leaf) -> Prefix:
        tokens, parts, (number, end) = [], [], leaf
        while True:
            segment = self._segments[number]
            tokens.append(segment.payloads[: end - segment.start, _TOKENS])
            parts.append(segment.slots[: end - segment.start])
            if not (end := segment.start):
                key, slots = segment.before << 64 | segment.parent, np.concatenate(parts[::-1])
                rows = np.concatenate(tokens[::-1]).astype(np.intp)
                return Prefix(key, rows, slots, self.peers_of(slots))
            number = segment.parent

    def peers_of(self, slots: Units) -> Units:
        if self.units == len(self._peers):
            return np.zeros_like(slots)
        peers = self._peers[slots]
        return np.where(self._are_linked(peers, slots), peers, 0) if peers.any() else peers

    def followed_slots(self) -> int:
        return int(np.count_nonzero(self._owners[: len(self._peers)]))

    def stop_following(self) -> None:
        self._segments = {}
