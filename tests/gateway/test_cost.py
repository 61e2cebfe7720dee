"""What a request takes of the gateway grows no faster than its work, and is given back."""

import asyncio
import http.client
from contextlib import suppress

import aiohttp
import psutil
import pytest

from shadow_core.base.processes import raise_descriptor_limit
from tests.harness import wait_for
from tests.standin.model import expected

pytestmark = pytest.mark.slow
MIB = 1 << 20


@pytest.mark.extended
def test_no_held_request_times_out_while_an_engine_serves(standin):
    raise_descriptor_limit()
    worker = standin("--shadow-hold-timeout", 5, "--step", 0.05)
    worker.armed()

    async def run():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

            async def embed():
                async with session.post(
                    f"{worker.url}/v1/embeddings", json={"input": "e"}
                ) as reply:
                    return await reply.json()

            def kill():
                wait_for(lambda: worker.json("/state")["running"] > 1000)
                worker.kill()

            return await asyncio.gather(asyncio.to_thread(kill), *(embed() for _ in range(1500)))

    vector = [int(word[1:]) for word in expected("e", 50).split()]
    assert asyncio.run(run())[1:] == [{"data": [{"embedding": vector}]}] * 1500


def test_refused_uploads_are_not_kept(worker):
    gateway = psutil.Process(worker.status()["gateway"]["pid"])
    idle = gateway.memory_info().rss
    for _ in range(2):
        connection = http.client.HTTPConnection("127.0.0.1", worker.port)
        with suppress(ConnectionError):
            connection.request("PUT", "/echo/", (bytes(MIB) for _ in range(513)))
        assert connection.getresponse().status == 413
        connection.close()
        wait_for(lambda: gateway.memory_info().rss < idle + 64 * MIB, "the memory to come back")
    with open(f"/proc/{gateway.pid}/status") as status:
        peak = next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))
    assert peak < idle + 600 * MIB
