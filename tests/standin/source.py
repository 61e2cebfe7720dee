"""An engine that costs next to nothing, for looking at the gateway alone.

It lives in its caller's event loop, and its streams advance only when `step` is called.
"""

import asyncio
import os
import re
import socket

from shadow_core.protocol import stream_notes, transport

EVENT = (
    b'data: {"id":"cmpl-5f1c9a7be03d4c62a8e1","object":"text_completion","created":1790000000,'
    b'"model":"a-model","choices":[{"index":0,"text":" word","logprobs":null,'
    b'"finish_reason":null,"stop_reason":null}],"usage":null}\n\n'
)
REPLY = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: 2\r\n\r\n{}"
STREAM = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n"
    b"%b: %b\r\n\r\n" % (stream_notes.FORM_HEADER.encode(), stream_notes.STREAM.encode())
)


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


class Source:
    def __init__(self):
        self.streams = []

    async def start(self, folder):
        """Serve as the folder's active engine, and on the TCP port that is returned."""
        (folder.engines / "source").mkdir()
        state = {"id": "source", "role": "active", "since": 0, "closing": False, "ended": False}

        async def announce(channel):
            await channel.next()
            channel.send(state | {"pid": os.getpid()})
            await channel.readable()

        control = transport.listen(folder.keeper_socket("source"))
        self._keeper = asyncio.create_task(transport.serve(control, announce))
        private = transport.listen(folder.http_socket("source"), socket.SOCK_STREAM)
        public = socket.create_server(("127.0.0.1", 0))
        self._servers = [
            await asyncio.start_unix_server(self._attend, sock=private, backlog=4096),
            await asyncio.start_server(self._attend, sock=public, backlog=4096),
        ]
        return public.getsockname()[1]

    async def _attend(self, reader, writer):
        try:
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
                streamed = head.startswith(b"POST /stream")
                writer.write(STREAM if streamed else REPLY)
                self.streams += [writer] * streamed
        except (EOFError, ConnectionError):
            writer.close()

    def step(self):
        data = chunk(EVENT + stream_notes.mark(b"12345"))
        for writer in self.streams:
            writer.write(data)

    def finish(self):
        while self.streams:
            self.streams.pop().write(chunk(stream_notes.mark(stream_notes.END)) + chunk(b""))
