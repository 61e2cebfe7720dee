"""How a decode engine follows a prefill worker's engines, and keeps them off its pages."""

import asyncio
import json
import random
import subprocess
import sys
from contextlib import ExitStack

import aiohttp
import pytest

from shadow_plugins.sglang.directory import ROUTE
from shadow_plugins.sglang.prefill_workers import PrefillWorkers
from shadow_plugins.sglang.transfers import without_cuda_ipc
from tests.harness import ROOT, free_port

# It answers each line of rooms with those that are withdrawn.
ENGINE = """
import asyncio, json, sys
from shadow_core.base.settings import Listen
from shadow_plugins.sglang.directory import Directory, Serving

async def main(public, own, away_for):
    directory, seen = Directory(Serving(str(own), own)), set()
    await directory.open(Listen("127.0.0.1", public), away_for)
    while line := await asyncio.to_thread(sys.stdin.readline):
        for room in json.loads(line):
            with directory.withdrawal_of(room) as withdrawn:
                seen |= {room} if withdrawn.done() else set()
        print(json.dumps(sorted(seen)), flush=True)

asyncio.run(main(*map(int, sys.argv[1:])))
"""


class Engine:
    def __init__(self, cleanup, public, own, away_for=0):
        command = [sys.executable, "-c", ENGINE, *map(str, (public, own, away_for))]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = cleanup.enter_context(subprocess.Popen(command, cwd=ROOT, **pipes))
        cleanup.callback(self.process.kill)
        self.own = own
        self.withdrawn([])

    def withdrawn(self, rooms):
        print(json.dumps(rooms), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.02)


@pytest.mark.parametrize("seed", range(2))
def test_just_the_rooms_that_the_serving_engine_must_not_fill_are_withdrawn(seed):
    chance, public, lost, rooms, wanted = random.Random(seed), free_port(), [], [], set()

    async def main(cleanup):
        workers = PrefillWorkers(lambda host, port: lost.append(port))
        worker, engines = workers.at("127.0.0.1", public), [Engine(cleanup, public, 1)]
        for _ in range(3):
            for _ in range(chance.randint(1, 30)):
                rooms.append(room := chance.getrandbits(63))
                if wanted and chance.random() < 0.3:
                    worker.withdraw(room)
                else:
                    assert await worker.port_for(room) == engines[-1].own
                    wanted.add(room)
            unwanted = sorted({*rooms} - wanted)
            await until(lambda unwanted=unwanted: engines[-1].withdrawn(rooms) == unwanted)
            assert lost == [engine.own for engine in engines[:-1]]
            engines[-1].process.kill()
            engines[-1].process.wait()
            rooms.append(room := chance.getrandbits(63))
            worker.withdraw(room)
            wanted.clear()
            engines.append(Engine(cleanup, public, len(engines) + 1))
            await until(lambda: len(lost) == len(engines) - 1)
        await until(lambda: engines[-1].withdrawn(rooms) == sorted(rooms))
        await workers._session.close()

    with ExitStack() as cleanup:
        asyncio.run(main(cleanup))


@pytest.mark.parametrize(("away_for", "status"), [(0, 307), (600, 503)])
def test_a_stock_peer_is_referred_to_the_engine_and_bad_input_is_named(away_for, status):
    url = f"http://127.0.0.1:{(public := free_port())}"

    async def main():
        async with aiohttp.ClientSession() as session:
            async with session.get(f"{url}/route?a=1", allow_redirects=False) as reply:
                assert reply.status == status
                assert away_for or reply.headers["Location"] == "http://127.0.0.1:7/route?a=1"
            async with session.post(url + ROUTE, json=["seven"]) as reply:
                assert reply.status == 400 and "a list of rooms" in await reply.text()
        workers = PrefillWorkers(print)
        with pytest.raises(ValueError, match="Host"):
            workers.at("127.0.0.1/other?", public)
        await workers._session.close()

    with ExitStack() as cleanup:
        Engine(cleanup, public, 7, away_for)
        asyncio.run(main())


@pytest.mark.parametrize(
    ("given", "used"),
    [
        *((given, "^cuda_ipc") for given in ("", "all", "tcp,all", "cuda_ipc")),
        ("^tcp", "^tcp,cuda_ipc"),
        ("rc, cuda", "rc,cuda_copy"),
        ("rc,cuda_copy,\\cuda_ipc,", "rc,cuda_copy"),
    ],
)
def test_no_peer_may_map_a_decode_engines_pages(given, used):
    assert without_cuda_ipc(given) == used
