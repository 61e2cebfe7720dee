"""Whoever writes a response's bytes, they go once, in order and in the response's own framing."""

import asyncio
import socket
from contextlib import asynccontextmanager

import h11
import pytest
import uvicorn
import uvloop
from hypothesis import given
from hypothesis import strategies as st
from uvicorn.server import ServerState

from shadow_core.gateway import outbox
from shadow_core.gateway.outbox import Connection, Outbox

GET = b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"


class Answer:
    def __init__(self, headers=()):
        self.headers, self.over, self.begun = list(headers), False, asyncio.Event()

    async def __call__(self, scope, receive, send):
        self.outbox, self.transport = Outbox(scope, send), scope["state"]["transport"]
        await self.outbox.begin(200, self.headers)
        self.begun.set()
        while not self.over:
            self.outbox.news.clear()
            await (self.outbox.flush(False) if self.outbox.size else self.outbox.wait())
        await self.outbox.flush(True)

    def end(self):
        self.over = True
        self.outbox.news.set()


@asynccontextmanager
async def client_of(answer, request=GET):
    """A socket with little room, on which the answer has begun."""
    config = uvicorn.Config(answer, interface="asgi3", log_config=None, access_log=False)
    ours, theirs = socket.socketpair()
    theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    with ours:
        ours.sendall(request)
        ours.setblocking(False)
        loop = asyncio.get_running_loop()
        await loop.create_connection(lambda: Connection(config, ServerState(), {}), sock=theirs)
        async with asyncio.timeout(20):
            await answer.begun.wait()
            yield ours
        answer.transport.abort()


async def body_from(sock, method="GET"):
    parser, body = h11.Connection(h11.CLIENT), b""
    parser.send(h11.Request(method=method, target="/", headers=[("Host", "x")]))
    while not isinstance(event := parser.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            parser.receive_data(await asyncio.get_running_loop().sock_recv(sock, 5000))
        elif isinstance(event, h11.Data):
            body += event.data
    assert not parser.trailing_data[0]
    return body


async def put_each(answer, parts, passes=2):
    for part in parts:
        answer.outbox.put(part)
        for _ in range(passes):
            await asyncio.sleep(0)


@given(st.lists(st.tuples(st.sampled_from([1, 300, 40_000]), st.integers(0, 4)), max_size=30))
def test_bytes_go_in_order_to_a_client_that_is_sometimes_behind(steps):
    parts = [bytes([number]) * size for number, (size, _) in enumerate(steps)]

    async def run():
        async with client_of(answer := Answer()) as sock:
            reading = asyncio.create_task(body_from(sock))
            for part, (_, passes) in zip(parts, steps, strict=True):
                await put_each(answer, [part], passes)
            answer.end()
            return await reading

    assert uvloop.run(run()) == b"".join(parts)


@pytest.mark.parametrize(
    "method, headers, body", [("GET", [(b"content-length", b"4")], b"abcd"), ("HEAD", [], b"")]
)
def test_a_response_without_chunks_gets_none(method, headers, body):
    async def run():
        request = GET.replace(b"GET", method.encode())
        async with client_of(answer := Answer(headers=headers), request) as sock:
            await put_each(answer, [b"ab", b"cd"])
            answer.end()
            return await body_from(sock, method)

    assert uvloop.run(run()) == body


def test_what_a_client_does_not_read_stays_in_its_outbox():
    async def run():
        async with client_of(answer := Answer()):
            await put_each(answer, [bytes(1000)] * 1000)
            assert answer.outbox.size > 800_000

    uvloop.run(run())


def test_a_client_that_has_gone_holds_up_no_other():
    async def run():
        async with client_of(gone := Answer()), client_of(sound := Answer()) as sock:
            gone.transport.abort()
            await put_each(gone, [b"a"], passes=0)
            await put_each(sound, [b"b"])
            assert sock.recv(1000).endswith(b"\r\n1\r\nb\r\n")

    uvloop.run(run())


@pytest.mark.parametrize(("longest_round", "chunks"), [(3600, 1), (0, 5)])
def test_a_backlog_shares_writes_for_a_bounded_time(monkeypatch, longest_round, chunks):
    monkeypatch.setattr(outbox, "MANY", 1)
    monkeypatch.setattr(outbox, "LONGEST_ROUND", longest_round)

    async def run():
        async with client_of(answer := Answer()) as sock:
            await put_each(answer, [b"~"] * 5, passes=1)
            received = b""
            while received.count(b"~") < 5:
                received += await asyncio.get_running_loop().sock_recv(sock, 5000)
            return received.count(b"~\r\n")

    assert uvloop.run(run()) == chunks
