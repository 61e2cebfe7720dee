"""Between a gateway or keeper and an engine's HTTP server: many requests over one connection.

Requests travel as the ASGI events that the engine's application would have had from its own
server, so nothing is parsed twice or spelt differently. The connection is made while the engine is
parked, so a takeover needs no new descriptor and no file.
"""

import asyncio
import socket
import struct
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, cast

import msgspec

from shadow_core.base.asgi import Headers
from shadow_core.base.logs import log
from shadow_core.protocol import records
from shadow_core.protocol.records import BadRecord, Record

PART = 256 << 10  # bodies travel in parts of this size, so that a large one holds up no other
BATCH = 16  # frames that may wait for the end of the event loop's pass
_LENGTH = struct.Struct("<I")


class Hello(Record):
    """Each side's first message, which gives its version."""


class RequestHead(msgspec.Struct, array_like=True):
    """The parts of an ASGI scope that come from the client."""

    type: str = "http"
    method: str = "GET"
    path: str = "/"
    raw_path: bytes | None = None
    query_string: bytes = b""
    headers: Headers = []
    http_version: str = "1.1"
    scheme: str = "http"
    client: tuple[str, int] | None = None
    server: tuple[str, int | None] | None = None
    subprotocols: list[str] = []
    extensions: dict[str, Any] = {}


class _Frame(msgspec.Struct, array_like=True, tag=True, gc=False):
    id: int  # of the request


class Open(_Frame):
    head: RequestHead
    body: bytes
    more: bool
    notes: bytes | None  # None asks for no notes, and b"" begins an answer
    logged: bool  # an earlier engine has it in its access log, or it is our own
    standby: bool = False  # another engine is answering it, and its notes are to be followed
    resent: bool = False  # an earlier engine was given it


class Follow(_Frame):
    """More notes for a standby. A promoted one goes on from them, as the real request."""

    notes: bytes
    promoted: bool


class CaughtUp(_Frame):
    """A standby has replayed the notes that it began with."""


class Declined(_Frame):
    """A standby has ended. This may cross its promotion, which then has had no effect."""


class Head(_Frame):
    status: int
    headers: Headers
    noted: bool  # each part of the body comes with its notes


class Body(_Frame):
    """A part of a request's or a response's body, which is whole once `more` is false."""

    data: bytes
    more: bool
    notes: bytes | None = b""  # None once notes can no longer describe the response


class Notes(_Frame):
    """Progress on a response that is not streamed."""

    notes: bytes | None


class Once(_Frame):
    """The request has effects outside the engine, so no other engine may be given it."""


class SocketEvent(_Frame):
    event: dict[str, Any]  # a WebSocket's ASGI event


class Pause(_Frame):
    """The receiver of this request's bytes has too many of them in hand, or no longer has."""

    paused: bool


class Close(_Frame):
    """To an engine: the client has left. From one: it broke the response off."""


Frame = (
    Open | Follow | CaughtUp | Declined | Head | Body | Notes | Once | SocketEvent | Pause | Close
)

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[Frame]).decode


class Tunnel(asyncio.Protocol):
    """One end. Frames that are sent in one pass of the event loop share a write."""

    def __init__(self, on_frame: Callable[[Frame], None], on_close: Callable[[], None]) -> None:
        self._on_frame, self._on_close = on_frame, on_close
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._received, self._greeted = bytearray(), False
        self._batch: list[Frame] = []
        self._feeds: deque[Iterator[Frame]] = deque()
        self.writable = asyncio.Event()

    async def start(self, sock: socket.socket) -> None:
        await self._loop.create_connection(lambda: self, sock=sock)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.writable.set()
        self._write(records.encode(Hello()))

    def connection_lost(self, _: Exception | None = None) -> None:
        if self._transport is not None:
            self._transport = None
            self._feeds.clear()
            self.writable.set()
            self._on_close()

    def close(self) -> None:
        """At once: nothing more is sent or heard."""
        if self._transport is not None:
            self._transport.abort()
            self.connection_lost()

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()
        self._loop.call_soon(self._feed)

    def send(self, frame: Frame, together: bool = False) -> None:
        """A run of frames that go `together` is heard in one pass of the other side's loop."""
        if together and self._batch and type(self._batch[-1]) is not type(frame):
            self.flush()
        self._batch.append(frame)
        if len(self._batch) >= BATCH and not together:
            self.flush()
        elif len(self._batch) == 1:
            self._loop.call_soon(self.flush)

    def feed(self, frames: Iterator[Frame]) -> None:
        """Send these as the connection has room, in turn with other feeds."""
        self._feeds.append(frames)
        self._feed()

    def _feed(self) -> None:
        while self._feeds and self.writable.is_set():
            frames = self._feeds.popleft()
            if (frame := next(frames, None)) is not None:
                self._feeds.append(frames)
                self.send(frame)

    def flush(self) -> None:
        if self._batch:
            batch, self._batch = self._batch, []
            self._write(_encode(batch))

    def _write(self, data: bytes) -> None:
        if self._transport is not None and not self._transport.is_closing():
            self._transport.write(_LENGTH.pack(len(data)) + data)

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
            if len(received) < end:
                return
            message = received[_LENGTH.size : end]
            del received[:end]
            if not self._greeted:
                self._greet(bytes(message))
                continue
            for frame in _decode(message):
                if self._transport is None:
                    return
                self._on_frame(frame)

    def _greet(self, message: bytes) -> None:
        try:
            records.decode(message, Hello)
            self._greeted = True
        except BadRecord as error:
            log.error("%s", error)
            self._received.clear()
            self.close()
