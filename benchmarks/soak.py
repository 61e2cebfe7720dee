"""Run a worker under load for long, with clients that leave, and watch its shadow.

    python -m benchmarks.soak --minutes 60 -- vllm serve MODEL

It prints the shadow's host memory each minute. A failover is a false alarm, and ends the run.
"""

import argparse
import asyncio
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import aiohttp
import psutil
import uvloop

from benchmarks.parked import armed, healthy
from benchmarks.server import Server
from shadow_core.base.folder import Folder


async def client(server: Server, counts: Counter[str]) -> None:
    """Half of its requests are left after a random time."""
    chance, args = server.random, server.args
    while True:
        prompt = chance.choices(range(100, args.vocabulary), k=chance.randint(1, args.tokens))
        outcome = "left"
        with suppress(TimeoutError):
            async with asyncio.timeout(chance.choice([None, chance.random()])):
                stream = await server.ask(prompt, chance.randint(1, args.tokens))
                outcome = "failed" if stream.error else "answered"
        counts[outcome] += 1
        await asyncio.sleep(args.rest)


async def watch(server: Server, folder: Folder, counts: Counter[str]) -> None:
    began = time.monotonic()
    for minute in range(server.args.minutes + 1):
        await asyncio.sleep(began + 60 * minute - time.monotonic())
        state = await healthy(folder)
        if state["failovers"] or not state["armed"]:
            raise SystemExit(f"an engine was ended: {state['last_failovers']}")
        (shadow,) = (engine for engine in state["engines"] if engine["role"] == "shadow")
        held = sum(psutil.Process(pid).memory_full_info().uss for pid in shadow["pids"])
        print(f"benchmark: minute {minute}: {held / 2**20:.0f} MiB, {dict(counts)}", flush=True)


async def main(args: argparse.Namespace) -> None:
    folder, counts = Folder.create(args.out / f"{args.name}-worker"), Counter[str]()
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
        server = Server(args, session)
        server.start("--shadow-engine", "--shadow-dir", str(folder.path))
        await server.up()
        await armed(server, folder)
        clients = [asyncio.create_task(client(server, counts)) for _ in range(args.clients)]
        await watch(server, folder, counts)
        for task in clients:
            task.cancel()
        await server.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("command", nargs="+", help="the stock engine's command, without --host and --port")
    add("--out", type=Path, default=Path("results"))
    add("--name", default="soak")
    add("--port", type=int, default=8000)
    add("--minutes", type=int, default=60)
    add("--clients", type=int, default=64)
    add("--tokens", type=int, default=400, help="at most, in a prompt and in an answer")
    add("--vocabulary", type=int, default=10_000, help="the highest token in a prompt")
    add("--rest", type=float, default=0, help="seconds between a client's requests")
    uvloop.run(main(parser.parse_args()))
