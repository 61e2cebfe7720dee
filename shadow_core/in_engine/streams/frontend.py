"""Two ASGI layers around an engine's HTTP application, and the hook that puts them there."""

import asyncio
import functools
import json
import socket
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from shadow_core.base.errors import error_body
from shadow_core.in_engine.hooks import Hook, Original
from shadow_core.in_engine.keeper_link import TICK, KeeperLink, connect, get_ready
from shadow_core.in_engine.streams import changes, transcript
from shadow_core.in_engine.streams.readmission import Readmission
from shadow_core.in_engine.streams.transcript import Transcript
from shadow_core.monitoring.heartbeat import FRONTEND
from shadow_core.protocol import stream_notes, transport

Scope = dict[str, Any]
Event = dict[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

NOTE_INTERVAL = 0.2  # for responses that are not streamed
_FORM = stream_notes.FORM_HEADER.encode()


@dataclass(frozen=True)
class Routes:
    """What a plugin knows of its engine's routes."""

    continued: Collection[str] = ()
    refused: Collection[str] = ()  # these, and ROUTE/NAME, change state that a takeover would lose
    replayed: Mapping[str, changes.Change] = field(default_factory=dict)


def _body(data: bytes, more: bool) -> Event:
    return {"type": "http.response.body", "body": data, "more_body": more}


async def _read_body(receive: Receive) -> bytes:
    parts, more = [], True
    while more:
        event = await receive()
        parts.append(event.get("body", b""))
        more = event.get("more_body", False)
    return b"".join(parts)


def _starting_with(body: bytes, receive: Receive) -> Receive:
    first = [{"type": "http.request", "body": body}]

    async def again() -> Event:
        return first.pop() if first else await receive()

    return again


def _inner(app: App) -> App:
    """Marks a stream. It lies inside all middleware, where sending an event never suspends."""

    async def layer(scope: Scope, receive: Receive, send: Send) -> None:
        record = transcript.current.get()
        if record is None:
            return await app(scope, receive, send)

        async def marking(event: Event) -> None:
            if event["type"] == "http.response.start":
                if b"event-stream" in dict(event["headers"]).get(b"content-type", b""):
                    event["headers"] = [*event["headers"], (_FORM, stream_notes.STREAM.encode())]
                    record.send = lambda data: send(_body(data, True))
                await send(event)
            elif record.send is None:
                await send(event)
            elif (data := event.get("body", b"")).startswith(b":"):  # a keep-alive
                await record.send(data + stream_notes.mark(b""))
            else:
                record.add_event(data)
                if not event.get("more_body"):
                    await send(_body(record.take_marked(last=True), False))

        return await app(scope, receive, marking)

    return layer


class _Outer:
    """Undoes the gateway's hop, so that the engine sees the request as the client sent it."""

    def __init__(self, app: App, link: KeeperLink, routes: Routes) -> None:
        self._app, self._link, self._routes = app, link, routes
        self._lineage: str | None = None
        self._readmission = Readmission()
        self._counts = {"all": 0, "fragile": 0}
        link.offer(in_flight=self._counts.copy, serve=self._serve)

    def _serve(self, lineage: str) -> None:
        self._lineage = lineage

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        prefix = stream_notes.PREFIX.encode()
        ours = {k.decode(): v.decode() for k, v in scope["headers"] if k.startswith(prefix)}
        scope["headers"] = [
            header for header in scope["headers"] if not header[0].startswith(prefix)
        ]
        if client := ours.get(stream_notes.CLIENT_HEADER):
            scheme, host, port = client.split()
            scope["client"] = host, int(port)
            scope["scheme"] = scheme if scope["type"] == "http" else scheme.replace("http", "ws")
        route = scope["path"].removeprefix(scope.get("root_path", ""))
        continued = route in self._routes.continued and stream_notes.NOTES_HEADER in ours
        self._counts["all"] += 1
        self._counts["fragile"] += not continued
        try:
            if route in self._routes.refused or route.rpartition("/")[0] in self._routes.refused:
                await self._refuse(route, send)
            elif continued:
                await self._continue(scope, receive, send, int(ours[stream_notes.NOTES_HEADER]))
            elif route in self._routes.replayed and self._lineage:
                await self._remember(route, scope, receive, send)
            else:
                await self._app(scope, receive, send)
        finally:
            self._counts["all"] -= 1
            self._counts["fragile"] -= not continued

    async def _refuse(self, route: str, send: Send) -> None:
        message = f"{route} is not available with a shadow engine: a takeover would undo it"
        headers = [(b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": 409, "headers": headers})
        await send(_body(error_body(409, message), False))

    async def _remember(self, route: str, scope: Scope, receive: Receive, send: Send) -> None:
        body = await _read_body(receive)

        async def noting(event: Event) -> None:
            # Before the client hears of success, so that no success is ever forgotten.
            if event["type"] == "http.response.start" and event["status"] < 300:
                assert self._lineage is not None
                change = self._routes.replayed[route]
                changes.record(self._link.folder, self._lineage, route, change, body)
            await send(event)

        await self._app(scope, _starting_with(body, receive), noting)

    async def _continue(self, scope: Scope, receive: Receive, send: Send, length: int) -> None:
        notes = b""
        if length:
            data = await _read_body(receive)
            notes, receive = data[:length], _starting_with(data[length:], receive)
            scope["headers"] = [
                (name, b"%d" % (len(data) - length) if name == b"content-length" else value)
                for name, value in scope["headers"]
            ]
        record = Transcript(scope, notes, self._readmission)
        token = transcript.current.set(record)
        noted = answered = False

        async def send_notes() -> None:
            nonlocal noted
            while not answered:
                await asyncio.sleep(NOTE_INTERVAL)
                if not answered and record.unstreamed and (data := record.take_marked()):
                    if not noted:
                        noted, headers = True, [(_FORM, stream_notes.WHOLE.encode())]
                        await send(
                            {"type": "http.response.start", "status": 200, "headers": headers}
                        )
                    await send(_body(data, True))

        async def wrapping(event: Event) -> None:
            nonlocal answered
            if event["type"] == "http.response.start":
                answered = True
                if noted:
                    headers = [[part.decode("latin-1") for part in h] for h in event["headers"]]
                    head = json.dumps({"status": event["status"], "headers": headers}).encode()
                    event = _body(stream_notes.REPLY + head + b"\n", True)
            await send(event)

        noting = asyncio.create_task(send_notes())
        try:
            await self._app(scope, receive, wrapping)
        finally:
            noting.cancel()
            transcript.current.reset(token)  # the connection's next request inherits this context


def hook(routes: Routes) -> Hook:
    """All our engines serve with uvicorn."""
    wrapper = functools.partial(_start_server, routes)
    return Hook("uvicorn.server:Server.startup", wrapper, ("self", "sockets"))


async def _start_server(
    routes: Routes, original: Original, server: Any, sockets: list[socket.socket] | None = None
) -> None:
    """Serve in plain HTTP on the private socket alone."""
    link = connect()
    config = server.config
    config.app.router.middleware_stack = _inner(config.app.router.middleware_stack)
    config.loaded_app = _Outer(config.loaded_app, link, routes)
    config.ssl = None
    config.timeout_keep_alive = max(config.timeout_keep_alive, 5)
    for unused in sockets or ():
        unused.close()
    private = transport.listen(link.folder.http_socket(link.engine), socket.SOCK_STREAM)
    await original(server, [private])
    loop = asyncio.get_running_loop()

    def beat() -> None:
        link.heartbeat.beat(FRONTEND)
        loop.call_later(2 * TICK, beat)

    def halt(lineage: str) -> bool:
        get_ready()
        return True

    beat()
    link.offer(loop.call_soon_threadsafe, halt=halt)
