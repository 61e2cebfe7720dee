"""Asking a worker how it is, and asking it to hand over."""

import argparse
import asyncio
import json
import time
from contextlib import suppress

from shadow_core.base.errors import ShadowError
from shadow_core.base.folder import Folder, read_json
from shadow_core.base.settings import DRAIN_TIMEOUT
from shadow_core.keeper.main import container
from shadow_core.monitoring import roster
from shadow_core.protocol import history, transport
from shadow_core.protocol.transport import Message

_ENGINE_KEYS = ("id", "role", "phase", "pid", "pids", "device_pids", "kv", "memory")
_FAILOVER_KEYS = ("time", "from", "to", "cause", "reason", "cache", "cached_tokens", "phases_ms")


async def _ask(folder: Folder, name: str) -> Message | None:
    with suppress(OSError):
        return await transport.ask(folder.socket(name), "status")
    return None


async def gather(folder: Folder) -> Message:
    names = ["gateway", "supervisor", *(f"gms-{device}" for device in folder.devices())]
    gateway, supervisor, *services = await asyncio.gather(*(_ask(folder, name) for name in names))
    engines = await roster.states(folder)
    past = history.read(folder)
    return {
        "engines": [{key: engine[key] for key in _ENGINE_KEYS} for engine in engines],
        "armed": any(engine["role"] == "shadow" for engine in engines),
        "gms": list(filter(None, services)),
        "gateway": gateway,
        "supervisor": supervisor,
        "failovers": sum(past["causes"].values()),
        "last_failovers": [{key: f[key] for key in _FAILOVER_KEYS} for f in past["recent"]],
    }


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


async def show(args: argparse.Namespace) -> int:
    folder = Folder.find(args.dir)
    status = await gather(folder)
    if not any(status[part] for part in ("engines", "gms", "gateway", "supervisor")):
        raise ShadowError(f"no worker runs in {folder.path}")
    if args.json:
        print(json.dumps(status, indent=2))
        return 0
    for engine in status["engines"]:
        memory = ", ".join(f"{kind} {_gib(size)}" for kind, size in engine["memory"].items())
        detail = engine["phase"] + (f"; KV {engine['kv']}; {memory}" if memory else "")
        print(f"{engine['id']:14} {engine['role']:9} pid {engine['pid']:<8} {detail}")
    for service in status["gms"]:
        print(f"{'gms':24} pid {service['pid']:<8} {_gib(service['bytes'])} on {service['device']}")
    if gateway := status["gateway"]:
        print(f"{'gateway':24} pid {gateway['pid']:<8} {gateway['address']}")
    print(f"\n{'Armed' if status['armed'] else 'NOT ARMED'}. Failovers: {status['failovers']}.")
    if (supervisor := status["supervisor"]) and supervisor["failed_starts"]:
        print(
            f"Failed starts in a row: {supervisor['failed_starts']}; next try in "
            f"{supervisor['retry_in']} s. Last error: {supervisor['last_error'] or 'see the log'}"
        )
    for failover in status["last_failovers"][-5:]:
        when = time.strftime("%F %T", time.localtime(failover["time"]))
        phases = ", ".join(f"{name} {ms:.1f}" for name, ms in failover["phases_ms"].items())
        print(
            f"  {when}  {failover['from']} -> {failover['to']}  {failover['cause']}  "
            f"cache {failover['cache']}  ms: {phases}"
        )
    return 0


async def _passes(folder: Folder, what: str) -> bool:
    if what == "gateway":
        return await _ask(folder, "gateway") is not None
    if what == "gms":
        return any([await _ask(folder, f"gms-{device}") for device in folder.devices()])
    engines = await roster.states(folder)
    if what == "engine":  # whatever its role: the keeper deals with an engine that hangs
        return any(engine["container"] == container() for engine in engines)
    # A parked shadow beside no active engine is a takeover under way.
    serving = any(engine["role"] != "starting" for engine in engines)
    if read_json(folder.gateway_record) is None:
        return serving
    return serving and await _passes(folder, "gateway")


async def check(args: argparse.Namespace) -> int:
    passed = await _passes(Folder.find(args.dir), args.what)
    print(f"{args.what}: {'yes' if passed else 'no'}")
    return 0 if passed else 1


async def armed_pair(folder: Folder) -> Message:
    """The active engine's state, provided that a shadow stands behind it."""
    by_role = {engine["role"]: engine for engine in await roster.states(folder)}
    if "active" not in by_role:
        raise ShadowError(f"no engine is active in {folder.path}")
    if "shadow" not in by_role:
        raise ShadowError("no shadow is armed, so nothing can take over")
    return by_role["active"]


async def failover_from(folder: Folder, engine: str) -> Message:
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        for failover in history.read(folder)["recent"]:
            if failover["from"] == engine:
                return dict(failover)
        await asyncio.sleep(0.01)
    raise ShadowError(f"no engine has taken over from {engine} within a minute")


async def switchover(args: argparse.Namespace) -> int:
    folder = Folder.find(args.dir)
    active = (await armed_pair(folder))["id"]
    with suppress(ConnectionError):  # it may be gone before it can say so
        await transport.ask(folder.keeper_socket(active), "switchover", DRAIN_TIMEOUT + 10)
    failover = await failover_from(folder, active)
    print(
        f"{failover['to']} took over from {active} in {sum(failover['phases_ms'].values()):.1f} ms"
    )
    return 0
