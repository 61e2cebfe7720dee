"""Our metrics, which follow the engine's own on /metrics."""

import asyncio
import time
import typing
from collections.abc import Collection, Iterator
from contextlib import suppress

from msgspec.structs import replace
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from shadow_core.base import asgi
from shadow_core.gateway.failures import Reason
from shadow_core.gateway.quarantine import Quarantine
from shadow_core.gateway.standbys import Followed
from shadow_core.gateway.switch import Switch
from shadow_core.protocol.engine_client import Response
from shadow_core.protocol.history import Cause
from shadow_core.protocol.tunnel import RequestHead

ROUTES = ("/metrics", "/metrics/", "/prometheus/metrics")  # the last is TensorRT-LLM's
ENGINE_WAIT = 1.0
SCRAPE_DEADLINE = 8.0  # below Prometheus's own, so that ours are seen when the engine hangs
_TEXT = b"text/plain; version=0.0.4; charset=utf-8"
_NEGOTIATED = (b"accept", b"accept-encoding")


class Metrics(Collector):
    """They are read from the switch, since the library's own counters may be kept in files."""

    def __init__(
        self, switch: Switch, quarantine: Quarantine, requests: Collection[Followed]
    ) -> None:
        self._switch, self._quarantine, self._requests = switch, quarantine, requests
        self._registry = CollectorRegistry()
        self._registry.register(self)

    async def serve(self, head: RequestHead, send: asgi.Send) -> None:
        """Ours are served even with no engine, which is when they matter most."""
        theirs = await self._scrape(head)
        is_text = asgi.header(theirs.headers, b"content-type").startswith(b"text/plain")
        wants_text = b"text/plain" in asgi.header(head.headers, b"accept")
        if theirs.status in (401, 403) or (theirs.status == 200 and not (is_text or wants_text)):
            await send(asgi.start(theirs.status, theirs.headers))
            await send(asgi.body(theirs.body, more=False))
        else:
            text = theirs.body if theirs.status == 200 and is_text else b""
            ours = generate_latest(self._registry)
            await asgi.respond(send, 200, [(b"content-type", _TEXT)], text + ours)

    async def _scrape(self, head: RequestHead) -> Response:
        plain = replace(head, headers=[h for h in head.headers if h[0] not in _NEGOTIATED])
        give_up = time.monotonic() + ENGINE_WAIT * (self._switch.state is not None)
        with suppress(TimeoutError):
            async with asyncio.timeout(SCRAPE_DEADLINE):
                while (upstream := self._switch.ready()) or time.monotonic() < give_up:
                    with suppress(ConnectionError):  # it may die under us
                        if upstream is not None:
                            return await upstream.client.fetch(plain, logged=False)
                    await asyncio.sleep(0.01)
                    if time.monotonic() > give_up and upstream is self._switch.ready():
                        break
        return Response()

    def collect(self) -> Iterator[Metric]:
        roster, counts = self._switch.roster, self._switch.counts
        past, suspects = roster.history, self._quarantine.status()
        followed = sum(request.standby.exists for request in self._requests)
        kept = past.recent[-1].cached_tokens if past.recent else 0
        for name, text, value in (
            ("active", "Whether an engine serves.", bool(roster.with_role("active"))),
            ("armed", "Whether a shadow is parked.", bool(roster.with_role("shadow"))),
            ("has_served", "Whether an engine has ever served.", past.revision > 0),
            ("requests_waiting", "Requests being held now.", len(self._switch.held)),
            ("standbys", "Open requests that the shadow is following.", followed),
            ("cache_kept_tokens", "Tokens kept by the last failover.", kept),
            ("suspects_waiting", "Suspects being held back now.", suspects.waiting),
            ("suspect_longest_wait_seconds", "The longest so far.", suspects.longest_wait_seconds),
            ("refused_bodies", "Bodies that now get 422.", suspects.refused_bodies),
        ):
            yield GaugeMetricFamily(f"shadow_engine_{name}", text, value)
        for name, text, value in (
            ("cache_kept", "Failovers that kept the cache.", past.kept),
            ("cache_blocks_dropped", "KV blocks that failed their check.", past.dropped_blocks),
            ("requests_held", "Times that a request waited for an engine.", counts["held"]),
            ("suspects", "Requests suspected of killing an engine.", suspects.suspected),
            ("suspect_wait_seconds", "Time that suspects were held back.", suspects.wait_seconds),
        ):
            yield CounterMetricFamily(f"shadow_engine_{name}", text, value)
        causes = {cause: past.causes.get(cause, 0) for cause in typing.get_args(Cause)}
        carried = {how: counts[how] for how in ("continued", "resent")}
        failed = {reason: counts[reason] for reason in typing.get_args(Reason)}
        for name, text, label, values in (
            ("failovers", "Failovers by cause.", "cause", causes),
            ("failover_seconds", "Time in each phase of failovers.", "phase", past.seconds),
            ("requests_carried", "Requests carried over an engine's death.", "how", carried),
            ("requests_failed", "Requests that the gateway failed.", "reason", failed),
        ):
            family = CounterMetricFamily(f"shadow_engine_{name}", text, labels=[label])
            for key, count in values.items():
                family.add_metric([key], count)
            yield family
