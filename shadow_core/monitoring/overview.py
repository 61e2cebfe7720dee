"""Asking every part of a worker how it is."""

import asyncio
from contextlib import suppress
from typing import Any

import msgspec

from shadow_core.base.folder import Folder
from shadow_core.monitoring import roster
from shadow_core.protocol import control, transport
from shadow_core.protocol.control import EngineStatus
from shadow_core.protocol.gms import GetGmsStatus, GmsStatus
from shadow_core.protocol.history import History
from shadow_core.protocol.hosts import GetHosts, GetOverview
from shadow_core.protocol.records import R, Request

HEAD_WITHIN = 4.0
CAUGHT_UP_WITHIN = 20.0


async def ask(folder: Folder, name: str, request: Request[R], timeout: float = 2) -> R | None:
    with suppress(OSError):
        return await transport.ask(folder.socket(name), request, timeout)
    return None


async def gateway_status(folder: Folder) -> control.GatewayStatus | None:
    return await ask(folder, "gateway", control.GetGatewayStatus())


async def let_shadow_catch_up(folder: Folder, shadow: str) -> None:
    """Before a takeover that can wait, whose pause would otherwise include the rest."""
    with suppress(TimeoutError):
        async with asyncio.timeout(CAUGHT_UP_WITHIN):
            while (gateway := await gateway_status(folder)) and gateway.caught_up != shadow:
                await asyncio.sleep(0.05)


async def services(folder: Folder) -> list[GmsStatus]:
    asked = (ask(folder, f"gms-{device}", GetGmsStatus()) for device in folder.devices())
    return list(filter(None, await asyncio.gather(*asked)))


def history(folder: Folder, engines: list[EngineStatus]) -> History:
    known = [roster.saved_history(folder), *(engine.history for engine in engines)]
    return max(known, key=lambda history: history.revision)


def _describe(engine: EngineStatus) -> dict[str, Any]:
    state = engine.state
    return {
        "id": state.id,
        "role": state.role,
        "phase": state.phase,
        "pid": state.pid,
        "pids": engine.pids,
        "device_pids": engine.device_pids,
        "edition": state.edition,
        "kv": state.kv,
        "memory": state.memory,
        "hosts": msgspec.to_builtins(engine.parts),
    }


async def gather(folder: Folder) -> dict[str, Any]:
    """What `status --json` prints."""
    if from_head := await ask(folder, "follower", GetOverview(), HEAD_WITHIN):
        return from_head
    gateway, supervisor, held, engines, followers, head = await asyncio.gather(
        gateway_status(folder),
        ask(folder, "supervisor", control.GetSupervisorStatus()),
        services(folder),
        roster.statuses(folder),
        ask(folder, "supervisor", GetHosts()),
        ask(folder, "follower", GetHosts()),
    )
    past = history(folder, engines)
    failovers = msgspec.to_builtins(past.recent)
    for failover in failovers:
        del failover["monotonic"]
    shadows = [engine.state.id for engine in engines if engine.state.role == "shadow"]
    return {
        "engines": [_describe(engine) for engine in engines if not engine.state.is_spare],
        "spare": next((_describe(engine) for engine in engines if engine.state.is_spare), None),
        "armed": bool(shadows),
        "caught_up": gateway.caught_up in shadows if gateway else bool(shadows),
        "gms": msgspec.to_builtins(held),
        "hosts": msgspec.to_builtins(followers or head or []),
        "gateway": gateway and {"pid": gateway.pid, "address": gateway.listen.url()},
        "suspects": gateway and msgspec.to_builtins(gateway.suspects),
        "supervisor": msgspec.to_builtins(supervisor),
        "failovers": sum(past.causes.values()),
        "last_failovers": failovers,
        "dropped_blocks": past.dropped_blocks,
    }
