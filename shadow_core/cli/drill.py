"""Kill the active engine while streams are open, and report what the clients saw."""

import argparse
import asyncio
import json
import time
from itertools import accumulate
from typing import Any

import aiohttp

from shadow_core.base.errors import ShadowError
from shadow_core.base.folder import Folder
from shadow_core.base.settings import KEEP_IDLE, Listen
from shadow_core.cli.load import Stream
from shadow_core.cli.status import armed_pair, failover_from
from shadow_core.monitoring.overview import gateway_status
from shadow_core.protocol import transport
from shadow_core.protocol.control import GetApiKey, Kill

TOKENS = 64
TOKENS_BEFORE_KILL = 4
DEADLINE = 300
FAULTS = {"kill": Kill("SIGKILL"), "crash": Kill("SIGSEGV"), "stop": Kill("SIGSTOP")}


def _connect(listen: Listen, api_key: str | None) -> tuple[aiohttp.ClientSession, str]:
    connector: aiohttp.BaseConnector
    if listen.uds:
        connector = aiohttp.UnixConnector(listen.uds, limit=0, keepalive_timeout=KEEP_IDLE)
        url = "http://localhost"
    else:  # our own port, whose certificate is for another name
        connector = aiohttp.TCPConnector(limit=0, ssl=False, keepalive_timeout=KEEP_IDLE)
        url = listen.url("localhost")
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else None
    return aiohttp.ClientSession(connector=connector, headers=headers), url


async def _drill(folder: Folder, count: int, kill: Kill) -> dict[str, Any]:
    victim = (await armed_pair(folder)).state.id
    keeper = folder.keeper_socket(victim)
    if (gateway := await gateway_status(folder)) is None:
        raise ShadowError("a drill measures through the gateway, and this worker has none")
    session, url = _connect(gateway.listen, await transport.ask(keeper, GetApiKey()))
    async with session:
        async with session.get(f"{url}/v1/models", raise_for_status=True) as response:
            model = (await response.json())["data"][0]["id"]
        streams = [Stream() for _ in range(count)]
        running = asyncio.gather(
            *(
                stream.run(session, url, model=model, prompt=f"Story {n}: Once", max_tokens=TOKENS)
                for n, stream in enumerate(streams)
            )
        )
        enough = all if kill.signal == "SIGSEGV" else any  # or the others would be suspects
        while not enough(len(stream.times) >= TOKENS_BEFORE_KILL for stream in streams):
            if running.done():
                raise ShadowError(f"nothing was killed, since streams fail: {streams[0].error}")
            await asyncio.sleep(0.002)
        killed = await transport.ask(keeper, kill)
        if kill.signal == "SIGSEGV":  # a request that is new at a crash is suspected of it
            await failover_from(folder, victim)
        fresh = await Stream().run(session, url, model=model, prompt="Hello", max_tokens=1)
        await running
    failover = await failover_from(folder, victim)
    phases = failover.phases_since(killed)
    timeline = dict(zip(phases, accumulate(phases.values()), strict=True))
    pauses = [pause for stream in streams if (pause := stream.pause_after(killed))]
    return {
        "from": victim,
        "to": failover.to,
        "cache": failover.cache,
        "first_token_ms": 1000 * (fresh.times[0] - killed) if fresh.times else None,
        "longest_pause_ms": 1000 * max(pauses) if pauses else None,
        "requests": count + 1,
        "errors": [stream.error for stream in (*streams, fresh) if stream.error],
        "timeline_ms": timeline,
    }


_PHASES = {
    "noticed": "the death is noticed, and the rest of the engine killed",
    "election": "the shadow has the lock",
    "fence": "the dead engine can run no more code",
    "kv": "the shadow has its KV memory",
    "state": "the shadow is active",
}


async def run(args: argparse.Namespace) -> int:
    began = time.monotonic()
    try:
        async with asyncio.timeout(DEADLINE):
            report = await _drill(Folder.find(args.dir), args.streams, FAULTS[args.fault])
    except (OSError, aiohttp.ClientError) as error:
        seconds = time.monotonic() - began
        raise ShadowError(f"the drill broke off after {seconds:.0f} s: {error!r}") from None
    if args.json:
        print(json.dumps(report, indent=2))
        return bool(report["errors"])
    print(f"Killed {report['from']} under {args.streams} streams; {report['to']} took over.\n")
    print(f"{0:9.1f} ms  {FAULTS[args.fault].signal}")
    for phase, milliseconds in report["timeline_ms"].items():
        print(f"{milliseconds:9.1f} ms  {_PHASES[phase]}")
    if report["first_token_ms"] is not None:
        print(f"{report['first_token_ms']:9.1f} ms  a new request has its first token")
    if report["longest_pause_ms"] is not None:
        print(f"\nLongest pause in a stream: {report['longest_pause_ms']:.1f} ms")
    print(f"Prefix cache: {report['cache']}")
    print(f"Failed requests: {len(report['errors'])} of {report['requests']}")
    for failure in report["errors"]:
        print(f"  {failure}")
    return bool(report["errors"])
