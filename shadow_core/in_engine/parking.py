"""The scheduler's side of parking and promotion. All of it runs on the scheduler's thread."""

import queue
import time
from collections.abc import Callable
from contextlib import suppress

from shadow_core.in_engine.garbage import put_off_collection
from shadow_core.in_engine.keeper_link import KeeperLink, get_ready
from shadow_core.in_engine.kept_cache import KeptCache
from shadow_core.in_engine.pace import Pace
from shadow_core.monitoring.heartbeat import TICK
from shadow_core.protocol import engine as orders

# Seconds between looks at the journal: for `BUSY_FOR` after a change, and otherwise.
BUSY_TICK, IDLE_TICK = 0.04, 1.0
BUSY_FOR = 1.0


class Parking:
    """The plugin calls `turn` on each pass of the engine's loop, which `wake` must cause.

    While parked, `turn` does not return, so nothing can be scheduled onto shared pages. It calls
    `attend`, if there is one, which may wait for work for the given time unless `wake` is called.
    """

    def __init__(
        self,
        link: KeeperLink,
        cache: KeptCache,
        pace: Pace,
        wake: Callable[[], None],
        attend: Callable[[float], None] | None = None,
    ) -> None:
        self._cache, self._attend = cache, attend or self._take_order
        self.pace = pace
        self._follow_at = self._busy_until = 0.0
        self._orders: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._parked = False

        def rouse() -> None:
            if not self._parked:
                wake()

        def dispatch(order: Callable[[], None]) -> None:
            self._orders.put(order)
            if attend or not self._parked:
                wake()

        self.dispatch = dispatch  # for orders that must run on this thread
        link.on_tick = rouse
        link.offer(orders.Halt, self._halt, dispatch)
        link.offer(orders.OpenJournal, self._open_journal, dispatch)
        link.offer(orders.Resume, self._resume, dispatch)
        link.offer(orders.Discard, lambda _: cache.discard(), dispatch)
        link.offer(orders.Restart, self._restart, dispatch)
        link.offer(orders.Release, lambda _: cache.release(), dispatch)

    @property
    def has_orders(self) -> bool:
        return not self._orders.empty()

    def turn(self, progressed: bool = True) -> bool:
        """True if the engine has just been promoted."""
        if progressed:
            self.pace.allow()
        was_parked = False
        while self._parked or not self._orders.empty():
            was_parked |= self._parked
            period = BUSY_TICK if self._is_busy() else TICK
            (self._attend if self._orders.empty() else self._take_order)(period)
            if self._parked and self._orders.empty() and time.monotonic() > self._follow_at:
                if self._cache.follow():  # so that a takeover has only the last changes to apply
                    self._busy_until = time.monotonic() + BUSY_FOR
                pause = BUSY_TICK if self._is_busy() else IDLE_TICK
                self._follow_at = time.monotonic() + 0.9 * pause
            self.pace.allow()
        if was_parked:
            self._cache.check_urgent()
        return was_parked

    def step_finished(self) -> None:
        self.pace.step_finished()
        self._cache.step_finished()

    def _is_busy(self) -> bool:
        return time.monotonic() < self._busy_until

    def _take_order(self, seconds: float) -> None:
        with suppress(queue.Empty):
            self._orders.get(timeout=seconds)()

    def _halt(self, order: orders.Halt) -> bool:
        self._parked = self._cache.clear(order.lineage)
        if self._parked:
            get_ready()
        return self._parked

    def _open_journal(self, order: orders.OpenJournal) -> None:
        self.pace.allow(seconds=3600)  # GMS may be restarting
        self._cache.open(order)

    def _resume(self, order: orders.Resume) -> int | None:
        put_off_collection()
        kept = self._cache.resume(order.after_fault)
        self._parked = kept is None
        return kept

    def _restart(self, _: orders.Restart) -> None:
        self._cache.restart()
        self._parked = False
