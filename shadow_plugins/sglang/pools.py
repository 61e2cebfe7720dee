"""SGLang's pools of KV pages, as the journal's units.

A model has one pool, or a second for its layers with a sliding window or recurrent state. Free
lists live on the GPU. So that the scheduler seldom waits for it, pages are claimed well ahead.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shadow_core.in_engine.hooks import Original
from shadow_core.in_engine.memory.checksums import DeviceChecksums
from shadow_core.journal.rows import NO_UNITS, Mask, Units
from shadow_plugins.sglang.uploads import Uploads

CLAIM_AHEAD = 8192  # tokens


def allocators_of(allocator: Any) -> list[Any]:
    if hasattr(allocator, "swa_attn_allocator"):
        return [allocator.full_attn_allocator, allocator.swa_attn_allocator]
    return [allocator]


class Pool:
    """Its page N is the journal's unit `first + N`. Page 0 takes padding."""

    def __init__(self, allocator: Any, first: int, has_states: bool = False) -> None:
        self.allocator, self.first = allocator, first
        self.page: int = 1 if has_states else allocator.page_size
        self._has_states = has_states
        self.units: int = allocator.size // self.page + 1
        self.ahead = 0  # pages at the front of the free list that are claimed already
        self.quarantine: Any = ()

    @property
    def free(self) -> Any:
        return self.allocator.free_slots if self._has_states else self.allocator.free_pages

    @free.setter
    def free(self, pages: Any) -> None:
        if self._has_states:
            self.allocator.free_slots = pages
        else:
            self.allocator.free_pages = pages

    def pages_among(self, units: Units) -> Units:
        are_ours = (units >= self.first) & (units < self.first + self.units)
        ours = units if are_ours.all() else units[are_ours]  # a takeover has no time for copies
        return ours - self.first if self.first else ours

    def on_device(self, numbers: Units) -> Any:
        import torch

        return torch.from_numpy(numbers).to(self.allocator.device)

    def newly_taken(self, free_before: Any) -> Units:
        """The units to claim, now that the front of this free list has been given out."""
        taken, units = len(free_before) - len(self.free), NO_UNITS
        if taken > self.ahead:
            further = min(CLAIM_AHEAD // self.page, self.units // 32)
            units = free_before[self.ahead : taken + further].cpu().numpy() + self.first
        self.ahead += len(units) - taken
        return units

    def count_protected(self, original: Original, *args: Any) -> int:
        """SGLang checks that every page is accounted for."""
        return int(original(*args)) + len(self.quarantine) * self.page

    def count_full(self, original: Original) -> int:
        return self.count_protected(original)

    def count_window(self, original: Original, *args: Any) -> int:
        return self.count_protected(original, *args)

    def count_states(self, original: Original) -> int:
        return self.count_protected(original)

    def free_behind_claims(self, original: Original, *pages: Any) -> None:
        """Freed pages would go to the very front of the list, ahead of those that are claimed."""
        free = self.free
        self.free = free[self.ahead :]
        original(free[: self.ahead], *pages)


class Pools:
    def __init__(self, allocator: Any, states: Any = None) -> None:
        """`states` is the allocator of recurrent states."""
        self._allocator = allocator
        full, *window = allocators_of(allocator)
        self.full = Pool(full, 0)
        self.window = Pool(window[0], self.full.units) if window else None
        self.states = Pool(states, self.full.units, True) if states else None
        self.second = self.window or self.states
        self.page = self.full.page
        self._uploads = Uploads(full.device)
        self.claim: Callable[[Units], None]

    def __iter__(self) -> Iterator[Pool]:
        return filter(None, (self.full, self.second))

    def watch(self, claim: Callable[[Units], None]) -> None:
        """From now on, call `claim` with each unit before it is used."""
        self.claim = claim
        for pool in self:
            pool.allocator.shadow_pools = self

    def take(self, allocate: Original, *args: Any, **kwargs: Any) -> Any:
        """Allocating writes no KV. A call to one pool's allocator may take another's pages too."""
        before = [(pool, pool.free) for pool in self]
        result = allocate(*args, **kwargs)
        for pool, free in before:
            if len(units := pool.newly_taken(free)):
                self.claim(units)
        return result

    def forget(self) -> None:
        for pool in self:
            pool.ahead, pool.quarantine = 0, ()

    def firsts_in(self, row: Any, state: Any = None) -> Any:
        """Of a row of SGLang's slots: the first of each page, and below it that of its peer.

        The recurrent state at the row's end is the peer of its last page.
        """
        import torch

        firsts = row[:: self.page].to(torch.int64)
        if state is not None:
            peers = torch.cat([torch.zeros_like(firsts[1:]), state.view(1) * self.page])
            return torch.stack([firsts, peers])
        if self.window is None:
            return firsts[None]
        return torch.stack([firsts, self._allocator.full_to_swa_index_mapping[firsts]])

    def units_at(self, firsts: Units) -> tuple[Units, Units]:
        """The slots and peers of the journal, from what `firsts_in` gave."""
        pages = firsts // self.page
        if self.second is None:
            return pages[0], np.zeros_like(pages[0])
        return pages[0], np.where(pages[1] > 0, pages[1] + self.second.first, 0)

    def slots_in(self, pages: Units) -> Any:
        """SGLang's slots, one for each token."""
        return self._uploads.send((pages[:, None] * self.page + np.arange(self.page)).ravel())

    def state_in(self, peer: Units) -> Any:
        """SGLang's slot for it, if peers are recurrent states."""
        return self.states and self._uploads.send(peer - self.states.first)

    def pair(self, pages: Units, peers: Units) -> None:
        """Tell SGLang which of the window's pages goes with each of these. 0 is none."""
        if self.window is not None and len(pages):
            slots = (peers[:, None] - self.window.first) * self.page + np.arange(self.page)
            paired = self._uploads.send(np.where(peers[:, None] > 0, slots, 0).ravel())
            self._allocator.full_to_swa_index_mapping[self.slots_in(pages)] = paired

    def drop_free_lists(self) -> None:
        """While parked they mean nothing: `adopt` works them out."""
        for pool in self:
            pool.free = pool.free[:0]

    def adopt(self, used: Mask, hot: Units) -> None:
        for pool in self:
            free, held = ~used[pool.first : pool.first + pool.units], pool.pages_among(hot)
            free[0] = free[held] = False
            pool.quarantine = pool.on_device(held[held != 0])
            pool.free = pool.on_device(np.flatnonzero(free))

    def release(self) -> None:
        import torch

        for pool in self:
            if len(pool.quarantine):
                pool.free = torch.cat([pool.free, pool.quarantine])
                pool.quarantine = ()


def claim_taken(original: Original, allocator: Any, *args: Any, **kwargs: Any) -> Any:
    pools: Pools | None = vars(allocator).get("shadow_pools")
    if pools is None:
        return original(allocator, *args, **kwargs)
    return pools.take(original, allocator, *args, **kwargs)


class PoolChecksums:
    """Each pool has sums of its own."""

    def __init__(self, parts: list[tuple[Pool, DeviceChecksums]]) -> None:
        self._parts = parts

    def record(self, units: Units) -> None:
        for pool, checksums in self._parts:
            checksums.record(pool.pages_among(units))

    def damaged(self, units: Units, meanwhile: Callable[[], None]) -> Units:
        checks = [(pool, sums.check(pool.pages_among(units))) for pool, sums in self._parts]
        meanwhile()
        return np.concatenate([NO_UNITS, *(damaged() + pool.first for pool, damaged in checks)])

    def wipe(self, units: Units) -> None:
        for pool, checksums in self._parts:
            checksums.wipe(pool.pages_among(units))
