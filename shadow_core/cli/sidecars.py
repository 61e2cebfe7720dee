"""The parts of a joined worker that are not engines."""

import argparse
import asyncio
import os
import sys
from typing import Any

from shadow_core.base import listener, processes, settings
from shadow_core.base.errors import ShadowError
from shadow_core.base.folder import Folder
from shadow_core.base.logs import log
from shadow_core.base.settings import HANG_TIMEOUT, KvEvents, Listen, Options, Spec
from shadow_core.monitoring import sidecar
from shadow_core.monitoring.roster import PARKED_SCAN_INTERVAL, Roster
from shadow_core.pages.backend import HOST
from shadow_core.protocol import kv_events


async def _until_stopped(parts: list[sidecar.Sidecar], sock: Any = None) -> int:
    stop: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

    def hear(drain: bool) -> None:
        if not stop.done():
            return stop.set_result(drain)
        for part in parts:
            part.current.ask_to_stop(drain=False)
        return None

    processes.on_stop(hear)
    done, _ = await asyncio.wait([stop, *(p.failed for p in parts)], return_when="FIRST_COMPLETED")
    # The gateway learns from the engines how long a drain may take, and keeps to that itself.
    seconds = settings.MAX_SECONDS if done.pop().result() else 0
    await asyncio.gather(*(part.stop(seconds) for part in parts))
    if sock is not None:
        listener.close(sock)
    return 0


async def gms(args: argparse.Namespace) -> int:
    from shadow_core.pages.cuda import visible_gpus

    folder = Folder.create(args.dir)
    devices = list(dict.fromkeys(map(str.strip, args.device or visible_gpus() or [HOST])))
    if len(devices) == 1:
        os.execv(sys.executable, sidecar.gms_command(folder, devices[0]))
    return await _until_stopped([sidecar.gms(folder, device, HANG_TIMEOUT) for device in devices])


async def gateway(args: argparse.Namespace) -> int:
    listen = Listen(
        args.host,
        args.port,
        certfile=args.ssl_certfile,
        keyfile=args.ssl_keyfile,
        ca_certs=args.ssl_ca_certs,
        cert_reqs=args.ssl_cert_reqs,
        refresh_certs=True,
    )
    listener.tls_context(listen)
    folder = Folder.create(args.dir)
    folder.claim("gateway")
    spec = Spec([], Options(dir=args.dir, hold_timeout=args.hold_timeout), listen)
    first = not folder.gateway_record.exists()
    sidecar.announce_gateway(folder, spec)
    try:  # an engine that came first may have this port, until it sees the announcement
        sock = await listener.bind_soon(listen, 1)
    except ShadowError:
        if first:
            folder.gateway_record.unlink()
        raise
    return await _until_stopped([sidecar.gateway(spec, sock)], sock)


async def relay(args: argparse.Namespace) -> int:
    """The engines say where to publish. They agree, so that changes only when all are new."""
    folder = Folder.create(args.dir)
    folder.claim(kv_events.SOCKET)
    news, stopped = asyncio.Event(), asyncio.Event()
    engines = Roster(folder, lambda _: news.set())
    processes.background(engines.run(PARKED_SCAN_INTERVAL))

    def stop(_: bool) -> None:
        stopped.set()
        news.set()

    processes.on_stop(stop)
    log.info("waiting for an engine that has --kv-events-config")
    events: KvEvents | None = None
    running: sidecar.Sidecar | None = None
    while await news.wait() and not stopped.is_set():
        news.clear()
        if running is not None and running.failed.done():
            running.failed.result()
        oldest = min(engines.engines.values(), key=lambda state: state.started, default=None)
        if oldest is None or oldest.kv_events in (None, events):
            continue
        if running is not None:
            await running.stop()
        events = oldest.kv_events
        running = sidecar.relay(Spec([], Options(dir=args.dir), Listen(), kv_events=events))
        running.failed.add_done_callback(lambda _: news.set())
        log.info("publishing the KV events of %s and its successors", oldest.id)
    if running is not None:
        await running.stop()
    return 0
