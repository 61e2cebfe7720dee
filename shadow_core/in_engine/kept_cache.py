"""Following the active engine's prefix cache, and proving it intact before it is used."""

import mmap
from typing import Protocol

import numpy as np

from shadow_core.in_engine.keeper_link import KeeperLink
from shadow_core.in_engine.memory.checksums import Checksums
from shadow_core.in_engine.memory.lease import Lease
from shadow_core.in_engine.pace import Pace
from shadow_core.journal.rows import NO_UNITS, Changes, Journal, Mask, Units, distinct
from shadow_core.pages.backend import round_up
from shadow_core.protocol import engine as orders
from shadow_core.protocol.gms import journal_name


class Cache(Protocol):
    """An engine's prefix cache."""

    units: int
    width: int  # of a payload, in 64-bit words
    journal: Journal | None  # set on promotion: from then on the engine must keep it true
    vouches: bool = False  # it calls `vouch` before it uses a kept unit, so checks can wait

    def clear(self, lineage: str) -> bool:
        """Forget everything, if the engine is idle. Engines of one lineage must hash alike."""

    def follow(self, changes: Changes) -> None:
        """Learn what the active engine has cached and dropped."""

    def urgent(self) -> Units | slice:
        """The units that open answers need."""
        return NO_UNITS

    def adopt(self, hot: Units) -> int:
        """Start to use what was learnt, but write no hot unit. Returns the tokens cached."""

    def drop(self, damaged: Units) -> None:
        """If it `vouches`: these have failed their check since it adopted them."""
        assert not len(damaged)

    def release(self) -> None:
        """The hot units are safe to use now."""


class KeptCache:
    """All of it runs on the scheduler's thread.

    A cache may have a million units. Sorting or indexing by so many takes tens of milliseconds, so
    they are chosen with masks.
    """

    def __init__(
        self, link: KeeperLink, cache: Cache, checksums: Checksums, pace: Pace, replica: int = 0
    ) -> None:
        self._link, self._cache, self._checksums, self._pace = link, cache, checksums, pace
        self._replica = replica  # each has a journal of its own
        self._journal: Journal | None = None
        self._lineage = ""
        self._unchecked = self._recent = np.zeros(cache.units, bool)
        self._loans = NO_UNITS, np.zeros(0, np.int64)  # of earlier engines, to their peers
        self._unwiped = NO_UNITS
        self.is_checked = True

    def clear(self, lineage: str) -> bool:
        self._lineage = lineage
        return self._cache.clear(lineage)

    def open(self, order: orders.OpenJournal) -> None:
        name = journal_name(self._lineage, self._replica)
        shape = (self._cache.units, self._cache.width)
        lease = Lease(self._link.folder, order.device, name, order.fingerprint)
        size = round_up(Journal.size(*shape))
        if lease.facts is None:
            lease.allocate("journal", size, host=True)
            lease.commit({})
        memory = mmap.mmap(lease.pages["journal"].fd, size)
        self._journal = Journal(memory, *shape, on_publish=self._checksums.record)
        self.follow()

    def follow(self) -> bool:
        """False if nothing has changed."""
        if self._journal is None or not self._journal.valid:
            return False
        if len((changes := self._journal.changes()).units):
            self._cache.follow(changes)
        return len(changes.units) > 0

    def step_finished(self) -> None:
        if self._cache.journal is not None:
            self._cache.journal.step_finished()

    def resume(self, after_fault: bool) -> int | None:
        """Returns the tokens kept, or None if the journal is no use."""
        if (journal := self._journal) is None or not journal.valid:
            return None
        self.follow()
        self._unchecked, self._recent = journal.kept()
        self._loans = journal.loans()
        if after_fault:  # their sums may have been taken of what the fault left
            journal.claim(np.flatnonzero(self._recent))
            self._unchecked &= ~self._recent
            # Kernels read past a sequence's end, and a NaN there survives their masks.
            with self._pace.checking():
                self._checksums.wipe(np.flatnonzero(~self._unchecked))
        if after_fault or not self._cache.vouches:
            self._check(self._unchecked)
            self.follow()
        tokens = self._cache.adopt(distinct(np.concatenate([journal.hot(), self._loans[0]])))
        journal.settle()
        self._cache.journal, self.is_checked = journal, not self._unchecked.any()
        return tokens

    def check_urgent(self) -> None:
        """This runs while the gateway is promoting the standbys."""
        if not self.is_checked:
            urgent = self._recent.copy()
            urgent[self._cache.urgent()] = True
            self._vouch(urgent)

    def vouch(self, units: Units) -> bool:
        """Check those that are unchecked. False if the cache has been told to drop some."""
        chosen = np.zeros_like(self._unchecked)
        chosen[units] = True
        return self._vouch(chosen)

    def _vouch(self, chosen: Mask) -> bool:
        if len(damaged := self._check(chosen)):
            self._cache.drop(damaged)
        return not len(damaged)

    def release(self) -> None:
        self._vouch(self._unchecked)
        self.is_checked = True
        if self._journal is not None:
            self._journal.lend(self._loans[0], -self._loans[1])
        if len(self._unwiped):
            self._checksums.wipe(self._unwiped)
        self._forget_loans()
        self._cache.release()

    def _forget_loans(self) -> None:
        self._loans, self._unwiped = (NO_UNITS, self._loans[1][:0]), NO_UNITS

    def _check(self, chosen: Mask) -> Units:
        if self._journal is None or not (due := chosen & self._unchecked).any():
            return NO_UNITS
        self._unchecked &= ~due
        units = np.flatnonzero(due & self._journal.unchanged())
        with self._pace.checking():
            if len(damaged := self._checksums.damaged(units)):
                self._journal.claim(damaged)
                is_lent = np.isin(damaged, self._loans[0])  # it may only lack its sum
                self._checksums.wipe(damaged[~is_lent])
                self._unwiped = np.concatenate([self._unwiped, damaged[is_lent]])
        if dropped := len(damaged[~self._recent[damaged]]):  # a recent one may lack its sum
            self._link.tell(orders.Dropped(dropped))
        return damaged

    def discard(self) -> None:
        if self._cache.journal is not None:  # it has resumed, but another replica could not
            self._cache.journal, self.is_checked = None, True
            self._unchecked[:] = False
            self._forget_loans()
            self._cache.release()
        if self._journal is not None:
            self._journal.invalidate()
        self._cache.clear(self._lineage)

    def restart(self) -> None:
        if self._journal is not None:
            self._journal.format()
        self._cache.journal = self._journal
