"""vLLM with a real LMCache server."""

import time

import pytest

from tests.harness import ROOT, Process, answers, free_port, program, refusal, wait_for
from tests.plugins import setups
from tests.plugins.clients import CONTINUED
from tests.plugins.test_connectors import connected
from tests.plugins.test_families import hits, prompt_of
from tests.plugins.test_offloading import ENV, from_the_host
from tests.plugins.test_vllm_layouts import BLOCK, answer

pytestmark = [pytest.mark.engine, pytest.mark.extended]

SITE = ROOT / ".venvs" / "lmcache" / "site"
QUIET = {"LMCACHE_TRACK_USAGE": "false"}
FORGETS_AFTER = 30  # seconds of silence, the least that it takes


@pytest.fixture
def server(tmp_path):
    program("lmcache", "python")
    port, http = free_port(), free_port()
    flags = f"--host 127.0.0.1 --port {port} --http-host 127.0.0.1 --http-port {http}"
    flags += f" --chunk-size {BLOCK} --l1-size-gb 0.25 --eviction-policy LRU --disable-metrics"
    flags += (
        f" --supported-transfer-mode engine_driven --worker-reap-timeout-seconds {FORGETS_AFTER}"
    )
    flags += f" --worker-registration-grace-seconds {FORGETS_AFTER}"
    command = [program("vllm", "python"), SITE / "bin" / "lmcache", "server", *flags.split()]
    process = Process(command, tmp_path / "lmcache.log", QUIET | {"PYTHONPATH": str(SITE)})
    try:
        wait_for(lambda: answers(f"http://127.0.0.1:{http}/healthcheck"), "LMCache", 200)
        process.options = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port}
        yield process
    finally:
        process.stop()


def test_lmcache_serves_each_engine_however_long_it_was_parked(serve, server):
    flags = *connected("LMCacheMPConnector", **server.options), "--shadow-hang-timeout", 120
    worker = serve(*setups.vllm(), *flags, env=ENV | QUIET, plugins=[SITE])
    worker.armed()
    assert "Stored" not in server.log
    prompts = [prompt_of(n, 2 * BLOCK + 5) for n in range(3)]
    found, texts = from_the_host(worker, prompts[:2])
    assert found == [0, 0] and from_the_host(worker, prompts[:2]) == ([2, 2], texts)
    whole = answer(worker, prompts[2], cache_salt="whole").finished().text()
    with worker.slowed():
        cut = answer(worker, prompts[2]).after(4)
        worker.kill()
    assert cut.finished().text() == whole and worker.metrics()[CONTINUED] == 1
    assert worker.last_failover()["cache"] == "kept" and hits(worker, prompts[0]) == 2 * BLOCK

    active = worker.armed()
    parked_long = time.monotonic() + 1.5 * FORGETS_AFTER
    wait_for(lambda: time.monotonic() > parked_long, "the server's sweep", 2 * FORGETS_AFTER)
    assert server.log.count("Reaped") == 1  # the dead engine
    worker.kill()
    worker.wait_for_role("active", other_than=active["id"])
    assert from_the_host(worker, prompts[:2]) == ([2, 2], texts)


def test_a_server_that_would_write_pages_or_die_with_the_engine_is_refused(serve):
    extra = {"lmcache.mp.mp_transfer_mode": "lmcache_driven", "lmcache.mp.autostart": True}
    worker = serve(*setups.vllm(), *connected("LMCacheMPConnector", **extra))
    said = refusal(worker, setups.PATIENCE)
    assert "mp_transfer_mode lmcache_driven" in said and "lmcache.mp.autostart" in said
