"""The engine's end of its tunnels, which take the place of its HTTP server's own sockets."""

import asyncio
import contextvars
import socket
from collections import deque
from collections.abc import Callable
from typing import Any

from shadow_core.base.asgi import App
from shadow_core.in_engine.streams import head_start
from shadow_core.in_engine.streams.head_start import HeadStart
from shadow_core.in_engine.streams.request import Request
from shadow_core.protocol.transport import Listener
from shadow_core.protocol.tunnel import Close, Frame, Open, Tunnel

# A pass of the event loop begins one request, and one more for every so many that are running.
RUNNING_PER_ADMISSION = 16


class TunnelServer:
    """Begun all at once, a takeover's requests would each wait until the last had been parsed.

    So they begin a few in each pass of the event loop, and those with no answer yet go first.
    """

    def __init__(self, app: App, server: Any, path: str) -> None:
        self._app, self._server = app, server
        self._listener = Listener(path, socket.SOCK_STREAM)
        self._loop, self._context = asyncio.get_running_loop(), contextvars.copy_context()
        self._waiting: tuple[deque[Callable[[], None]], ...] = deque(), deque()  # new, continued
        self._running: set[asyncio.Task[None]] = set()
        self._admitting = False
        self._head_start = HeadStart()

    async def serve(self) -> None:
        while True:
            await self._attend(await self._listener.accept())

    async def _attend(self, sock: socket.socket) -> None:
        requests: dict[int, Request] = {}

        def pass_on(frame: Frame) -> None:
            if frame.id in requests:
                requests[frame.id].hear(frame)

        def hear(frame: Frame) -> None:
            if isinstance(frame, Open):
                request = requests[frame.id] = Request(tunnel, frame, self._server)
                if not frame.notes and len(frame.body) <= head_start.LARGEST_BODY:
                    self._head_start.begin(request)
                self._enqueue(request, lambda id=frame.id: requests.pop(id))  # type: ignore[misc]
            elif not self._head_start.delays(frame, pass_on):
                pass_on(frame)

        def close() -> None:
            for id, request in requests.items():
                request.hear(Close(id))

        tunnel = Tunnel(hear, close)
        await tunnel.start(sock)

    def _enqueue(self, request: Request, forget: Callable[[], object]) -> None:
        async def run() -> None:
            try:
                head_start.reached_engine.set(lambda: self._head_start.finish(request))
                if not request.over:
                    await request.run(self._app)
            finally:
                self._head_start.finish(request)
                forget()

        def begin() -> None:
            task = self._loop.create_task(run(), context=self._context.copy())
            self._running.add(task)
            task.add_done_callback(self._running.discard)

        self._waiting[bool(request.notes)].append(begin)
        if not self._admitting:
            self._admit()

    def _admit(self) -> None:
        self._admitting = any(self._waiting)
        if self._admitting:
            for _ in range(1 + len(self._running) // RUNNING_PER_ADMISSION):
                if queue := self._waiting[0] or self._waiting[1]:
                    queue.popleft()()
            self._loop.call_soon(self._admit)
