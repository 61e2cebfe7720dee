"""Our metrics, which follow the engine's own on /metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from shadow_core.base.folder import Folder
from shadow_core.gateway.upstream import Switch
from shadow_core.protocol import history

CAUSES = ("killed", "error", "hang", "switchover", "stopped")


class Metrics(Collector):
    def __init__(self, folder: Folder, switch: Switch) -> None:
        self._folder, self._switch = folder, switch
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self.held = self._counter("held", "Times that a request waited for an engine.")
        self.carried = self._counter("carried", "Requests carried over an engine's death.", "how")
        self.failed = self._counter("failed", "Requests that the gateway failed.", "reason")
        for how in ("continued", "resent"):
            self.carried.labels(how)
        for reason in ("unavailable", "cut", "poison", "too_large"):
            self.failed.labels(reason)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"shadow_engine_requests_{name}", text, labels, registry=self._registry)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        past, roster = history.read(self._folder), self._switch.roster
        last = past["recent"][-1] if past["recent"] else {}
        for name, text, value in (
            ("active", "Whether an engine serves.", bool(roster.with_role("active"))),
            ("armed", "Whether a shadow is parked.", bool(roster.with_role("shadow"))),
            ("requests_waiting", "Requests being held now.", self._switch.holding),
            (
                "cache_kept_tokens",
                "Tokens kept by the last failover.",
                last.get("cached_tokens", 0),
            ),
        ):
            yield GaugeMetricFamily(f"shadow_engine_{name}", text, value)
        yield CounterMetricFamily(
            "shadow_engine_cache_kept", "Failovers that kept the cache.", past["kept"]
        )
        causes = dict.fromkeys(CAUSES, 0) | past["causes"]
        for name, text, label, values in (
            ("failovers", "Failovers by cause.", "cause", causes),
            ("failover_seconds", "Time in each phase of failovers.", "phase", past["seconds"]),
        ):
            family = CounterMetricFamily(f"shadow_engine_{name}", text, labels=[label])
            for key, value in values.items():
                family.add_metric([key], value)
            yield family
