"""Following the active engine's prefix cache, and proving it intact before it is used."""

import mmap
from typing import Protocol

import numpy as np

from shadow_core.in_engine.keeper_link import KeeperLink
from shadow_core.in_engine.memory.checksums import Checksums
from shadow_core.in_engine.memory.lease import Lease
from shadow_core.journal.rows import NO_UNITS, Changes, Journal, Units
from shadow_core.pages.backend import round_up
from shadow_core.protocol import engine as orders


class Cache(Protocol):
    """An engine's prefix cache."""

    units: int
    width: int  # of a payload, in 64-bit words
    journal: Journal | None  # set on promotion: from then on the engine must keep it true

    def clear(self, lineage: str) -> bool:
        """Forget everything, if the engine is idle. Engines of one lineage must hash alike."""

    def follow(self, changes: Changes) -> None:
        """Learn what the active engine has cached and dropped."""

    def urgent(self) -> Units | None:
        """The units that open answers need, if the engine calls `vouch` before it uses others."""
        return None

    def adopt(self, hot: Units) -> int:
        """Start to use what was learnt, but none of the hot units. Returns the tokens cached."""

    def drop(self, damaged: Units) -> None:
        """For an engine that names `urgent` units: some of the others have failed their check."""
        assert not len(damaged)

    def release(self) -> None:
        """The hot units are safe to use now."""


class KeptCache:
    """All of it runs on the scheduler's thread."""

    def __init__(self, link: KeeperLink, cache: Cache, checksums: Checksums) -> None:
        self._link, self._cache, self._checksums = link, cache, checksums
        self._journal: Journal | None = None
        self._lineage = ""
        self._unchecked = NO_UNITS

    def clear(self, lineage: str) -> bool:
        self._lineage = lineage
        return self._cache.clear(lineage)

    def open(self, order: orders.OpenJournal) -> None:
        name, shape = f"journal-{self._lineage}", (self._cache.units, self._cache.width)
        lease = Lease(self._link.folder, order.device, name, order.fingerprint)
        size = round_up(Journal.size(*shape))
        if lease.facts is None:
            lease.allocate("journal", size, host=True)
            lease.commit({})
        memory = mmap.mmap(lease.pages["journal"].fd, size)
        self._journal = Journal(memory, *shape, on_publish=self._checksums.record)
        self.follow()

    def follow(self) -> None:
        if self._journal is not None and self._journal.valid:
            changes = self._journal.changes()
            if len(changes.units):
                self._cache.follow(changes)

    def step_finished(self) -> None:
        if self._cache.journal is not None:
            self._cache.journal.step_finished()

    def resume(self, after_fault: bool) -> int | None:
        """Returns the tokens kept, or None if the journal is no use."""
        if (journal := self._journal) is None or not journal.valid:
            return None
        self.follow()
        kept, recent = journal.kept()
        urgent = None if after_fault else self._cache.urgent()
        now = kept.copy() if urgent is None else recent.copy()
        if urgent is not None:
            now[urgent] = True
        if after_fault:  # their sums may have been taken of what the fault left
            journal.claim(np.flatnonzero(recent))
            kept &= ~recent
        self._unchecked = np.flatnonzero(kept & ~now)
        damaged = self._check(np.flatnonzero(kept & now))
        self._report(len(damaged[~recent[damaged]]))  # a recent one may not have its sum yet
        if after_fault:  # kernels read past a sequence's end, and a NaN there survives their masks
            self._checksums.wipe(np.flatnonzero(~kept))
        self.follow()
        tokens = self._cache.adopt(journal.hot())
        journal.settle()
        self._cache.journal = journal
        return tokens

    @property
    def is_checked(self) -> bool:
        return not len(self._unchecked)

    def vouch(self, units: list[int]) -> bool:
        """False if some were still unchecked. The cache has then been told of any damage."""
        if not units or not np.isin(units, self._unchecked).any():
            return True
        self._check_the_rest()
        return False

    def release(self) -> None:
        self._check_the_rest()
        self._cache.release()

    def _check_the_rest(self) -> None:
        if self._journal is not None and not self.is_checked:
            units, self._unchecked = self._journal.unchanged(self._unchecked), NO_UNITS
            self._cache.drop(damaged := self._check(units))
            self._report(len(damaged))

    def _check(self, units: Units) -> Units:
        assert self._journal is not None
        if len(damaged := self._checksums.damaged(units) if len(units) else units):
            self._journal.claim(damaged)
            self._checksums.wipe(damaged)
        return damaged

    def _report(self, dropped: int) -> None:
        if dropped:
            self._link.tell(orders.Dropped(dropped))

    def discard(self) -> None:
        if self._journal is not None:
            self._journal.invalidate()
        self._cache.clear(self._lineage)

    def restart(self) -> None:
        if self._journal is not None:
            self._journal.format()
        self._cache.journal = self._journal
