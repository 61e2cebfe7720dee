"""JSON messages with file descriptors, over Unix packet sockets."""

import asyncio
import json
import os
import socket
import struct
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Self

from shadow_core.base.errors import OutOfMemory, ShadowError
from shadow_core.base.logs import log

MAX_BYTES = 128 * 1024
MAX_FDS = 200

Message = dict[str, Any]


class Malformed(ConnectionError):
    """The peer does not speak this protocol, so nothing more on the connection can be trusted."""


def close_all(fds: Iterable[int]) -> None:
    for fd in fds:
        os.close(fd)


async def readable(fd: int) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    loop.add_reader(fd, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(fd)


def failure(error: ShadowError) -> Message:
    return {"error": str(error)[:4096], "out_of_memory": isinstance(error, OutOfMemory)}


def checked(reply: Message) -> Message:
    """Raise here what the other side raised."""
    if "error" in reply:
        raise (OutOfMemory if reply.get("out_of_memory") else ShadowError)(reply["error"])
    return reply


class Channel:
    """One connection. Sending never blocks: a peer that stops reading gets an `OSError`."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(True)
        self._sock = sock

    @classmethod
    def connect(cls, path: str) -> Self:
        sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        try:
            sock.connect(path)
        except OSError:
            sock.close()
            raise
        return cls(sock)

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))]
        flags = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
        self._sock.sendmsg([json.dumps(message).encode()], rights if fds else [], flags)

    def receive(self) -> tuple[Message, list[int]]:
        data, fds, flags, _ = socket.recv_fds(self._sock, MAX_BYTES, MAX_FDS)
        try:
            if not data:
                raise ConnectionResetError("the peer has gone")
            message = json.loads(data)
            if flags & (socket.MSG_TRUNC | socket.MSG_CTRUNC) or not isinstance(message, dict):
                raise ValueError("not one whole JSON object")
        except (ValueError, RecursionError) as error:
            close_all(fds)
            raise Malformed(f"malformed message: {error}") from None
        except ConnectionError:
            close_all(fds)
            raise
        for fd in fds:
            os.set_inheritable(fd, False)
        return message, fds

    async def next(self) -> tuple[Message, list[int]]:
        await self.readable()
        return self.receive()

    async def readable(self) -> None:
        await readable(self.fileno())

    def call(self, message: Message, fds: Sequence[int] = ()) -> tuple[Message, list[int]]:
        self.send(message, fds)
        reply, received = self.receive()
        return checked(reply), received

    def fileno(self) -> int:
        return self._sock.fileno()

    def close(self) -> None:
        self._sock.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


async def ask(path: str, op: str, timeout: float = 2, **fields: Any) -> Message:
    """One question on a connection of its own. `OSError` means that nobody answered."""
    with Channel.connect(path) as channel:
        channel.send({"op": op, **fields})
        async with asyncio.timeout(timeout):
            reply, fds = await channel.next()
    close_all(fds)
    return checked(reply)


def listen(path: str, kind: int = socket.SOCK_SEQPACKET) -> socket.socket:
    """Listen on a path that the caller has the right to, in place of any stale socket."""
    with suppress(FileNotFoundError):
        os.unlink(path)
    sock = socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK)
    sock.bind(path)
    os.chmod(path, 0o600)
    sock.listen(4096)
    return sock


async def serve(sock: socket.socket, converse: Callable[[Channel], Awaitable[None]]) -> None:
    """Run `converse` for each connection. A failure ends that connection alone."""

    async def attend(peer: socket.socket) -> None:
        with Channel(peer) as channel:
            try:
                await converse(channel)
            except Malformed as error:
                log.warning("dropped a connection: %s", error)
            except OSError:
                pass
            except Exception:
                log.exception("dropped a connection")

    async with asyncio.TaskGroup() as connections:
        while True:
            await readable(sock.fileno())
            try:
                connections.create_task(attend(sock.accept()[0]))
            except OSError:  # the peer gave up, or we are out of descriptors for now
                await asyncio.sleep(0.01)


async def answer_status(sock: socket.socket, status: Callable[[], Message]) -> None:
    """Serve a process whose only control operation is `status`."""

    async def converse(channel: Channel) -> None:
        close_all((await channel.next())[1])
        channel.send(status())

    await serve(sock, converse)
