"""An engine that costs next to nothing, for looking at the gateway alone.

It lives in its caller's event loop, and its streams advance only when `step` is called.
"""

import asyncio
import os
import re
import socket

from shadow_core.base.processes import background
from shadow_core.base.settings import Listen
from shadow_core.protocol.control import State, Watch
from shadow_core.protocol.history import Term
from shadow_core.protocol.transport import Listener
from shadow_core.protocol.tunnel import Body, Head, Open, Tunnel

EVENT = (
    b'data: {"id":"cmpl-5f1c9a7be03d4c62a8e1","object":"text_completion","created":1790000000,'
    b'"model":"a-model","choices":[{"index":0,"text":" word","logprobs":null,'
    b'"finish_reason":null,"stop_reason":null}],"usage":null}\n\n'
)
REPLY = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: 2\r\n\r\n{}"


class Source:
    def __init__(self):
        self.streams = []

    async def start(self, folder):
        """Serve as the folder's active engine, and whole replies on the port that is returned."""
        (folder.engines / "source").mkdir()
        state = State(
            *("source", "active", "serving", os.getpid(), 0, "shared", {}, [], True),
            *(Listen(), 0, Term("source", since=0)),
        )

        async def announce(channel):
            await channel.next(Watch)
            channel.send(state)
            await channel.readable()

        async def accept(listener):
            self.tunnel = Tunnel(self._hear, lambda: None)
            await self.tunnel.start(await listener.accept())

        background(Listener(folder.keeper_socket("source")).serve(announce))
        background(accept(Listener(folder.http_socket("source"), socket.SOCK_STREAM)))
        public = socket.create_server(("127.0.0.1", 0))
        self._server = await asyncio.start_server(self._attend, sock=public)
        return public.getsockname()[1]

    async def _attend(self, reader, writer):
        try:
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
                writer.write(REPLY)
        except (EOFError, ConnectionError):
            writer.close()

    def _hear(self, frame):
        if isinstance(frame, Open) and frame.head.path == "/stream":
            self.tunnel.send(Head(frame.id, 200, [(b"content-type", b"text/event-stream")], True))
            self.streams.append(frame.id)
        elif isinstance(frame, Open):
            self.tunnel.send(Head(frame.id, 200, [(b"content-length", b"2")], False))
            self.tunnel.send(Body(frame.id, b"{}", False))

    def step(self):
        for id in self.streams:
            self.tunnel.send(Body(id, EVENT, True, b"12345"))

    def finish(self):
        while self.streams:
            self.tunnel.send(Body(self.streams.pop(), b"", False))
