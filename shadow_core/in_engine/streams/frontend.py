"""Two ASGI layers around an engine's HTTP application, and the hook that puts them there."""

import asyncio
import functools
import itertools
import json
import logging
import os
import socket
import sys
import threading
from collections.abc import Collection
from typing import Any

from shadow_core.base import asgi
from shadow_core.base.asgi import App, Event, Receive, Scope, Send
from shadow_core.base.errors import error_body
from shadow_core.base.folder import try_lock
from shadow_core.base.logs import log
from shadow_core.in_engine import metrics
from shadow_core.in_engine.hooks import Hook, Original
from shadow_core.in_engine.keeper_link import KeeperLink, connect, get_ready
from shadow_core.in_engine.streams import ids, marks, store, transcript
from shadow_core.in_engine.streams.readmission import Readmission
from shadow_core.in_engine.streams.request import REQUEST_KEY, Request
from shadow_core.in_engine.streams.responses import Responses
from shadow_core.in_engine.streams.routes import Answers, Routes
from shadow_core.in_engine.streams.transcript import NOTE_INTERVAL, Transcript
from shadow_core.in_engine.streams.tunnel_server import TunnelServer
from shadow_core.monitoring.heartbeat import FRONTEND, TICK
from shadow_core.protocol import engine as messages

_NO_STANDBYS = "SHADOW_ENGINE_NO_STANDBYS"  # a variable, which each of the servers inherits

_tasks: list[asyncio.Task[None]] = []
_parked = threading.Event()
is_parked = _parked.is_set  # then every request is a standby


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
                if asgi.is_event_stream(event["headers"]):
                    event["headers"] = [*event["headers"], (marks.HEADER, b"1")]
                    record.send = lambda data: send(asgi.body(data, True))
                await send(event)
            elif record.send is None:
                await send(event)
            elif (data := event.get("body", b"")).startswith(b":"):  # a keep-alive
                if not record.is_standby:
                    await record.send(data + marks.mark(b""))
            else:
                record.add_event(data)
                if not event.get("more_body"):
                    await send(asgi.body(record.take_marked(last=True), False))

        return await app(scope, receive, marking)

    return layer


class _Outer:
    """Gives each route the care that its plugin asks for."""

    def __init__(self, config: Any, link: KeeperLink, routes: Routes) -> None:
        self._app: App = config.loaded_app
        self._bare_app, self._link, self._routes = config.app, link, routes
        self._root_path = getattr(config.app, "root_path", "")
        self._readmission = Readmission()
        self._takes_standbys = _NO_STANDBYS not in os.environ

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request: Request = scope[REQUEST_KEY]
        route = asgi.route_of(scope["path"], self._root_path or scope["root_path"])
        parent, continued = route.rpartition("/")[0], self._routes.continued
        answers = continued.get(route) or continued.get(f"{parent}/*")
        store.draft.set(store.Draft())
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif route in self._routes.refused or parent in self._routes.refused:
            message = f"{route} is not available with a shadow engine: a takeover would undo it"
            headers = [(b"content-type", b"application/json")]
            await asgi.respond(send, 409, headers, error_body(409, message))
        elif request.is_standby and not (self._takes_standbys and answers):
            request.decline()
        elif answers and request.notes is not None:
            await self._continue(answers, scope, receive, send)
        elif route in self._routes.replayed:
            await self._remember(route, scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _remember(self, route: str, scope: Scope, receive: Receive, send: Send) -> None:
        body, kind = await _read_body(receive), self._routes.replayed[route]

        async def noting(event: Event) -> None:
            # Before the client hears of success, so that no success is ever forgotten.
            if event["type"] == "http.response.start" and event["status"] < 300:
                change = None if kind.removes else messages.Change(route, body.decode("latin-1"))
                saving = messages.SaveChange(str(json.loads(body).get(kind.key)), change)
                await asyncio.wrap_future(self._link.ask(saving))
            await send(event)

        await self._app(scope, _starting_with(body, receive), noting)

    async def _continue(self, answers: Answers, scope: Scope, receive: Receive, send: Send) -> None:
        request: Request = scope[REQUEST_KEY]
        if answers.has_effects is not None:
            receive = _starting_with(body := await _read_body(receive), receive)
            if answers.has_effects(self._bare_app, body):
                request.forbid_repeats()
                return await self._app(scope, receive, send)
        record = Transcript(
            scope, answers, request.notes or b"", self._readmission, request.is_standby
        )
        request.transcript, record.on_waiting = record, request.settle
        record.on_caught_up = request.report_caught_up
        transcript.current.set(record)
        loop = asyncio.get_running_loop()

        timer: asyncio.TimerHandle

        def send_notes() -> None:
            nonlocal timer
            if not request.begun:
                if record.unstreamed and (marked := record.take_marked()):
                    request.send_notes(marked)
                timer = loop.call_later(NOTE_INTERVAL, send_notes)

        timer = loop.call_later(NOTE_INTERVAL, send_notes)
        try:
            return await self._app(scope, receive, send)
        finally:
            timer.cancel()


def refuse_standbys(because: str) -> None:
    """For an engine in which a request has effects that must not come twice."""
    os.environ[_NO_STANDBYS] = "1"
    log.info("with %s, streams are replayed only after a death, so they pause for longer", because)


def _log_unless_standby(original: Original, logger: Any, entry: logging.LogRecord) -> None:
    record = transcript.current.get()
    if record is None or not record.is_standby or entry.levelno >= logging.ERROR:
        original(logger, entry)


def _make_id(files: Collection[str], original: Original) -> Any:
    record = transcript.current.get()
    place = record and ids.place_of(sys._getframe(2), files)  # past the hook's own frame
    return record.ids.next(place) if record and place else original()


def hooks(routes: Routes) -> list[Hook]:
    """All our engines serve with uvicorn."""
    wrapper = functools.partial(_start_server, routes)
    return [
        Hook("uvicorn.server:Server.startup", wrapper, ("self", "sockets")),
        Hook("uuid:uuid4", functools.partial(_make_id, routes.ids_from), fires=False),
        Hook("logging:Logger.handle", _log_unless_standby, ("self", "record"), fires=False),
        *(Responses.hooks(routes.stored) if routes.stored else ()),
    ]


def _take_number(link: KeeperLink) -> int:
    """The lowest that no other HTTP server of the engine has."""
    home = link.folder.engines / link.engine
    return next(n for n in itertools.count() if try_lock(home / f"http{n}.lock") is not None)


async def _start_server(
    routes: Routes, original: Original, server: Any, sockets: list[socket.socket] | None = None
) -> None:
    """Serve through the tunnel alone."""
    link, config, loop = connect(), server.config, asyncio.get_running_loop()
    config.app.router.middleware_stack = _inner(config.app.router.middleware_stack)
    app = _Outer(config, link, routes)
    for unused in sockets or ():
        unused.close()
    await original(server, [])
    responses = None
    if routes.stored and (theirs := getattr(config.app.state, "openai_serving_responses", None)):
        responses = Responses(theirs, routes.stored, link.folder.responses)
    tunnels = TunnelServer(app, server, link.folder.http_socket(link.engine, _take_number(link)))

    async def serve() -> None:
        with link.guard():
            await tunnels.serve()

    async def inherit(responses: Responses) -> None:
        with link.guard():
            await responses.inherit()

    def beat() -> None:
        link.heartbeat.beat(FRONTEND)
        loop.call_later(2 * TICK, beat)

    def halt(order: messages.Halt) -> bool:
        if responses is not None:
            responses.lineage = order.lineage
        get_ready()
        return True

    def open_to_clients(_: messages.Serve) -> None:
        metrics.forget()  # the standbys that came and went
        _parked.clear()
        if responses is not None:
            responses.open()
            asyncio.run_coroutine_threadsafe(inherit(responses), loop)

    _tasks.append(asyncio.create_task(serve()))
    beat()
    link.before_parking(_parked.set)
    link.offer(messages.Halt, halt, loop.call_soon_threadsafe)
    link.offer(messages.Serve, open_to_clients)
