"""Two CPU vLLM workers behind sglang-router under steady load. One engine is killed.

    make .venvs/vllm/.installed .venvs/routers/.installed
    .venvs/dev/bin/python -m benchmarks.fleet [--model MODEL]

Each worker is pinned to a core, which stands for its GPU. Without a shadow the worker is started
again at once, as an orchestrator would. OUT/fleet.png shows what the clients saw.
"""

import argparse
import asyncio
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import aiohttp

from benchmarks.plot import behind_a_router
from benchmarks.results import write_json
from benchmarks.server import new_session
from scripts.download_model import DownloadFailed, download
from shadow_core.cli.load import Stream
from tests.harness import Process, Worker, answers, free_port, wait_for
from tests.plugins import setups
from tests.router import Router

USERS, TOKENS = 8, 24
BEFORE, AFTER = 40, 200  # seconds around the kill


async def load(url: str, model: str, kill: Callable[[], object]) -> list[dict[str, float | None]]:
    streams: list[Stream] = []
    killed = time.monotonic() + BEFORE

    async def user(session: aiohttp.ClientSession, number: int) -> None:
        await asyncio.sleep(number / 2)
        while time.monotonic() < killed + AFTER:
            streams.append(stream := Stream())
            prompt = f"{len(streams)}. " + "Tell me about the lighthouse. " * 4
            await stream.run(session, url, model=model, prompt=prompt, max_tokens=TOKENS)

    async with new_session() as session:
        users = asyncio.gather(*(user(session, number) for number in range(USERS)))
        await asyncio.sleep(BEFORE)
        await asyncio.gather(users, asyncio.to_thread(kill))
    return [
        {
            "sent": s.sent - killed,
            "first_token": None if s.error else s.times[0] - s.sent,
            "rate": None if s.error else (TOKENS - 1) / (s.times[-1] - s.times[0]),
        }
        for s in streams
    ]


def run(model: str, shadow: bool, home: Path, cleanup: ExitStack) -> list[dict[str, float | None]]:
    def spawn(*command: object) -> Process:
        process = Process(command, home / "log", setups.ENV)
        cleanup.callback(process.stop, signal.SIGTERM)
        return process

    router = Router(spawn, "sglang")
    cores = sorted(os.sched_getaffinity(0))[:2]
    commands = [["taskset", "-c", core, *setups.vllm(model)] for core in cores]
    ports = [free_port(), free_port()]
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    if shadow:
        workers = []
        for command, port in zip(commands, ports, strict=True):
            command += ["--shadow-router", router.url]
            workers.append(Worker(command, home / str(port), setups.ENV, port, setups.PATIENCE))
            cleanup.callback(workers[-1].stop)
        for worker in workers:
            worker.armed()
        router.start("--policy", "round_robin")

        def armed() -> object:
            time.sleep(1)  # asking takes time from the engines' cores
            return workers[0].engine("shadow")

        def kill() -> None:
            killed = time.monotonic()
            workers[0].kill()
            wait_for(armed, "a new shadow", AFTER + setups.PATIENCE)
            print(f"armed again after {time.monotonic() - killed:.0f} s; the load lasts {AFTER}")
    else:
        servers = [spawn(*c, "--port", port) for c, port in zip(commands, ports, strict=True)]
        wait_for(lambda: all(answers(f"{url}/health") for url in urls), "stock", setups.PATIENCE)
        router.start("--policy", "round_robin", "--worker-urls", *urls)

        def kill() -> None:
            for pid in servers[0].family():
                os.kill(pid, signal.SIGKILL)
            servers[0].process.wait()
            spawn(*commands[0], "--port", ports[0])

    router.lists(*urls)
    return asyncio.run(load(router.url, model, kill))


def summary(requests: list[dict[str, float | None]]) -> str:
    def median(figure: str, start: float, end: float) -> float:
        within = (r[figure] for r in requests if start <= (r["sent"] or 0) < end)
        return statistics.median(value for value in within if value is not None)

    lines = [f"{sum(r['rate'] is None for r in requests)} of {len(requests)} failed"]
    for figure in ("first_token", "rate"):
        before, after = median(figure, -BEFORE, 0), median(figure, 0, 60)
        lines.append(f"median {figure}: {before:.2f} before, {after:.2f} in the next minute")
    return "; ".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    args = parser.parse_args()
    try:
        out, model = args.out, download(args.model)
    except DownloadFailed as error:
        raise SystemExit(error) from None
    out.mkdir(parents=True, exist_ok=True)
    results = {}
    for name in ("stock", "shadow"):
        with tempfile.TemporaryDirectory() as scratch, ExitStack() as cleanup:
            results[name] = requests = run(model, name == "shadow", Path(scratch), cleanup)
        write_json(out / "fleet.json", results)
        print(f"{name}: {summary(requests)}")
    behind_a_router(results, out / "fleet.png")
