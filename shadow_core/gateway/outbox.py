"""The bytes of a response on their way to its client."""

import asyncio
import time

from uvicorn.protocols.http.auto import AutoHTTPProtocol

from shadow_core.base import asgi
from shadow_core.base.asgi import Headers, Scope, Send

MANY = 200  # streams
LONGEST_ROUND = 0.025


class Connection(AutoHTTPProtocol):  # type: ignore[misc,valid-type]
    """uvicorn's own, whose requests have their transport in their scope's state."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.app_state = {"transport": transport}
        super().connection_made(transport)


class _Round:
    """The outboxes that one callback will write.

    With many streams one read has about one event for each, however far behind the gateway is. So
    while each pass of the loop brings more, the writes wait, and then take several events each.
    """

    def __init__(self) -> None:
        self.filled: list[Outbox] = []
        self.has_grown = False

    def begin(self) -> None:
        asyncio.get_running_loop().call_soon(self._write, time.monotonic() + LONGEST_ROUND)

    def _write(self, deadline: float) -> None:
        if self.has_grown and len(self.filled) >= MANY and time.monotonic() < deadline:
            self.has_grown = False
            asyncio.get_running_loop().call_soon(self._write, deadline)
        else:
            for outbox in self.filled:
                outbox.write_chunk()
            self.filled.clear()


_round = _Round()


class Outbox:
    """Waking a request's task and calling uvicorn would cost more than an event's write.

    So while that task is idle, one callback writes the chunks of all, until a client is behind.
    """

    __slots__ = ("_chunked", "_direct", "_scope", "_send", "_waiting", "news", "size")

    def __init__(self, scope: Scope, send: Send) -> None:
        self.size = 0  # of what waits
        self.news = asyncio.Event()
        self._scope, self._send = scope, send
        self._waiting: list[bytes] = []
        self._chunked: asyncio.Transport | None = None  # if the response goes in chunks
        self._direct: asyncio.Transport | None = None  # the same, while its task is idle

    async def begin(self, status: int, headers: Headers) -> None:
        await self._send(asgi.start(status, headers))
        asked = self._scope["http_version"] == "1.1" and self._scope["method"] != "HEAD"
        if asked and status == 200 and not asgi.header(headers, b"content-length"):
            self._chunked = self._scope["state"]["transport"]

    def put(self, data: bytes) -> None:
        if self._direct is None:
            self.news.set()
        elif not self.size:
            if not _round.filled:
                _round.begin()
            _round.filled.append(self)
        _round.has_grown = True
        self._waiting.append(data)
        self.size += len(data)

    def write_chunk(self) -> None:
        transport = self._direct
        if transport is None or not self.size or self.news.is_set():
            return
        if transport.is_closing() or transport.get_write_buffer_size():
            self.news.set()
        else:
            transport.write(b"%x\r\n%b\r\n" % (self.size, self.take()))

    def take(self) -> bytes:
        data, self.size = b"".join(self._waiting), 0
        self._waiting.clear()
        return data

    async def flush(self, last: bool) -> None:
        """At the client's pace."""
        await self._send(asgi.body(self.take(), more=not last))

    async def wait(self) -> None:
        """For news. Chunks may go meanwhile."""
        self._direct = self._chunked
        try:
            await self.news.wait()
        finally:
            self._direct = None
