"""The scheduler's side of parking and promotion. All of it runs on the scheduler's thread."""

import mmap
import queue
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from shadow_core.in_engine.keeper_link import KeeperLink, get_ready
from shadow_core.in_engine.memory.lease import Lease
from shadow_core.journal.rows import Changes, Journal, Units
from shadow_core.monitoring.heartbeat import SCHEDULER, TICK
from shadow_core.pages.backend import round_up
from shadow_core.protocol import engine as orders

# A step gets this much time for each of its tokens, on top of the hang timeout.
SECONDS_PER_TOKEN = {True: 0.002, False: 0.05}
CONTROL_ALLOWANCE = 600.0  # for loading an adapter, or writing a profile


class Cache(Protocol):
    """An engine's prefix cache."""

    units: int
    width: int  # of a payload, in 64-bit words
    journal: Journal | None  # set on promotion: from then on the engine must keep it true

    def clear(self, lineage: str) -> bool:
        """Forget everything, if the engine is idle. Engines of one lineage must hash alike."""

    def follow(self, changes: Changes) -> None:
        """Learn what the active engine has cached and dropped."""

    def adopt(self, hot: Units) -> int:
        """Start to use what was learnt, but none of the hot units. Returns the tokens cached."""

    def release(self) -> None:
        """The hot units are safe to use now."""


class Parking:
    """The plugin calls `turn` on each pass of the engine's loop, which `wake` must cause.

    While parked, `turn` does not return, so nothing can be scheduled onto shared pages. It calls
    `attend`, if there is one, which may wait for work for the given time unless `wake` is called.
    """

    def __init__(
        self,
        link: KeeperLink,
        cache: Cache,
        wake: Callable[[], None],
        on_gpu: bool,
        attend: Callable[[float], None] | None = None,
    ) -> None:
        self._link, self._cache, self._attend = link, cache, attend
        self._follow_at = 0.0
        self._per_token = SECONDS_PER_TOKEN[on_gpu]
        self._orders: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._journal: Journal | None = None
        self._lineage = ""
        self._steps: deque[int] = deque()  # the tokens of the steps that the device has in hand
        self._parked = False

        def rouse() -> None:
            if not self._parked:
                wake()

        def dispatch(order: Callable[[], None]) -> None:
            self._orders.put(order)
            if attend or not self._parked:
                wake()

        link.on_tick = rouse
        link.offer(orders.Halt, self._halt, dispatch)
        link.offer(orders.OpenJournal, self._open_journal, dispatch)
        link.offer(orders.Resume, self._resume, dispatch)
        link.offer(orders.Discard, self._discard, dispatch)
        link.offer(orders.Restart, self._restart, dispatch)
        link.offer(orders.Release, lambda _: cache.release(), dispatch)

    def turn(self, progressed: bool = True) -> bool:
        """True if the engine has just been promoted."""
        if progressed:
            self.allow()
        was_parked = False
        while self._parked or not self._orders.empty():
            was_parked |= self._parked
            if self._attend is not None and self._orders.empty():
                self._attend(TICK)
            else:
                with suppress(queue.Empty):
                    self._orders.get(timeout=TICK)()
            if self._parked and self._orders.empty() and time.monotonic() > self._follow_at:
                self._follow()  # so that a takeover has only the last moment's changes to apply
                self._follow_at = time.monotonic() + 0.9 * TICK
            self.allow()
        return was_parked

    def allow(self, seconds: float = 0) -> None:
        """The scheduler has made progress, and what comes next may take this much longer."""
        self._link.heartbeat.beat(SCHEDULER, seconds + sum(self._steps) * self._per_token)

    def step_issued(self, tokens: int) -> None:
        self._steps.append(tokens)
        self.allow()

    def step_finished(self) -> None:
        self._steps.popleft()
        self.allow()

    def _halt(self, order: orders.Halt) -> bool:
        self._lineage = order.lineage
        self._parked = self._cache.clear(order.lineage)
        if self._parked:
            get_ready()
        return self._parked

    def _open_journal(self, order: orders.OpenJournal) -> None:
        self.allow(seconds=3600)  # GMS may be restarting
        lease = Lease(
            self._link.folder, order.device, f"journal-{self._lineage}", order.fingerprint
        )
        size = round_up(Journal.size(self._cache.units, self._cache.width))
        if lease.facts is None:
            lease.allocate("journal", size, host=True)
            lease.commit({})
        memory = mmap.mmap(lease.pages["journal"].fd, size)
        self._journal = Journal(memory, self._cache.units, self._cache.width)
        self._follow()

    def _follow(self) -> None:
        if self._journal is not None and self._journal.valid:
            changes = self._journal.changes()
            if len(changes.units):
                self._cache.follow(changes)

    def _resume(self, _: orders.Resume) -> int | None:
        if self._journal is None or not self._journal.valid:
            return None
        self._follow()
        kept = self._cache.adopt(self._journal.hot())
        self._cache.journal = self._journal
        self._parked = False
        return kept

    def _discard(self, _: orders.Discard) -> None:
        if self._journal is not None:
            self._journal.invalidate()
        self._cache.clear(self._lineage)

    def _restart(self, _: orders.Restart) -> None:
        if self._journal is not None:
            self._journal.format()
        self._cache.journal = self._journal
        self._parked = False
