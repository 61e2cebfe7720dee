"""Kill an engine under load, stock and with a shadow, and measure what its clients see.

    python -m benchmarks.takeover --out results -- vllm serve MODEL --enable-prompt-tokens-details

Prompts are random token ids, sent as text where `--words` gives a format for them. Results go to
OUT/NAME-*.json after every step, and OUT/NAME.png shows tokens per second through a kill.
"""

import argparse
import asyncio
import json
import statistics
import time
from collections.abc import AsyncIterator, Iterator
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import uvloop

from benchmarks.faults.faults import DEADLY
from benchmarks.loads import LOADS, Load
from benchmarks.parked import (
    Result,
    armed,
    gpu_gib,
    healthy,
    host_ms,
    nvidia_smi,
    parked_cpu,
    parked_gib,
    reloading,
    spare_is_ready,
)
from benchmarks.plot import BUCKET, through_a_kill
from benchmarks.results import read_json, write_json
from benchmarks.server import Server, new_session
from shadow_core.base.folder import Folder
from shadow_core.cli import status
from shadow_core.cli.load import Stream
from shadow_core.gateway.inquiry import MAX_DEATHS
from shadow_core.monitoring import overview

COUNTS = ("failovers", "dropped_blocks")
FAULTS = ("raise", "assert", "segfault", "spin", "flip-raise", "fill-raise", "request", "reload")
CLOCK = "--query-gpu=clocks.sm,clocks.max.sm,clocks_event_reasons.active"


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


def rate_since(moment: float, streams: list[Stream], load: Load) -> float | None:
    """Tokens a second, by the whole answers since then. Parts of answers would be mostly prefill
    or mostly decoding, since the clients move in step.
    """
    taken = [s.times[-1] - s.sent for s in streams if s.finished and s.sent > moment]
    return load.streams * load.tokens / statistics.mean(taken) if taken else None


async def stock(server: Server, result: Result) -> AsyncIterator[str]:
    server.start()
    await server.up()
    result["greedy"] = await server.greedy()
    result["throughput"], result["host_ms"] = await server.throughput(), host_ms()
    result["idle_first_token_ms"] = await server.first_token_ms()
    yield "throughput"
    async with server.load(load := server.sized("plain")) as streams:
        cut = await server.midway(streams, load)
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


def cached_share(stream: Stream) -> float:
    usage = stream.usage or {}
    hits: int = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return hits / int(usage["prompt_tokens"])


async def cached_prompts(server: Server) -> tuple[list[Any], list[Stream]]:
    """A long prompt and some usual ones, with their answers once they are cached."""
    lengths = [server.args.long_prompt, *[server.args.prompt_tokens] * 3]
    prompts = [server.prompt(length) for length in lengths]
    for _ in range(2):
        answers = await asyncio.gather(*(server.ask(prompt, 1) for prompt in prompts))
    return prompts, answers


async def kill(
    server: Server, folder: Folder, streams: list[Stream], load: Load, fault: str
) -> Result:
    victim, began = await armed(server, folder), time.monotonic()
    while not (await healthy(folder))["caught_up"]:
        await server.pause()
    caught_up = time.monotonic() - began
    (witnesses, before), _ = await asyncio.gather(
        cached_prompts(server), asyncio.sleep(server.args.settle)
    )
    open_ = await server.midway(streams, load)
    tokens_in = statistics.median(stream.counts[-1] for stream in open_)
    killed, seen = time.monotonic(), {}
    if fault == "request":
        deadly = asyncio.create_task(server.ask([DEADLY, *server.random.sample(range(999), 8)], 1))
    elif fault == "reload":
        seen["reload"] = await reloading(folder)
        killed = (await status.failover_from(folder, victim["id"])).monotonic
        open_ = [s for s in streams if s.times and s.times[0] < killed < s.times[-1]]
    else:
        server.strike(victim["device_pids"][0], fault)
    if fault != "kill":  # a request that is new at an error is suspected of it
        await status.failover_from(folder, victim["id"])
    fresh = await server.ask(server.prompt(16), 1)
    if fresh.error:
        raise SystemExit(f"the request after the kill failed: {fresh.error}")
    while not all(s.error or s.finished or s.times[-1] > fresh.times[0] + 0.2 for s in open_):
        await asyncio.sleep(0.05)
    if error := next((stream.error for stream in open_ if stream.error), None):
        raise SystemExit(f"a stream failed at the kill: {error}")
    after = [await server.ask(prompt, 1) for prompt in witnesses]
    await asyncio.sleep(killed + 3 - time.monotonic())
    failover = await status.failover_from(folder, victim["id"])
    seen |= {
        "killed": killed,
        "caught_up_s": caught_up,
        "host_ms": host_ms(),
        "first_token_ms": 1000 * (fresh.times[0] - killed),
        "pauses_ms": sorted(round(1000 * pause_at(s, killed), 1) for s in open_),
        "tokens_in": tokens_in,
        "phases_ms": failover.phases_since(killed),
        "cached_tokens": failover.cached_tokens,
        "reason": failover.reason,
        "cached_share_before": list(map(cached_share, before)),
        "cached_share_after": list(map(cached_share, after)),
        "long_prompt_ms": 1000 * (after[0].times[0] - after[0].sent),
        "timeline": timeline(streams, killed),
    }
    if fault == "request":
        seen["its_answer"], seen["suspects"] = (
            (await deadly).error,
            (await healthy(folder))["suspects"],
        )
    return seen


def pause_at(stream: Stream, killed: float) -> float:
    """The longest gap among the first events after the kill, a few of which predate it."""
    first = next((n for n, moment in enumerate(stream.times) if moment > killed), 0)
    return Stream(times=stream.times[: first + 8]).pause_after(killed) or 0.0


def sharing_clients(server: Server, kills: list[str]) -> Iterator[list[str]]:
    """No request goes through so many deaths that the gateway would end it."""
    for _, group in groupby(kills, lambda name: server.sized(name)[:3]):
        alike = list(group)
        while alike:
            yield alike[: MAX_DEATHS - 1]
            del alike[: MAX_DEATHS - 1]


async def shadow(server: Server, result: Result) -> AsyncIterator[str]:
    args = server.args
    folder = Folder.create(args.out / f"{args.name}-worker")
    server.start("--shadow-engine", "--shadow-dir", str(folder.path), "--shadow-kv", args.kv)
    await server.up()
    await armed(server, folder)
    if args.rounds:
        await spare_is_ready(server, folder)
        result["parked_cpu_idle"] = await parked_cpu(folder, 10)
        busy = asyncio.create_task(parked_cpu(folder, 10))
        result["throughput"], result["host_ms"] = await server.throughput(), host_ms()
        result["parked_cpu_loaded"] = await busy
        result["idle_first_token_ms"] = await server.first_token_ms()
    result["kills"] = []
    yield "throughput"
    result |= {"requests": 0, "errors": []}
    for names in sharing_clients(server, args.kills):
        async with server.load(server.sized(names[0])) as streams:
            if not result["kills"]:
                await spare_is_ready(server, folder)
                result["status"] = await overview.gather(folder)
            for name in names:
                load = server.sized(name)
                done = await kill(server, folder, streams, load, name.partition("+")[2] or "kill")
                result["kills"].append(done)
                done["load"], done["gpu_clock"] = name, nvidia_smi(CLOCK)
                yield f"kill {len(result['kills'])}"
                if "reload" not in done:
                    await armed(server, folder)
                    done["armed_again_s"] = time.monotonic() - done["killed"]
                    done["rate_while_arming"] = rate_since(done["killed"], streams, load)
            result["requests"] += len(streams)
            result["errors"] += [stream.error for stream in streams if stream.error]
    await asyncio.sleep(0.5)
    result["greedy"] = await server.greedy()
    result |= {
        key: value for key, value in (await overview.gather(folder)).items() if key in COUNTS
    }
    result["parked_gib"] = await parked_gib(server, folder)
    await server.stop()
    result["gpu_gib_left"] = gpu_gib()
    yield "greedy"


def summary(results: Result) -> Result:
    base, ours = results.get("stock", {}), results.get("shadow", {})
    lines: Result = {"stock restart to first token, ms": base.get("first_token_ms")}
    if kills := ours.get("kills"):
        for name in dict.fromkeys(kill["load"] for kill in kills):
            its = [kill for kill in kills if kill["load"] == name]
            if "+" not in name:
                lines[f"{name}: first token, ms"] = [round(k["first_token_ms"], 1) for k in its]
            lines[f"{name}: tokens in"] = [round(kill["tokens_in"]) for kill in its]
            lines[f"{name}: longest pause, ms"] = [kill["pauses_ms"][-1] for kill in its]
        lines["cached long prompt, ms"] = [round(kill["long_prompt_ms"]) for kill in kills]
        lines["a fixed job on the host, ms"] = [round(kill["host_ms"], 1) for kill in kills]
        lines["cache kept"] = [
            round(sum(kill["cached_share_after"]) / (sum(kill["cached_share_before"]) or 1), 3)
            for kill in kills
        ]
        rearmed = [kill for kill in kills if "armed_again_s" in kill]
        lines["armed again, s"] = [round(kill["armed_again_s"], 1) for kill in rearmed]
        lines["caught up after that, s"] = [round(kill["caught_up_s"], 1) for kill in kills[1:]]
        lines["reloads"] = [kill["reload"] for kill in kills if "reload" in kill]
        lines["phases of the last, ms"] = kills[-1]["phases_ms"]
        lines["failed requests"] = f"{len(ours['errors'])} of {ours['requests']}"
    lines |= {key: value for key, value in ours.items() if key.startswith("parked")}
    for name, half in results.items():
        lines[f"first token when idle, ms: {name}"] = half.get("idle_first_token_ms")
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
    async with new_session() as session:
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


def kills(text: str) -> list[str]:
    pairs = [part.strip().split(":") for part in text.split(",")]
    known = {*LOADS, *(f"{load}+{fault}" for load in LOADS for fault in FAULTS)}
    if any(name not in known for name, _ in pairs):
        raise ValueError(text)
    return [name for name, count in pairs for _ in range(int(count))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("command", nargs="+", help="the stock engine's command, without --host and --port")
    add("--out", type=Path, default=Path("results"))
    add("--name", default="takeover")
    add("--only", choices=["stock", "shadow", "report"], help="the other results are kept")
    add("--port", type=int, default=8000)
    add("--kv", default="shared")
    add(
        "--kills",
        type=kills,
        default="plain:5",
        help=f"LOAD[+FAULT]:COUNT,...; loads: {', '.join(LOADS)}; faults: {', '.join(FAULTS)}",
    )
    add("--settle", type=float, default=2, help="the least seconds from caught up to a kill")
    add("--rounds", type=int, default=3, help="of throughput; 0 skips it")
    add("--scale", type=float, default=1, help="of each load's streams and answers")
    add("--prompt-tokens", type=int, default=2000)
    add("--long-prompt", type=int, default=16_000)
    add("--words", help="'t{}' for the models of benchmarks.make_model")
    uvloop.run(main(parser.parse_args()))
