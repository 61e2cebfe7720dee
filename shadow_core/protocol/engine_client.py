"""Sending requests to an engine through its tunnel."""

import asyncio
import itertools
import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self

from shadow_core.base.asgi import Headers
from shadow_core.base.folder import Folder
from shadow_core.protocol import transport
from shadow_core.protocol.tunnel import (
    Body,
    Close,
    Frame,
    Head,
    Open,
    RequestHead,
    Tunnel,
)


class Receiver(Protocol):
    def hear(self, frame: Frame) -> None: ...

    def lost(self) -> None:
        """The connection has closed before the response ended."""


@dataclass
class Response:
    """A whole response, in the parts that it came in."""

    status: int = 0
    headers: Headers = field(default_factory=list)
    parts: list[Body] = field(default_factory=list)
    ended: asyncio.Future[bool] = field(default_factory=asyncio.Future)

    @property
    def body(self) -> bytes:
        return b"".join(part.data for part in self.parts)

    def hear(self, frame: Frame) -> None:
        match frame:
            case Head():
                self.status, self.headers = frame.status, frame.headers
            case Body():
                self.parts.append(frame)
                if not frame.more and not self.ended.done():
                    self.ended.set_result(True)
            case Close():
                self.lost()

    def lost(self) -> None:
        if not self.ended.done():
            self.ended.set_result(False)


class EngineClient:
    def __init__(self, on_close: Callable[[], None] = lambda: None) -> None:
        self.tunnel = Tunnel(self._hear, self._lose)
        self.closed = False
        self._on_close = on_close
        self._receivers: dict[int, Receiver] = {}
        self._unsent: set[int] = set()
        self._ids = itertools.count(1)

    async def connect(self, folder: Folder, engine: str) -> Self:
        await self.tunnel.start(transport.connect(folder.http_socket(engine), socket.SOCK_STREAM))
        return self

    def open(
        self,
        receiver: Receiver,
        head: RequestHead,
        body: Sequence[bytes],
        notes: bytes | None,
        logged: bool,
        standby: bool = False,
    ) -> int:
        """Begin a request, and return its id. It is open until it is whole or cancelled."""
        id = next(self._ids)
        self._receivers[id] = receiver
        self._unsent.add(id)

        def frames() -> Iterator[Frame]:
            for number, part in enumerate(body or [b""], 1):
                if id not in self._receivers:
                    return
                more = number < len(body)
                yield (
                    Body(id, part, more)
                    if number > 1
                    else Open(id, head, part, more, notes, logged, standby)
                )
            self._unsent.discard(id)

        self.tunnel.feed(frames())
        return id

    def has_sent(self, id: int) -> bool:
        """Whether the whole request is ahead of any frame that is sent now."""
        return id not in self._unsent

    def hand_over(self, id: int, receiver: Receiver) -> None:
        self._receivers[id] = receiver

    def cancel(self, id: int) -> None:
        self._unsent.discard(id)
        if self._receivers.pop(id, None) is not None:
            self.tunnel.send(Close(id))

    async def fetch(
        self, head: RequestHead, body: bytes = b"", notes: bytes | None = None, logged: bool = True
    ) -> Response:
        """Raises ConnectionError if the response is not whole."""
        response = Response()
        id = self.open(response, head, [body], notes, logged)
        try:
            if self.closed or not await response.ended:
                raise ConnectionResetError(f"the engine broke off its answer to {head.path}")
        finally:
            self.cancel(id)
        return response

    def _hear(self, frame: Frame) -> None:
        if (receiver := self._receivers.get(frame.id)) is not None:
            if type(frame) is Body and not frame.more:
                del self._receivers[frame.id]
                self._unsent.discard(frame.id)
            receiver.hear(frame)

    def _lose(self) -> None:
        self.closed = True
        self._on_close()
        receivers, self._receivers = self._receivers, {}
        for receiver in receivers.values():
            receiver.lost()


def json_request(path: str, body: bytes | None = None, api_key: str | None = None) -> RequestHead:
    """The head of a request of our own: a POST if it has a body."""
    headers = [(b"host", b"localhost")]
    if body is not None:
        headers += [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    if api_key:
        headers.append((b"authorization", f"Bearer {api_key}".encode()))
    return RequestHead(method="GET" if body is None else "POST", path=path, headers=headers)
