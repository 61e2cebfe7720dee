"""What a kubelet or a router sees of a worker."""

import asyncio
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from shadow_core.gateway import health
from shadow_core.protocol.engine_client import Response
from shadow_core.protocol.tunnel import RequestHead
from tests.harness import Stream, holding, request, wait_for
from tests.standin.model import expected

pytestmark = pytest.mark.slow


def probe(worker, route="/health", timeout=1):
    """With the kubelet's default timeout."""
    with request(worker.url + route, timeout=timeout) as response:
        return response.status


def test_a_worker_is_healthy_while_it_holds_requests_and_no_longer(standin, tmp_path):
    worker = standin("--shadow-hold-timeout", 2, "--root-path", "/llm")
    active = worker.armed()
    (tmp_path / "quirk").write_text("fail")
    os.kill(worker.engine("shadow")["pid"], signal.SIGKILL)
    wait_for(lambda: not worker.engine("shadow"))
    killed = time.monotonic()
    os.kill(active["pid"], signal.SIGKILL)
    wait_for(lambda: not worker.engine("active"))
    for route in ("/health", "/llm/health", "/health?full=1", "/health_generate"):
        assert probe(worker, route) == 200
    wait_for(lambda: probe(worker) == 503)
    assert time.monotonic() - killed >= 2
    refused = request(f"{worker.url}/health")
    assert refused.headers["Retry-After"] == "5" and b"has served for 2 s" in refused.read()

    (tmp_path / "quirk").unlink()
    wait_for(lambda: probe(worker) == 200)
    assert probe(worker, "/health_generate") == 404  # the engine answers again, and has none
    metrics = worker.metrics()
    assert metrics['shadow_engine_requests_failed_total{reason="unavailable"}'] == 0
    assert metrics["shadow_engine_requests_held_total"] == 0


def test_probes_pass_through_a_hang_and_a_death_and_fail_in_a_drain(standin):
    worker = standin("--shadow-hang-timeout", 60)
    active = worker.armed()
    for pid in set(active["pids"]) - {active["pid"]}:
        os.kill(pid, signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        in_flight = pool.submit(probe, worker, "/health_generate", 30)
        assert probe(worker) == 200 and not in_flight.done()
        worker.kill(lambda engine: engine["pid"])
        assert in_flight.result() == 200  # the next engine would have said 404

    with holding() as held:
        stream = Stream(worker.url, {"prompt": "s", "max_tokens": 300} | held).after(3)
        worker.process.terminate()
        wait_for(lambda: probe(worker) == 503)
    assert stream.finished().text() == expected("s", 300)


def test_an_engine_that_says_it_is_unwell_is_believed_however_late(monkeypatch):
    """As SGLang does, after 20 s with no token."""
    monkeypatch.setitem(health.ROUTES, "/health", 0.02)
    statuses, said = [503, 503, 200, 503], []

    async def fetch(head):
        await asyncio.sleep(health.ROUTES["/health"] + 0.05)
        return Response(statuses.pop(0))

    async def send(event):
        said.extend([event["status"]] if "status" in event else [])

    async def probe_four_times():
        upstream = SimpleNamespace(client=SimpleNamespace(fetch=fetch))
        routes = health.Health(SimpleNamespace(ready=lambda: upstream, outage=lambda: None))
        for left in (3, 2, 1, 0):
            await routes.serve(RequestHead(), "/health", send)
            while len(statuses) > left:
                await asyncio.sleep(0.01)

    asyncio.run(probe_four_times())
    assert said == [200, 503, 200, 200]
