"""Thousands of streams through a kill, on the tests' stand-in engine.

    python -m benchmarks.crowd

Each stream has 15 tokens, a second apart. The engine is killed when all have had five.
"""

import asyncio
import os
import signal
import tempfile
import time
from pathlib import Path

import psutil
import uvloop

from benchmarks.server import new_session
from shadow_core.base.processes import raise_descriptor_limit
from shadow_core.cli.load import Stream
from tests.harness import STANDIN, Worker
from tests.standin.model import expected

TOKENS, STEP = 15, 1.0


async def crowd(worker: Worker, count: int, kill: bool) -> dict[str, float]:
    victim = (await asyncio.to_thread(worker.armed))["device_pids"][0]
    gateway = psutil.Process((await asyncio.to_thread(worker.status))["gateway"]["pid"])
    streams, began = [Stream() for _ in range(count)], time.monotonic()
    async with new_session() as session:
        fields = {"prompt": "s", "max_tokens": TOKENS}
        running = asyncio.gather(*(stream.run(session, worker.url, **fields) for stream in streams))
        while not all(len(stream.times) >= 5 or stream.error for stream in streams):
            await asyncio.sleep(0.05)
        memory, killed = gateway.memory_info().rss, time.monotonic()
        if kill:
            os.kill(victim, signal.SIGKILL)
        await running
    right = expected("s", TOKENS)
    return {
        "seconds in all": round(time.monotonic() - began, 1),
        "longest gap, s": round(max(stream.pause_after(killed) or 0 for stream in streams), 2),
        "not right": sum(bool(s.error) or "".join(s.texts) != right for s in streams),
        "the gateway's MiB": round(memory / 2**20),
    }


if __name__ == "__main__":
    raise_descriptor_limit()
    for count in (1000, 4000):
        with tempfile.TemporaryDirectory() as home:
            worker = Worker([*STANDIN, "--step", STEP], Path(home), patience=120)
            try:
                for kill in (False, True):
                    result = uvloop.run(crowd(worker, count, kill))
                    print(f"{count} streams, {'a' if kill else 'no'} kill: {result}", flush=True)
            finally:
                worker.stop()
