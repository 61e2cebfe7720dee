"""When a replica's ranks may stop for the keeper's orders."""

from shadow_core.in_engine.parking import Parking
from shadow_plugins.sglang.cache import PageCache
from shadow_plugins.sglang.replicas import Coupling


class Meetings:
    """On the leader. Until a pipeline has drained, a stage waits for another's next pass."""

    def __init__(
        self, parking: Parking, cache: PageCache, coupling: Coupling | None, stages: int
    ) -> None:
        self._parking, self._cache, self._coupling = parking, cache, coupling
        self._passes_to_drain, self._idle_passes = 2 * stages * (stages - 1), 0
        self._may_park = True

    def has_parked_for_good(self) -> None:
        self._may_park = False

    def is_due(self) -> bool:
        """Call on each pass. An engine that is serving has only orders that need no meeting."""
        is_idle = self._cache.is_idle() if self._may_park or self._passes_to_drain else None
        self._idle_passes = self._idle_passes + 1 if is_idle else 0
        is_drained = self._idle_passes >= self._passes_to_drain
        is_due = self._parking.has_orders and is_drained
        if self._coupling and self._may_park:
            return self._coupling.all_agree(is_due and bool(is_idle))
        if not (is_drained or self._may_park or is_idle):
            self._parking.turn(progressed=False)
        return is_due
