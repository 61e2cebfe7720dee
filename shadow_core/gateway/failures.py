"""Requests that the gateway itself must fail: what the client is told, and what is logged."""

import re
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


def log_failure(head: RequestHead, first_bytes: bytes, status: int | str, message: str) -> None:
    """The id is the client's own if it gave one, and otherwise that of the response."""
    found = _RESPONSE_ID.search(first_bytes)
    id = asgi.header(head.headers, b"x-request-id")[:200] or (found[1] if found else b"")
    client = "{}:{}".format(*head.client) if head.client else "local"
    if forwarded := asgi.header(head.headers, b"x-forwarded-for"):
        client += f" for {forwarded[:200].decode('latin-1')!r}"
    log.warning(
        "failed %s %r (id %s, client %s) with %s: %s",
        *(head.method, head.path[:200], repr(id.decode("latin-1")) if id else "none", client),
        *(status, ascii(message)[1:-1]),
    )
