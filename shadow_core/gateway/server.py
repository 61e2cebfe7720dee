"""The gateway's HTTP server, and its process."""

import asyncio
import gc
import logging
import os
import socket
import sys
from contextlib import suppress

import aiohttp
from aiohttp import web
from aiohttp.http import HttpProcessingError

from shadow_core.base import listener, processes
from shadow_core.base.folder import Folder
from shadow_core.base.settings import DRAIN_TIMEOUT, Listen, Spec
from shadow_core.gateway import websocket
from shadow_core.gateway.exchange import Budget, Exchange, Failure, engine_request
from shadow_core.gateway.metrics import Metrics
from shadow_core.gateway.upstream import EngineLost, Switch, Unavailable
from shadow_core.protocol import transport

METRICS_WAIT = 1.0
MAX_HEADER = 64 * 1024

# A malformed request is answered with 400, and is no fault of ours. Routers probe with gRPC.
_errors = logging.getLogger(f"{__name__}.http")
_errors.addFilter(
    lambda record: not isinstance((record.exc_info or (0, 0))[1], HttpProcessingError)
)


class Gateway:
    def __init__(self, folder: Folder, hold_timeout: float, only: str | None = None) -> None:
        self._switch = Switch(folder, hold_timeout, only)
        self._metrics = Metrics(folder, self._switch)
        self._budget = Budget()
        self._open_requests = 0
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, sock: socket.socket, listen: Listen) -> None:
        self._tasks.append(asyncio.create_task(self._switch.run()))
        context = listener.tls_context(listen)
        if context and listen.refresh_certs:
            self._tasks.append(asyncio.create_task(listener.refresh_certificates(context, listen)))
        http = web.Server(
            self._handle,
            handler_cancellation=True,  # a client that leaves cancels its request in the engine
            access_log=None,
            logger=_errors,
            auto_decompress=False,
            max_line_size=MAX_HEADER,
            max_field_size=MAX_HEADER,
        )
        self._server = await asyncio.get_running_loop().create_server(
            http, sock=sock, ssl=context, backlog=listener.BACKLOG
        )

    def stop_accepting(self) -> None:
        with suppress(AttributeError):  # it may not have started
            self._server.close()

    async def drain(self, timeout: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self._open_requests:
                    await asyncio.sleep(0.01)

    async def abandon(self) -> None:
        """End what is still open with explicit errors."""
        self._switch.close()
        await self.drain(1)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self._open_requests += 1
        try:
            if request.path == "/metrics" and request.method == "GET":
                return await self._scrape(request)
            if request.headers.get("Upgrade", "").lower() == "websocket":
                upstream = self._switch.ready() or await self._switch.hold(False, 0)
                return await websocket.relay(request, upstream)
            return await Exchange(request, self._switch, self._budget, self._metrics).run()
        except Unavailable as error:
            return Failure(503, "unavailable", str(error)).response()
        finally:
            self._open_requests -= 1

    async def _scrape(self, request: web.BaseRequest) -> web.Response:
        """Ours are served even with no engine, which is when they matter most."""
        url, headers = engine_request(request)
        headers["Accept"], headers["Accept-Encoding"] = "text/plain", "identity"
        theirs = b""
        for _ in range(2):  # the first engine may die under us
            try:
                upstream = self._switch.ready() or await self._switch.hold(False, 0, METRICS_WAIT)
            except Unavailable:
                break
            with suppress(EngineLost, aiohttp.ClientError):
                async with upstream.attempt(), upstream.session.get(url, headers=headers) as reply:
                    if reply.status in (401, 403):
                        return web.Response(status=reply.status)
                    if reply.ok and reply.content_type == "text/plain":
                        theirs = await reply.read()
                break
        kind = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=theirs + self._metrics.text(), headers=kind)


async def serve(sock: socket.socket) -> int:
    spec = Spec.take_from_environment()
    assert spec.options.dir is not None
    folder = Folder(spec.options.dir)
    gateway = Gateway(folder, spec.options.hold_timeout)
    await gateway.start(sock, spec.listen)
    gc.freeze()  # a full collection would be a pause in every stream
    stops: asyncio.Queue[bool] = asyncio.Queue()
    processes.on_stop(stops.put_nowait)
    status = {"pid": os.getpid(), "address": spec.listen.url()}
    control = asyncio.create_task(
        transport.answer_status(transport.listen(folder.socket("gateway")), lambda: status)
    )
    drain = await stops.get()
    gateway.stop_accepting()
    if drain:
        waits = [asyncio.create_task(work) for work in (gateway.drain(DRAIN_TIMEOUT), stops.get())]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    await gateway.abandon()
    control.cancel()
    return 0


if __name__ == "__main__":
    processes.run("gateway", serve(socket.socket(fileno=int(sys.argv[1]))))
