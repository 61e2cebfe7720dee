"""Sending requests to an engine through its tunnel."""

import asyncio
import itertools
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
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
    """It has a tunnel to each of the engine's HTTP servers. If one closes, all do."""

    def __init__(self, on_close: Callable[[], None] = lambda: None) -> None:
        self.closed = False
        self._on_close = on_close
        self._tunnels: list[Tunnel] = []
        self._loads: list[int] = []  # the open requests of each
        self._receivers: dict[int, Receiver] = {}
        self._unsent: set[int] = set()
        self._serials = itertools.count(1)

    async def connect(self, folder: Folder, engine: str, servers: Sequence[int] = (0,)) -> Self:
        with ExitStack() as unused:
            paths = (folder.http_socket(engine, server) for server in servers)
            socks = [unused.enter_context(transport.connect(p, socket.SOCK_STREAM)) for p in paths]
            unused.pop_all()
        self._tunnels = [Tunnel(self._hear, self._lose) for _ in socks]
        self._loads = [0] * len(socks)
        await asyncio.gather(*map(Tunnel.start, self._tunnels, socks))
        if self.closed:
            self.close()
        return self

    def close(self) -> None:
        for tunnel in self._tunnels:
            tunnel.close()

    def tunnel_of(self, id: int) -> Tunnel:
        return self._tunnels[id % len(self._tunnels)]

    def send(self, frame: Frame, together: bool = False) -> None:
        self.tunnel_of(frame.id).send(frame, together)

    @property
    def is_behind(self) -> bool:
        return not all(tunnel.writable.is_set() for tunnel in self._tunnels)

    def open(
        self,
        receiver: Receiver,
        head: RequestHead,
        body: Sequence[bytes],
        notes: bytes | None,
        logged: bool,
        standby: bool = False,
        resent: bool = False,
    ) -> int:
        """Begin a request, and return its id. It is open until it is whole or cancelled."""
        server = self._loads.index(min(self._loads))
        id = next(self._serials) * len(self._tunnels) + server
        self._receivers[id] = receiver
        self._loads[server] += 1
        self._unsent.add(id)

        def frames() -> Iterator[Frame]:
            for number, part in enumerate(body or [b""], 1):
                if id not in self._receivers:
                    return
                more = number < len(body)
                yield (
                    Body(id, part, more)
                    if number > 1
                    else Open(id, head, part, more, notes, logged, standby, resent)
                )
            self._unsent.discard(id)

        self.tunnel_of(id).feed(frames())
        return id

    def has_sent(self, id: int) -> bool:
        """Whether the whole request is ahead of any frame that is sent now."""
        return id not in self._unsent

    def hand_over(self, id: int, receiver: Receiver) -> None:
        self._receivers[id] = receiver

    def cancel(self, id: int) -> None:
        if id in self._receivers:
            self._forget(id)
            self.send(Close(id))

    def _forget(self, id: int) -> None:
        del self._receivers[id]
        self._unsent.discard(id)
        self._loads[id % len(self._loads)] -= 1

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
                self._forget(frame.id)
            receiver.hear(frame)

    def _lose(self) -> None:
        if self.closed:
            return
        self.closed = True
        self.close()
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
