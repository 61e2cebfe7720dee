"""The gateway's process. It serves with uvicorn, as the engines do, so it reads HTTP as they do."""

import argparse
import asyncio
import gc
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn

from shadow_core.base import listener, logs, processes
from shadow_core.base.folder import Folder
from shadow_core.base.logs import log
from shadow_core.base.processes import background
from shadow_core.base.settings import Listen
from shadow_core.gateway.app import Gateway
from shadow_core.gateway.outbox import Connection
from shadow_core.gateway.standbys import Standbys
from shadow_core.gateway.switch import Switch
from shadow_core.protocol import control, records
from shadow_core.protocol.control import GatewayAddress, Start
from shadow_core.protocol.transport import Channel, Listener, close_all

MAX_HEAD = 128 << 10  # of a request whose engine names no limit
LAST_BYTES = 1.0  # seconds for the errors that end what a drain has left


class _Server(uvicorn.Server):
    def __init__(self, app: Gateway, listen: Listen) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            http=Connection,
            lifespan="off",
            log_config=None,
            backlog=listener.BACKLOG,
            h11_max_incomplete_event_size=listen.max_header_bytes or MAX_HEAD,
            # The engine does all these itself.
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
        )
        config.load()
        config.ssl = listener.tls_context(listen)
        if config.ssl and listen.refresh_certs:
            background(listener.refresh_certificates(config.ssl, listen))
        super().__init__(config)
        self._app = app
        self._follow_engine()
        # A cut response is logged with its request, and then left unfinished on purpose.
        errors = logging.getLogger("uvicorn.error")
        errors.addFilter(lambda record: "without completing response" not in str(record.msg))

    def _follow_engine(self) -> None:
        self.config.timeout_keep_alive = self._app.engine_settings.keep_alive  # type: ignore[assignment]

    async def on_tick(self, counter: int) -> bool:
        self._follow_engine()
        return await super().on_tick(counter)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


async def _serve_one_engine(
    server: _Server, switch: Switch, folder: Folder, listen: Listen
) -> None:
    """On the engine's own port, from its promotion until it ends or the worker gets a gateway."""

    def wanted() -> bool:
        return not (switch.closed or records.load(folder.gateway_record, GatewayAddress))

    await switch.has_engine.wait()
    if wanted():
        serving = background(server.serve([await listener.bind_soon(listen, 5)]))
        log.info("the worker has no gateway, so this engine serves %s", listen.url())
        while wanted() and not serving.done():
            await asyncio.sleep(0.05)
        server.should_exit = True
        await serving
    await asyncio.Future()


async def serve(args: argparse.Namespace) -> int:
    spec = Start.take_from_environment()
    logs.use_json(spec.listen.json_logs)
    stops: asyncio.Queue[bool] = asyncio.Queue()
    processes.on_stop(stops.put_nowait)
    assert spec.options.dir is not None
    folder, listen = Folder(spec.options.dir), spec.listen
    switch = Switch(folder, spec, args.only)
    gateway = Gateway(switch, listen)
    server = _Server(gateway, listen)
    await switch.roster.meet()
    background(switch.roster.run())
    standbys = Standbys(gateway.exchanges, switch.follower)
    background(standbys.keep_up())
    background(gateway.quarantine.run())
    if args.only:
        serving = asyncio.create_task(_serve_one_engine(server, switch, folder, listen))
    else:
        serving = asyncio.create_task(server.serve([socket.socket(fileno=args.socket)]))

        async def converse(channel: Channel) -> None:
            request, fds = await channel.next(control.GatewayRequest)
            close_all(fds)
            match request:
                case control.GetGatewayStatus():
                    where, suspects = listen.without_secrets(), gateway.quarantine.status()
                    status = control.GatewayStatus(os.getpid(), where, switch.draining, suspects)
                    status.caught_up = switch.shadow if standbys.have_caught_up else None
                    channel.reply(request, status)
                case control.Forget():
                    channel.reply(request, gateway.quarantine.forget())

        background(Listener(folder.socket("gateway")).serve(converse))
    gc.freeze()  # a full collection would be a pause in every stream
    stop = asyncio.create_task(stops.get())
    for done in (await asyncio.wait([serving, stop], return_when="FIRST_COMPLETED"))[0]:
        done.result()
    switch.draining = True

    async def finish() -> None:
        await gateway.idle()
        server.should_exit = True  # it closes each connection once its last byte has gone
        while server.server_state.connections:
            await asyncio.sleep(0.01)

    finishing = asyncio.create_task(finish())
    if stop.result():
        seconds = switch.state.drain_timeout if switch.state else spec.drain_timeout
        waits = [finishing, asyncio.create_task(stops.get())]
        await asyncio.wait(waits, timeout=seconds, return_when="FIRST_COMPLETED")
    switch.close()
    with suppress(TimeoutError):
        await asyncio.wait_for(finishing, LAST_BYTES)
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--socket", type=int, help="the descriptor of the worker's public socket")
    parser.add_argument("--only", help="the engine whose private gateway this is")
    processes.run("gateway", serve(parser.parse_args()))
