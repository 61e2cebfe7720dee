"""Asking a worker how it is, and asking it to hand over."""

import argparse
import asyncio
import json
import time
from contextlib import suppress

from shadow_core.base.errors import ShadowError
from shadow_core.base.folder import Folder
from shadow_core.base.processes import container
from shadow_core.base.settings import DRAIN_TIMEOUT
from shadow_core.monitoring import overview, roster
from shadow_core.protocol import control, transport
from shadow_core.protocol.control import EngineStatus
from shadow_core.protocol.history import Failover

FAILOVER_DEADLINE = 60.0


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


async def show(args: argparse.Namespace) -> int:
    folder = Folder.find(args.dir)
    status = await overview.gather(folder)
    if not any(status[part] for part in ("engines", "gms", "gateway", "supervisor", "hosts")):
        raise ShadowError(f"no worker runs in {folder.path}")
    if args.json:
        print(json.dumps(status, indent=2))
        return 0
    is_mixed = len({engine["edition"] for engine in status["engines"]}) > 1
    for engine in status["engines"]:
        memory = ", ".join(f"{kind} {_gib(size)}" for kind, size in engine["memory"].items())
        detail = engine["phase"] + (f"; KV {engine['kv']}; {memory}" if memory else "")
        detail += f"; edition {engine['edition']}" * is_mixed
        print(f"{engine['id']:14} {engine['role']:9} pid {engine['pid']:<8} {detail}")
        for part in engine["hosts"]:
            print(f"{'':24} pid {part['pid']:<8} on host {part['host']}")
    if spare := status["spare"]:
        print(f"{spare['id']:14} {'spare':9} pid {spare['pid']:<8} {spare['phase']}")
    for service in status["gms"]:
        print(f"{'gms':24} pid {service['pid']:<8} {_gib(service['bytes'])} on {service['device']}")
    for host in status["hosts"]:
        held = _gib(sum(service["bytes"] for service in host["gms"]))
        detail = f"GMS holds {held}" if host["connected"] else "MISSING: no engine can start"
        print(f"host {host['host']:<19} {host['address']:12} {detail}")
    if gateway := status["gateway"]:
        print(f"{'gateway':24} pid {gateway['pid']:<8} {gateway['address']}")
    print(f"\n{'Armed' if status['armed'] else 'NOT ARMED'}. Failovers: {status['failovers']}.")
    if status["armed"] and not status["caught_up"]:
        print("The shadow is still replaying open answers, so a takeover would pause for longer.")
    if status["dropped_blocks"]:
        print(f"KV blocks that failed their check, and were dropped: {status['dropped_blocks']}.")
    if (suspects := status["suspects"]) and suspects["suspected"]:
        line = "Requests suspected of killing an engine: {suspected}; waiting now: {waiting}; "
        line += "longest wait: {longest_wait_seconds:.1f} s. Bodies refused: {refused_bodies}."
        print(line.format(**suspects))
    if (supervisor := status["supervisor"]) and supervisor["reloading"]:
        print("A reload is under way.")
    if supervisor and supervisor["failed_starts"]:
        print(
            f"Failed starts in a row: {supervisor['failed_starts']}; next try in "
            f"{supervisor['retry_in']} s. Last error: {supervisor['last_error'] or 'see the log'}"
        )
    for failover in status["last_failovers"][-5:]:
        when = time.strftime("%F %T", time.localtime(failover["time"]))
        phases = ", ".join(f"{name} {ms:.1f}" for name, ms in failover["phases_ms"].items())
        print(
            f"  {when}  {failover['from']} -> {failover['to']}  {failover['cause']}  "
            f"cache {failover['cache']}  ms: {phases}\n      {failover['reason']}"
        )
        if counts := failover["requests"]:
            line = "      {continued} continued, {resent} sent again, {failed} failed"
            print((line + ", {suspected} suspected" * bool(counts["suspected"])).format(**counts))
    return 0


async def _passes(folder: Folder, what: str) -> bool:
    if what == "gateway":
        return await overview.gateway_status(folder) is not None
    if what == "gms":
        return bool(await overview.services(folder))
    engines = await roster.statuses(folder)
    if what == "engine":  # whatever its role: the keeper deals with an engine that hangs
        return any(engine.container == container() for engine in engines)
    # A parked shadow beside no active engine is a takeover under way.
    serving = any(e.state.role != "starting" and not e.state.is_draining for e in engines)
    if (gateway := await overview.gateway_status(folder)) is None:
        return serving and not folder.gateway_record.exists()
    return serving and not gateway.draining


async def check(args: argparse.Namespace) -> int:
    passed = await _passes(Folder.find(args.dir), args.what)
    print(f"{args.what}: {'yes' if passed else 'no'}")
    return 0 if passed else 1


async def forget(args: argparse.Namespace) -> int:
    folder = Folder.find(args.dir)
    if (count := await overview.ask(folder, "gateway", control.Forget())) is None:
        raise ShadowError(f"no gateway answers in {folder.path}")
    print(f"Bodies forgotten: {count}.")
    return 0


async def armed_pair(folder: Folder, at_once: bool = False) -> EngineStatus:
    """The active engine, provided that a shadow stands behind it. That may catch up first."""
    by_role = {engine.state.role: engine for engine in await roster.statuses(folder)}
    if "active" not in by_role:
        raise ShadowError(f"no engine is active in {folder.path}")
    if "shadow" not in by_role:
        raise ShadowError("no shadow is armed, so nothing can take over")
    if at_once:
        return by_role["active"]
    await overview.let_shadow_catch_up(folder, by_role["shadow"].state.id)
    return await armed_pair(folder, at_once=True)


async def failover_from(folder: Folder, engine: str) -> Failover:
    deadline = time.monotonic() + FAILOVER_DEADLINE
    while time.monotonic() < deadline:
        await asyncio.sleep(0.05)
        for failover in overview.history(folder, await roster.statuses(folder)).recent:
            if failover.source == engine:
                return failover
    raise ShadowError(f"no engine has taken over from {engine} within a minute")


async def switchover(args: argparse.Namespace) -> int:
    folder = Folder.find(args.dir)
    active = (await armed_pair(folder, at_once=args.force)).state.id
    request = control.Switchover(args.timeout or (0 if args.force else DRAIN_TIMEOUT), args.force)
    with suppress(OSError):  # it may be gone before it can say so
        await transport.ask(folder.keeper_socket(active), request, request.timeout + 10)
    failover = await failover_from(folder, active)
    print(f"{failover.to} took over from {active} in {sum(failover.phases_ms.values()):.1f} ms")
    return 0
