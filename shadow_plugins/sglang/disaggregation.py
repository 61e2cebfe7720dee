"""Disaggregated prefill and decode, in the HTTP server.

A router sends each request to both engines with the number of a *room*, in which they meet. No
room is filled twice: its pages may be another request's by then. After a death on either side,
each engine does its part *alone*. The decode engine computes the prompt, and withdraws the room.
The prefill engine then answers without a transfer, since the router waits for that too.
"""

import argparse
import asyncio
import copy
import os
import secrets
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from shadow_core.base import ports, settings
from shadow_core.base.settings import Listen
from shadow_core.in_engine import keeper_link
from shadow_core.in_engine.streams.request import is_repeat
from shadow_core.protocol.engine import OpenToPeers
from shadow_plugins.sglang import versions
from shadow_plugins.sglang.directory import Directory, Serving
from shadow_plugins.sglang.prefill_workers import PrefillWorkers
from shadow_plugins.sglang.transfers import ALONE, LOST, without_cuda_ipc

WITHDRAWN_WITHIN = 30.0  # of a failed transfer, or else the decode engine has no successor
_ABORT_EVERY = 0.05
_SWITCHES = """
    enable_hierarchical_cache enable_pd_role_switch disaggregation_decode_enable_offload_kvcache
"""
_NIXL_PLUGIN = "SGLANG_DISAGGREGATION_NIXL_BACKEND"
_FAILURES = ("Decode handshake", "Decode transfer", "Prefill bootstrap", "Prefill transfer")

Outputs = AsyncGenerator[Any, None]
Start = Callable[[], Outputs]  # has SGLang begin the request, as its fields are now


def unsupported(args: argparse.Namespace) -> dict[str, Any]:
    if args.disaggregation_mode == "null":
        return {}
    found = settings.in_use(args, _SWITCHES, "pp_size")
    backend, staging = args.disaggregation_transfer_backend, "SGLANG_DISAGG_STAGING_BUFFER"
    found[f"--disaggregation-transfer-backend {backend}"] = backend != "nixl"
    found[staging] = os.environ.get(staging, "").lower() in ("1", "true", "y", "yes")
    found = {f"{name} in disaggregation": used for name, used in found.items()}
    if args.disaggregation_mode == "decode":
        found["DP attention in a decode engine"] = versions.couples_replicas(args)
        plugin = os.environ.get(_NIXL_PLUGIN, "UCX")
        found[f"{_NIXL_PLUGIN}={plugin} in a decode engine"] = plugin != "UCX"
        threshold = getattr(args, "disaggregation_decode_host_receive_threshold", 1)
        found["--disaggregation-decode-host-receive-threshold"] = threshold < 1
    return found


def _first(field: Any) -> Any:
    """A batch may have one for each prompt, and its first room stands for all."""
    return next(iter(field), None) if isinstance(field, list) else field


def _has_one_peer(request: Any) -> bool:
    fields = request.bootstrap_host, request.bootstrap_port
    is_mixed = any(isinstance(field, list) and len({*field}) > 1 for field in fields)
    return not is_mixed and _first(request.bootstrap_host) not in (None, ALONE[0])


def _is_failed_transfer(outcome: Any) -> bool:
    """Of an output or an exception."""
    if isinstance(outcome, dict):
        said = (outcome["meta_info"].get("finish_reason") or {}).get("message")
    else:
        said = getattr(outcome, "detail", None)
    return str(said).startswith(_FAILURES) and "AbortReq" not in str(said)


class Role:
    def __init__(self) -> None:
        self._is_checked = False
        keeper_link.connect().before_parking(self._note_checked)

    def _note_checked(self) -> None:
        self._is_checked = True

    async def generate(self, manager: Any, request: Any, start: Start) -> Outputs:
        as_given, room = copy.copy(request), _first(getattr(request, "bootstrap_room", None))

        def alone() -> Outputs:
            vars(request).clear()
            vars(request).update(vars(as_given))
            request.bootstrap_host, request.bootstrap_port = ALONE
            request.bootstrap_room = 1 + secrets.randbelow(2**62)
            return start()

        if not self._is_checked:  # the keeper's requests have no peer
            self._get_ready(manager)
            outputs = alone()
        elif room is None or not _has_one_peer(request):
            outputs = start()
        else:
            outputs = self._with_peer(manager, request, room, start, alone)
        async with aclosing(outputs):
            async for output in outputs:
                yield output

    def _get_ready(self, manager: Any) -> None:
        """On the server's loop, for each of the keeper's requests."""
        raise NotImplementedError

    def _with_peer(
        self, manager: Any, request: Any, room: int, start: Start, alone: Start
    ) -> Outputs:
        raise NotImplementedError


class Prefill(Role):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self._public = Listen(args.host, args.disaggregation_bootstrap_port)
        args.disaggregation_bootstrap_port = ports.claim()
        self._directory = Directory(
            Serving(secrets.token_hex(8), args.disaggregation_bootstrap_port)
        )

    def _get_ready(self, manager: Any) -> None:
        from sglang.srt.environ import envs

        loop = asyncio.get_running_loop()
        beat = max(envs.SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL.get(), 2)
        noticed_in = 1 + beat * max(envs.SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE.get(), 1)

        def open_port(order: OpenToPeers) -> None:
            opening = self._directory.open(self._public, noticed_in * order.took_over)
            asyncio.run_coroutine_threadsafe(opening, loop).result()

        keeper_link.connect().offer(OpenToPeers, open_port)

    async def _with_peer(
        self, manager: Any, request: Any, room: int, start: Start, alone: Start
    ) -> Outputs:
        await self._directory.is_open.wait()  # until then a dead engine may be sending any page
        with self._directory.withdrawal_of(room) as withdrawn:
            outputs = None
            if not withdrawn.done():
                outputs = await self._unless(withdrawn, manager, request, start)
        for output in await _all_of(alone) if outputs is None else outputs:
            yield output

    @staticmethod
    async def _unless(
        withdrawn: asyncio.Future[None], manager: Any, request: Any, start: Start
    ) -> list[Any] | None:
        """The request's outputs, or None once it is withdrawn and has left the scheduler."""
        attempt = asyncio.create_task(_all_of(start))
        try:
            either: list[asyncio.Future[Any]] = [attempt, withdrawn]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if attempt.done():
                outcomes = [error] if (error := attempt.exception()) else attempt.result()
                if not any(map(_is_failed_transfer, outcomes)):
                    return attempt.result()
                if not (await asyncio.wait([withdrawn], timeout=WITHDRAWN_WITHIN))[0]:
                    return attempt.result()
            while not attempt.done():
                rids = request.rid if isinstance(request.rid, list) else [request.rid]
                for rid in manager.rid_to_state.keys() & rids:
                    manager.abort_request(rid)
                await asyncio.wait([attempt], timeout=_ABORT_EVERY)
            attempt.exception()
            return None
        finally:
            attempt.cancel()


async def _all_of(start: Start) -> list[Any]:
    return [output async for output in start()]


class Decode(Role):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self._usual_port = args.disaggregation_bootstrap_port
        self._workers: PrefillWorkers | None = None
        os.environ["UCX_TLS"] = without_cuda_ipc(os.environ.get("UCX_TLS", ""))

    def _get_ready(self, manager: Any) -> None:
        from sglang.srt.managers.io_struct import AbortReq

        def tell_ranks(host: str, port: int) -> None:
            manager._dispatch_to_scheduler(AbortReq(rid=f"{LOST}{port} {host}"))

        self._workers = self._workers or PrefillWorkers(tell_ranks)

    async def _with_peer(
        self, manager: Any, request: Any, room: int, start: Start, alone: Start
    ) -> Outputs:
        assert self._workers is not None
        port = _first(request.bootstrap_port) or self._usual_port
        worker = self._workers.at(_first(request.bootstrap_host), port)
        if not is_repeat.get() and (port := await worker.port_for(room)):
            request.bootstrap_port = port
            async with aclosing(start()) as outputs:
                try:
                    first = await anext(outputs)
                except Exception as error:
                    if not _is_failed_transfer(first := error):
                        raise
                if not _is_failed_transfer(first):
                    yield first
                    async for output in outputs:
                        yield output
                    return
        worker.withdraw(room)
        async with aclosing(alone()) as outputs:
            async for output in outputs:
                yield output


role: Role | None = None


def take_role(args: argparse.Namespace) -> None:
    global role
    if args.disaggregation_mode != "null":
        role = (Prefill if args.disaggregation_mode == "prefill" else Decode)(args)
