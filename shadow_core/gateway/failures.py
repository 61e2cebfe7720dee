"""Requests that the gateway itself must fail: what the client is told, and what is logged."""

import re
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from shadow_core.base import asgi
from shadow_core.base.errors import error_body
from shadow_core.base.logs import log
from shadow_core.protocol.tunnel import RequestHead

Reason = Literal["unavailable", "cut", "poison", "too_large"]
_RESPONSE_ID = re.compile(rb'"id": ?"([^"]{1,200})"')


class Failure(NamedTuple):
    status: int
    reason: Reason
    message: str

    @property
    def body(self) -> bytes:
        return error_body(self.status, self.message)

    async def respond(self, send: asgi.Send) -> None:
        headers = [(b"content-type", b"application/json")]
        headers += [(b"retry-after", b"5")] * (self.status == 503)
        await asgi.respond(send, self.status, headers, self.body)

    def event(self, path: str) -> bytes:
        """As the last event of a stream."""
        # Clients of the Anthropic and Responses routes look for the event's name.
        named = path.endswith(("/messages", "/responses"))
        return b"event: error\n" * named + b"data: %b\n\n" % self.body


def unavailable(message: str) -> Failure:
    return Failure(503, "unavailable", message)


def cut(message: str) -> Failure:
    return Failure(502, "cut", message)


@dataclass(slots=True)
class Trace:
    """Enough to find a request again, and none of its text."""

    head: RequestHead
    size: int = 0  # of its body
    first_bytes: bytes = b""  # of its response
    failure: str = ""
    received: float = field(default_factory=time.time)

    def __str__(self) -> str:
        """The id is the client's own if it gave one, and otherwise that of the response."""
        head, found = self.head, _RESPONSE_ID.search(self.first_bytes)
        id = asgi.header(head.headers, b"x-request-id")[:200] or (found[1] if found else b"")
        client = "{}:{}".format(*head.client) if head.client else "local"
        if forwarded := asgi.header(head.headers, b"x-forwarded-for"):
            client += f" for {forwarded[:200].decode('latin-1')!r}"
        when = datetime.fromtimestamp(self.received, UTC).isoformat(timespec="milliseconds")
        return (
            f"{head.method} {head.path[:200]!r} (id {repr(id.decode('latin-1')) if id else 'none'}"
            f", client {client}, {self.size} bytes, received {when})"
        )

    def with_failure(self) -> str:
        return f"{self} with {self.failure}" if self.failure else str(self)

    def log_failure(self, status: int | str, message: str) -> None:
        self.failure = f"{status}: {ascii(message)[1:-1]}"
        log.warning("failed %s", self.with_failure())
