"""One request from the tunnel, as the engine's ASGI application sees it."""

import asyncio
import logging
from collections import deque
from contextvars import ContextVar
from typing import Any
from urllib.parse import quote

from shadow_core.base.asgi import App, Event, Headers, Scope
from shadow_core.in_engine.streams import marks
from shadow_core.in_engine.streams.transcript import Transcript
from shadow_core.protocol.tunnel import (
    PART,
    Body,
    CaughtUp,
    Close,
    Declined,
    Follow,
    Frame,
    Head,
    Notes,
    Once,
    Open,
    Pause,
    SocketEvent,
    Tunnel,
)

MAX_UNREAD = 64  # of a WebSocket's messages
REQUEST_KEY = "shadow_engine.request"  # in the scope

# Whether another engine has had the present request, or has it now.
is_repeat = ContextVar("is_repeat", default=False)

_errors, _accesses = logging.getLogger("uvicorn.error"), logging.getLogger("uvicorn.access")


class Request:
    """It does for the application what uvicorn does for a connection of its own.

    A standby says nothing until it is promoted. If it has something to say sooner, it is declined.
    """

    def __init__(self, tunnel: Tunnel, opened: Open, server: Any) -> None:
        self._tunnel, self._id, self._server = tunnel, opened.id, server
        self._head, self._logged, self.notes = opened.head, opened.logged, opened.notes
        self._is_socket = opened.head.type == "websocket"
        self._inbox: deque[Event] = deque()
        self._arrived, self._resumed = asyncio.Event(), asyncio.Event()
        self._resumed.set()
        self._unmarked: bytes | None = None  # on a marked response, what still lacks its mark
        self.begun = self.over = self._pausing = False
        self.is_standby, self._is_repeat = opened.standby, opened.standby or opened.resent
        self.transcript: Transcript | None = None
        self._held_head: Head | None = None
        self._running = self._settled = self._unwanted = self._caught_up = False
        if not self._is_socket:
            self.hear(Body(self._id, opened.body, opened.more))

    def hear(self, frame: Frame) -> None:
        match frame:
            case Body():
                self._inbox.append(
                    {"type": "http.request", "body": frame.data, "more_body": frame.more}
                )
            case SocketEvent():
                self._inbox.append(frame.event)
                self._pause_client(len(self._inbox) > MAX_UNREAD)
            case Pause():
                (self._resumed.clear if frame.paused else self._resumed.set)()
            case Follow():
                self._follow(frame)
            case Close() if self.is_standby and self._running:
                self._unwanted = True
                self._end_if_unwanted()
            case Close():
                self.over = True
                self._resumed.set()
        self._arrived.set()

    def _follow(self, frame: Follow) -> None:
        if self._unwanted:
            return
        if frame.promoted:
            self.is_standby = False
            if self._held_head is not None:
                self._tunnel.send(self._held_head)
        if self.transcript is not None:
            self.transcript.follow(frame.notes, frame.promoted)
        else:
            self.notes = b",".join(filter(None, (self.notes, frame.notes)))

    def settle(self) -> None:
        """The standby has come to wait for notes.

        Until then it is not ended, since an engine's caches may expect it to arrive.
        """
        self._settled = True
        self._end_if_unwanted()

    def report_caught_up(self) -> None:
        if not self._caught_up:
            self._caught_up = True
            self._tunnel.send(CaughtUp(self._id))

    def _end_if_unwanted(self) -> None:
        if self._unwanted and self._settled and not self.over:
            self.over = True
            self._arrived.set()
            if self.transcript is not None:
                self.transcript.abandon()

    def decline(self) -> None:
        if not self._unwanted:
            self._tunnel.send(Declined(self._id))
        self._unwanted = True
        self.settle()

    def _pause_client(self, paused: bool) -> None:
        if paused != self._pausing:
            self._pausing = paused
            self._tunnel.send(Pause(self._id, paused))

    def _scope(self) -> Scope:
        head, root = self._head, self._server.config.root_path
        scope = {
            "type": head.type,
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": head.http_version,
            "server": head.server,
            "client": head.client,
            "scheme": head.scheme,
            "root_path": root,
            "path": root + head.path,
            "raw_path": root.encode() + (head.raw_path or quote(head.path).encode()),
            "query_string": head.query_string,
            "headers": head.headers,
            "state": self._server.lifespan.state.copy(),
            REQUEST_KEY: self,
        }
        if self._is_socket:
            return scope | {"subprotocols": head.subprotocols, "extensions": head.extensions}
        return scope | {"method": head.method}

    async def run(self, app: App) -> None:
        self._seen, self._running = self._scope(), True
        is_repeat.set(self._is_repeat)
        try:
            await app(self._seen, self._receive, self._send)
        except (Exception, asyncio.CancelledError):
            if not self.is_standby:
                _errors.exception("Exception in ASGI application\n")
        finally:
            del self._seen[REQUEST_KEY]  # so that the body is freed at once, not by the collector
            self.transcript = None
        if self.is_standby:
            return self.decline()
        if not (self.begun or self._is_socket):
            text = b"Internal Server Error"
            headers = [(b"content-type", b"text/plain; charset=utf-8")]
            headers += [(b"content-length", b"%d" % len(text)), (b"connection", b"close")]
            await self._send({"type": "http.response.start", "status": 500, "headers": headers})
            await self._send({"type": "http.response.body", "body": text})
        if not self.over:
            self._tunnel.send(Close(self._id))
        return None

    async def _receive(self) -> Event:
        while not (self._inbox or self.over):
            self._arrived.clear()
            await self._arrived.wait()
        if self._inbox and (self._is_socket or not self.over):
            self._pause_client(self._pausing and len(self._inbox) > 1)
            return self._inbox.popleft()
        return {"type": f"{self._head.type}.disconnect", "code": 1006}

    async def _room(self) -> bool:
        """Wait while the client or the gateway is behind. False if the request is over."""
        if not (self._resumed.is_set() and self._tunnel.writable.is_set()):
            await self._resumed.wait()
            await self._tunnel.writable.wait()
        return not self.over

    async def _send(self, event: Event) -> None:
        if not await self._room():
            return
        if self._is_socket:
            self._tunnel.send(SocketEvent(self._id, event))
        elif event["type"] == "http.response.start":
            self._begin(
                event["status"], [(name, value) for name, value in event.get("headers", ())]
            )
        elif self.is_standby:
            self.decline()
        elif self._unmarked is not None:
            self._send_marked(event.get("body", b""))
        else:
            data, more = event.get("body", b""), event.get("more_body", False)
            for start in range(0, len(data) or 1, PART):
                if await self._room():
                    self._send_part(data[start : start + PART], more or start + PART < len(data))

    def _begin(self, status: int, headers: Headers) -> None:
        self.begun = True
        theirs = [header for header in headers if header[0] != marks.HEADER]
        self._unmarked = b"" if len(theirs) < len(headers) else None
        theirs = self._server.server_state.default_headers + theirs
        head = Head(self._id, status, theirs, noted=self._unmarked is not None)
        if self.is_standby:
            self._held_head = head
        else:
            self._tunnel.send(head)
        if not self._logged and _accesses.hasHandlers():
            seen = self._seen
            query = seen["query_string"].decode("ascii", "backslashreplace")
            _accesses.info(
                '%s - "%s %s HTTP/%s" %d',
                "{}:{}".format(*seen["client"]) if seen["client"] else "",
                *(seen["method"], quote(seen["path"]) + f"?{query}" * bool(query)),
                *(seen["http_version"], status),
            )

    def _send_marked(self, data: bytes) -> None:
        assert self._unmarked is not None
        events, notes, self._unmarked = marks.split(self._unmarked + data)
        if notes:
            self._send_part(events, not notes[-1].startswith(marks.END), _joined(notes))

    def _send_part(self, data: bytes, more: bool, notes: bytes | None = b"") -> None:
        self._tunnel.send(Body(self._id, data, more, notes))
        if not more:
            self.over = True
            self._arrived.set()

    def forbid_repeats(self) -> None:
        self._tunnel.send(Once(self._id))
        self._tunnel.flush()

    def send_notes(self, marked: bytes) -> None:
        """Progress on a response that is not streamed."""
        self._tunnel.send(Notes(self._id, _joined(marks.split(marked)[1])))


def _joined(notes: list[bytes]) -> bytes | None:
    notes = [note.removeprefix(marks.END) for note in notes]
    return None if marks.LOST in notes else b",".join(filter(None, notes))
