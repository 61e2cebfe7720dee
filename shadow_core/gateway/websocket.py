"""WebSockets are relayed. Their state is the engine's, so a takeover closes them."""

import asyncio
from contextlib import suppress

from shadow_core.base.asgi import Event, Receive, Send
from shadow_core.gateway.failures import Failure, Trace
from shadow_core.gateway.switch import Outcome, Switch, Upstream
from shadow_core.protocol.tunnel import Close, Frame, Pause, RequestHead, SocketEvent

MAX_UNSENT = 64  # messages
SERVICE_RESTART = 1012


class Relay:
    fragile, unanswered, urgency = True, False, (False, 0)

    def __init__(self, head: RequestHead, switch: Switch) -> None:
        self._head, self._switch, self.trace = head, switch, Trace(head)
        self._upstream: Upstream | None = None
        self._id, self._paused = 0, False
        self._unsent: asyncio.Queue[Event | Failure | None] = asyncio.Queue()
        self._engine_has_room = asyncio.Event()
        self.outcome: Outcome | None = None

    async def run(self, receive: Receive, send: Send) -> None:
        if self._unsent.empty():  # or it has been refused already
            self._switch.admit(self)
        forwarding = asyncio.create_task(self._forward(receive))
        try:
            with suppress(OSError):  # the client has left
                await self._deliver(send)
        finally:
            forwarding.cancel()
            self._switch.leave(self)
            if self._upstream is not None:
                self._upstream.client.cancel(self._id)

    async def _forward(self, receive: Receive) -> None:
        while True:
            event = await receive()
            await self._engine_has_room.wait()
            assert self._upstream is not None
            await self._upstream.client.tunnel_of(self._id).writable.wait()
            self._upstream.client.send(SocketEvent(self._id, event))
            if event["type"] == "websocket.disconnect":
                return self._unsent.put_nowait(None)

    async def _deliver(self, send: Send) -> None:
        accepted = False
        while (item := await self._unsent.get()) is not None:
            if not isinstance(item, Failure):
                accepted |= item["type"] == "websocket.accept"
                await send(item)
                self._pause(self._paused and not self._unsent.empty())
            elif accepted:
                return await send({"type": "websocket.close", "code": SERVICE_RESTART})
            else:
                return await item.respond(lambda e: send(e | {"type": f"websocket.{e['type']}"}))
        return None

    def _pause(self, paused: bool) -> None:
        if paused != self._paused and self._upstream is not None:
            self._paused = paused
            self._upstream.client.send(Pause(self._id, paused))

    def board(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._id = upstream.client.open(self, self._head, [], notes=None, logged=False)
        self._engine_has_room.set()

    def hear(self, frame: Frame) -> None:
        match frame:
            case SocketEvent():
                self._unsent.put_nowait(frame.event)
                self._pause(self._paused or self._unsent.qsize() > MAX_UNSENT)
            case Pause():
                (self._engine_has_room.clear if frame.paused else self._engine_has_room.set)()
            case Close():
                self._unsent.put_nowait(None)

    def lost(self) -> None:
        self.outcome = "failed"
        self.fail(Failure(503, "cut", "the engine died, and a WebSocket cannot be continued"))

    def fail(self, failure: Failure) -> None:
        self._switch.leave(self)
        self._switch.counts[failure.reason] += 1
        self.trace.log_failure(failure.status, failure.message)
        self._unsent.put_nowait(failure)
