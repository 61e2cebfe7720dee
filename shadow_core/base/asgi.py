"""The shapes of ASGI, which the engines' servers and the gateway both speak."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

Scope = dict[str, Any]
Event = dict[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]
Headers = list[tuple[bytes, bytes]]


def header(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> bytes:
    return next((value for key, value in headers if key.lower() == name), b"")


def is_event_stream(headers: Headers) -> bool:
    return b"text/event-stream" in header(headers, b"content-type").lower()


def route_of(path: str, root_path: str) -> str:
    """As Starlette has it: a route is reached both under the root path and without it."""
    under_root = root_path and path.startswith(f"{root_path}/")
    return path.removeprefix(root_path) if under_root else path


def start(status: int, headers: Headers) -> Event:
    return {"type": "http.response.start", "status": status, "headers": headers}


def body(data: bytes, more: bool) -> Event:
    return {"type": "http.response.body", "body": data, "more_body": more}


async def respond(send: Send, status: int, headers: Headers, data: bytes) -> None:
    await send(start(status, [*headers, (b"content-length", b"%d" % len(data))]))
    await send(body(data, more=False))
