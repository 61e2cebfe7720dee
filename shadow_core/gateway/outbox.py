"""The bytes of a response on their way to its client."""

import asyncio
import types
from collections.abc import Awaitable, Coroutine, Generator
from typing import Any

from shadow_core.base import asgi
from shadow_core.base.asgi import Send


@types.coroutine
def _rest_of(begun: Coroutine[Any, Any, None], awaited: Any) -> Generator[Any, Any, None]:
    try:
        yield awaited
        yield from begun.__await__()
    finally:
        begun.close()


_filled: list["Outbox"] = []


def _send_all() -> None:
    for outbox in _filled:
        outbox.send_now()
    _filled.clear()


class Outbox:
    """Waking a request's task for each event would cost more than sending it.

    So while that task is idle, one callback sends for all, until a client is behind.
    """

    def __init__(self) -> None:
        self.size = 0  # of what waits
        self.news = asyncio.Event()
        self._waiting: list[bytes] = []
        self._send: Send | None = None
        self._unfinished: Awaitable[None] | None = None

    def put(self, data: bytes) -> None:
        if self._send is None:
            self.news.set()
        elif not self.size:
            if not _filled:
                asyncio.get_running_loop().call_soon(_send_all)
            _filled.append(self)
        self._waiting.append(data)
        self.size += len(data)

    def send_now(self) -> None:
        if self._send is None or self.news.is_set() or not self.size:
            return
        sending: Any = self._send(asgi.body(self.take(), True))
        try:
            self._unfinished = _rest_of(sending, sending.send(None))
        except StopIteration:
            return
        except Exception as error:  # it is this request's alone
            self._unfinished = failed = asyncio.Future[None]()
            failed.set_exception(error)
        self.news.set()

    def take(self) -> bytes:
        data, self.size = b"".join(self._waiting), 0
        self._waiting.clear()
        return data

    async def wait(self, send: Send | None) -> None:
        """For news. With `send`, the response has begun and events may go meanwhile."""
        self._send = send
        try:
            await self.news.wait()
        finally:
            self._send = None
        if (unfinished := self._unfinished) is not None:
            self._unfinished = None
            await unfinished
