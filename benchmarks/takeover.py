"""Kill an engine under load, stock and with a shadow, and measure what its clients see.

    python -m benchmarks.takeover --out results -- vllm serve MODEL --enable-prompt-tokens-details

Prompts are random token ids, sent as text where `--words` gives a format for them. Results go to
OUT/NAME-*.json after every step, and OUT/NAME.png shows tokens per second through a kill.
"""

import argparse
import asyncio
import json
import os
import random
import signal
import statistics
import subprocess
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import uvloop

from benchmarks.plot import BUCKET, through_a_kill
from shadow_core.cli import status
from shadow_core.cli.load import Stream
from shadow_core.folder import Folder, read_json, write_json
from shadow_core.processes import Child

Result = dict[str, Any]
MIDWAY_DEADLINE = 60.0


def nvidia_smi(query: str) -> list[list[str]]:
    with suppress(FileNotFoundError):
        output = subprocess.check_output(["nvidia-smi", query, "--format=csv,noheader,nounits"])
        return [line.split(", ") for line in output.decode().splitlines()]
    return []


def gpu_gib() -> float | None:
    rows = nvidia_smi("--query-gpu=memory.used")
    return int(rows[0][0]) / 1024 if rows else None


class Server:
    def __init__(self, args: argparse.Namespace, session: aiohttp.ClientSession) -> None:
        self.args, self.session = args, session
        self.url = f"http://127.0.0.1:{args.port}"
        self.random = random.Random(0)
        self.model = ""
        self.child: Child

    def start(self, *flags: str) -> None:
        address = ["--host", "127.0.0.1", "--port", str(self.args.port)]
        self.child = Child([*self.args.command, *address, *flags], {})

    async def stop(self) -> None:
        family = psutil.Process(self.child.pid).children(recursive=True)
        self.child.reap()
        await asyncio.to_thread(psutil.wait_procs, family, 2)

    async def pause(self) -> None:
        if psutil.Process(self.child.pid).status() == psutil.STATUS_ZOMBIE:
            raise SystemExit("the server has exited")
        await asyncio.sleep(0.1)

    async def up(self) -> None:
        while True:
            with suppress(aiohttp.ClientError):
                async with self.session.get(f"{self.url}/v1/models") as response:
                    if response.ok:
                        self.model = (await response.json())["data"][0]["id"]
                        return
            await self.pause()

    def prompt(self, length: int, source: random.Random | None = None) -> str | list[int]:
        tokens = (source or self.random).choices(range(100, 30_000), k=length)
        return " ".join(map(self.args.words.format, tokens)) if self.args.words else tokens

    async def ask(self, prompt: Any, tokens: int, stream: Stream | None = None) -> Stream:
        usage = {"include_usage": True, "continuous_usage_stats": stream is not None}
        fields = {"prompt": prompt, "max_tokens": tokens, "stream_options": usage}
        return await (stream or Stream()).run(self.session, self.url, model=self.model, **fields)

    async def greedy(self) -> list[str]:
        """One request at a time, so that every run has the same batches."""
        prompts = [self.prompt(20 + 60 * n, random.Random(n)) for n in range(8)]
        return ["".join((await self.ask(prompt, 32)).texts) for prompt in prompts]

    async def throughput(self) -> list[float]:
        """Generated tokens a second over whole batches of new prompts, after one to warm up."""
        rates = []
        for tokens in [16] + [self.args.tokens] * self.args.rounds:
            prompts = [self.prompt(self.args.prompt_tokens) for _ in range(self.args.streams)]
            began = time.monotonic()
            streams = await asyncio.gather(*(self.ask(prompt, tokens) for prompt in prompts))
            made = sum((stream.usage or {})["completion_tokens"] for stream in streams)
            rates.append(made / (time.monotonic() - began))
        return rates[1:]

    @asynccontextmanager
    async def load(self) -> AsyncIterator[list[Stream]]:
        """Each client sends a new prompt as soon as its last answer ends."""
        streams: list[Stream] = []

        async def client() -> None:
            while True:
                streams.append(stream := Stream())
                await self.ask(self.prompt(self.args.prompt_tokens), self.args.tokens, stream)
                await asyncio.sleep(0.25 if stream.error else 0)

        clients = [asyncio.create_task(client()) for _ in range(self.args.streams)]
        try:
            yield streams
        finally:
            for task in clients:
                task.cancel()

    async def midway(self, streams: list[Stream]) -> list[Stream]:
        """Wait until every client is in mid-answer, and the typical one is halfway."""
        give_up = time.monotonic() + MIDWAY_DEADLINE
        while True:
            open_ = [stream for stream in streams if not stream.finished and not stream.error]
            counts = [stream.counts[-1] if stream.counts else 0 for stream in open_]
            all_begun = len(counts) == self.args.streams and min(counts) > 0
            if all_begun and 0.5 <= statistics.median(counts) / self.args.tokens < 0.7:
                return open_
            if time.monotonic() > give_up:
                raise SystemExit(f"the streams never ran together; is KV short? Tokens: {counts}")
            await asyncio.sleep(0.02)


def timeline(streams: list[Stream], killed: float) -> list[float]:
    """Tokens a second in each bucket, from two seconds before the kill."""
    counts = [0.0] * int((time.monotonic() - killed + 2) / BUCKET)
    for stream in streams:
        for moment, (before, after) in zip(
            stream.times, pairwise([0, *stream.counts]), strict=True
        ):
            if 0 <= (bucket := (moment - killed + 2) / BUCKET) < len(counts):
                counts[int(bucket)] += (after - before) / BUCKET
    return counts


async def stock(server: Server, result: Result) -> AsyncIterator[str]:
    server.start()
    await server.up()
    result["greedy"] = await server.greedy()
    result["throughput"] = await server.throughput()
    yield "throughput"
    async with server.load() as streams:
        cut = await server.midway(streams)
        killed = time.monotonic()
        await server.stop()
        server.start()
        await server.up()
        result["first_token_ms"] = 1000 * ((await server.ask("1", 1)).times[0] - killed)
        await asyncio.sleep(4)
        result["timeline"] = timeline(streams, killed)
        result["streams_lost"] = sum(bool(stream.error) for stream in cut)
    await asyncio.sleep(0.5)
    result["greedy_again"] = await server.greedy()
    await server.stop()
    yield "restart"


async def healthy(folder: Folder) -> Result:
    """The worker's status. It would retry a shadow that cannot start for ever, but we must not."""
    state = await status.gather(folder)
    if (supervisor := state["supervisor"]) and supervisor["failed_starts"]:
        raise SystemExit(f"a shadow failed to start: {supervisor['last_error']}")
    return state


async def armed(server: Server, folder: Folder) -> Result:
    """The active engine, once a shadow is parked."""
    while True:
        roles = {engine["role"]: engine for engine in (await healthy(folder))["engines"]}
        if roles.keys() >= {"active", "shadow"}:
            return dict(roles["active"])
        await server.pause()
        await asyncio.sleep(0.4)


async def parked_cpu(folder: Folder, seconds: float) -> dict[str, float]:
    """Percent of a core over all of the shadow's processes, by the names of their threads."""
    (shadow,) = (e for e in (await status.gather(folder))["engines"] if e["role"] == "shadow")

    def used() -> Counter[str]:
        nanoseconds: Counter[str] = Counter()
        for thread in (t for pid in shadow["pids"] for t in Path(f"/proc/{pid}/task").iterdir()):
            with suppress(OSError):
                name = (thread / "comm").read_text().strip()
                nanoseconds[name] += int((thread / "schedstat").read_text().split()[0])
        return nanoseconds

    await asyncio.sleep(2)  # engines spin for a moment after their last request
    before = used()
    await asyncio.sleep(seconds)
    shares = {name: round(spent / seconds / 1e7, 3) for name, spent in (used() - before).items()}
    return {"all": round(sum(shares.values()), 2), **shares}


def cached_share(stream: Stream) -> float:
    usage = stream.usage or {}
    hits: int = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return hits / int(usage["prompt_tokens"])


async def rearming(server: Server, folder: Folder) -> Result:
    """The GPU's peak use while a shadow arms, and its gain once that is parked.

    What the active engine gains meanwhile is left out, where the driver tells processes apart.
    """
    (active,) = (e for e in (await healthy(folder))["engines"] if e["role"] == "active")

    def by_active() -> float:
        rows = nvidia_smi("--query-compute-apps=pid,used_memory")
        pids = set(map(str, active["pids"]))
        return sum(int(mib) for pid, mib in rows if pid in pids and mib.isdigit()) / 1024

    alone, own, peak = gpu_gib() or 0.0, by_active(), 0.0
    while True:
        peak = max(peak, await asyncio.to_thread(gpu_gib) or 0.0)
        if (await healthy(folder))["armed"]:
            gain, its_own = (gpu_gib() or 0) - alone, by_active() - own
            return {"peak_gpu_gib": peak, "parked_gib": gain - its_own, "active_gain_gib": its_own}
        await server.pause()
        await asyncio.sleep(0.3)


async def kill(server: Server, folder: Folder, streams: list[Stream], rearm: bool) -> Result:
    args, victim = server.args, await armed(server, folder)
    witnesses = [server.prompt(args.long_prompt)]
    witnesses += [server.prompt(args.prompt_tokens) for _ in range(3)]
    for _ in range(2):
        before = await asyncio.gather(*(server.ask(prompt, 1) for prompt in witnesses))
    open_ = await server.midway(streams)
    killed = time.monotonic()
    os.kill(victim["device_pids"][0], signal.SIGKILL)
    fresh = await server.ask(server.prompt(16), 1)
    if fresh.error:
        raise SystemExit(f"the request after the kill failed: {fresh.error}")
    while not all(s.error or s.finished or s.times[-1] > fresh.times[0] + 0.2 for s in open_):
        await asyncio.sleep(0.05)
    after = [await server.ask(prompt, 1) for prompt in witnesses]
    await asyncio.sleep(killed + 3 - time.monotonic())
    failover = await status.failover_from(folder, victim["id"])
    result = {
        "first_token_ms": 1000 * (fresh.times[0] - killed),
        "pauses_ms": sorted(round(1000 * pause_at(s, killed), 1) for s in open_),
        "phases_ms": {"noticed": 1000 * (failover["monotonic"] - killed)} | failover["phases_ms"],
        "cached_tokens": failover["cached_tokens"],
        "cached_share_before": list(map(cached_share, before)),
        "cached_share_after": list(map(cached_share, after)),
        "long_prompt_ms": 1000 * (after[0].times[0] - after[0].sent),
        "timeline": timeline(streams, killed),
    }
    if rearm:
        result |= await rearming(server, folder) | {"armed_again_s": time.monotonic() - killed}
    return result


def pause_at(stream: Stream, killed: float) -> float:
    """The longest gap among the first events after the kill, a few of which predate it."""
    first = next((n for n, moment in enumerate(stream.times) if moment > killed), 0)
    return Stream(times=stream.times[: first + 8]).pause_after(killed) or 0.0


async def shadow(server: Server, result: Result) -> AsyncIterator[str]:
    args = server.args
    folder = Folder.create(args.out / f"{args.name}-worker")
    server.start("--shadow-engine", "--shadow-dir", str(folder.path), "--shadow-kv", args.kv)
    await server.up()
    await armed(server, folder)
    result["status"] = await status.gather(folder)
    if args.rounds:
        result["parked_cpu_idle"] = await parked_cpu(folder, 3)
        busy = asyncio.create_task(parked_cpu(folder, 10))
        result["throughput"] = await server.throughput()
        result["parked_cpu_loaded"] = await busy
    result["kills"] = []
    yield "throughput"
    async with server.load() as streams:
        for number in range(1, args.kills + 1):
            result["kills"].append(await kill(server, folder, streams, number < args.kills))
            result["requests"] = len(streams)
            result["errors"] = [stream.error for stream in streams if stream.error]
            yield f"kill {number}"
    await asyncio.sleep(0.5)
    result["greedy"] = await server.greedy()
    result["failovers"] = (await status.gather(folder))["failovers"]
    await server.stop()
    result["gpu_gib_left"] = gpu_gib()
    yield "greedy"


def summary(results: Result) -> Result:
    base, ours = results.get("stock", {}), results.get("shadow", {})
    lines: Result = {"stock restart to first token, ms": base.get("first_token_ms")}
    if kills := ours.get("kills"):
        lines["first token, ms"] = [round(kill["first_token_ms"], 1) for kill in kills]
        lines["longest pause, ms"] = [kill["pauses_ms"][-1] for kill in kills]
        lines["cached long prompt, ms"] = [round(kill["long_prompt_ms"]) for kill in kills]
        lines["cache kept"] = [
            round(sum(kill["cached_share_after"]) / (sum(kill["cached_share_before"]) or 1), 3)
            for kill in kills
        ]
        rearmed = [kill for kill in kills if "armed_again_s" in kill]
        lines["armed again, s"] = [round(kill["armed_again_s"], 1) for kill in rearmed]
        lines["parked shadow, GiB"] = [round(kill["parked_gib"], 2) for kill in rearmed]
        lines["phases of the last, ms"] = kills[-1]["phases_ms"]
        lines["failed requests"] = f"{len(ours['errors'])} of {ours['requests']}"
    lines |= {key: value for key, value in ours.items() if key.startswith("parked")}
    rates = {
        n: statistics.median(r["throughput"]) for n, r in results.items() if r.get("throughput")
    }
    lines |= {f"tokens a second: {name}": round(rate) for name, rate in rates.items()}
    if len(rates) == 2:
        lines["throughput, of stock's"] = round(rates["shadow"] / rates["stock"], 3)
    for name, other in (("shadow", ours.get("greedy")), ("stock again", base.get("greedy_again"))):
        if other and "greedy" in base:
            equal = sum(a == b for a, b in zip(base["greedy"], other, strict=True))
            lines[f"greedy answers equal to stock's: {name}"] = f"{equal} of {len(other)}"
    return lines


async def main(args: argparse.Namespace) -> None:
    args.out.mkdir(parents=True, exist_ok=True)
    gpus = nvidia_smi("--query-gpu=name,driver_version")
    setting = {"command": args.command, "hardware": ", driver ".join(gpus[0]) if gpus else "CPU"}
    paths = {half: args.out / f"{args.name}-{half.__name__}.json" for half in (stock, shadow)}
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        for half, path in paths.items():
            if args.only in (None, half.__name__):
                result: Result = dict(setting)
                async for step in half(Server(args, session), result):
                    write_json(path, result)
                    so_far = summary({half.__name__: result})
                    print(f"benchmark: {half.__name__}, {step}: {so_far}", flush=True)
    results = {half.__name__: read_json(path) or {} for half, path in paths.items()}
    print(json.dumps(summary(results), indent=1))
    if results["stock"].get("timeline") and results["shadow"].get("kills"):
        through_a_kill(results, args.out / f"{args.name}.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("command", nargs="+", help="the stock engine's command, without --host and --port")
    add("--out", type=Path, default=Path("results"))
    add("--name", default="takeover")
    add("--only", choices=["stock", "shadow", "report"], help="the other results are kept")
    add("--port", type=int, default=8000)
    add("--kv", default="shared")
    add("--kills", type=int, default=5)
    add("--rounds", type=int, default=3, help="of throughput; 0 skips it")
    add("--streams", type=int, default=64)
    add("--prompt-tokens", type=int, default=2000)
    add("--tokens", type=int, default=400, help="in each answer")
    add("--long-prompt", type=int, default=16_000)
    add("--words", help="'t{}' for the models of benchmarks.make_model")
    uvloop.run(main(parser.parse_args()))
