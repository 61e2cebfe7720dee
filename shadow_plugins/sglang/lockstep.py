"""Every rank's cache and checksums, which the core sees as one of each."""

from functools import partial
from typing import NamedTuple

import numpy as np

from shadow_core.in_engine.kept_cache import Cache
from shadow_core.journal.rows import NO_UNITS, Changes, Journal, Units
from shadow_plugins.sglang.cache import PageCache
from shadow_plugins.sglang.kv_events import Publisher
from shadow_plugins.sglang.pools import PoolChecksums
from shadow_plugins.sglang.ranks import Ranks


class Notice(NamedTuple):
    """It goes to every rank with SGLang's requests, and so reaches all between the same steps."""

    unsummed: Units
    calls_meeting: bool
    releases: bool  # the hot pages
    taken: int | None  # for a pipeline's later stages: the leader's checksum of its claims


class AllCaches(Cache):
    """A page cannot be taken from SGLang's tree, so all are checked before `settle` hands it over.

    That runs while the gateway promotes the standbys.
    """

    vouches = True

    def __init__(self, ranks: Ranks, cache: PageCache, events: Publisher | None) -> None:
        self._events, self.is_release_due = events, False
        self._cache, self.units, self.width = cache, cache.units, cache.width
        self._is_idle, self._clear = ranks.offer(cache.is_idle), ranks.offer(cache.clear)
        self._follow, self._adopt = ranks.offer(cache.follow), ranks.offer(cache.adopt)
        self._hot: Units | None = None  # from `adopt` to `settle`

    @property
    def journal(self) -> Journal | None:
        return self._cache.journal

    @journal.setter
    def journal(self, journal: Journal | None) -> None:
        self._cache.journal = journal

    def clear(self, lineage: str) -> bool:
        if self._events:
            self._events.forget()
        return all(self._is_idle()) and all(self._clear())

    def follow(self, changes: Changes) -> None:
        self._follow(changes)
        if self._events:
            self._events.followed()

    def adopt(self, hot: Units) -> int:
        self._hot = hot
        if self._events:
            self._events.adopted()
        return self._cache.followed_tokens()

    def urgent(self) -> slice:
        return slice(None)

    def drop(self, damaged: Units) -> None:
        assert self.journal is not None and self._hot is not None
        self.follow(self.journal.changes())
        self._hot = self.journal.hot()

    def settle(self) -> None:
        if (hot := self._hot) is not None:
            self._hot = None
            self._adopt(hot)
            if self._events:
                self._events.followed()

    def release(self) -> None:
        self.settle()
        self.is_release_due = True


class AllChecksums:
    """A unit that is damaged on one rank is so on all."""

    def __init__(self, ranks: Ranks, checksums: PoolChecksums, cache: PageCache) -> None:
        self._damaged = ranks.offer(partial(checksums.damaged, meanwhile=cache.plant_all))
        self._wipe = ranks.offer(checksums.wipe)
        self._unsummed = NO_UNITS

    def record(self, units: Units) -> None:
        self._unsummed = np.concatenate([self._unsummed, units])

    def take_unsummed(self) -> Units:
        """What every rank must sum before its next step."""
        units, self._unsummed = self._unsummed, NO_UNITS
        return units

    def damaged(self, units: Units) -> Units:
        return np.unique(np.concatenate(self._damaged(units)))

    def wipe(self, units: Units) -> None:
        self._wipe(units)
