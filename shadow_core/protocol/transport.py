"""Records with file descriptors, over Unix packet sockets."""

import asyncio
import errno
import os
import select
import socket
import struct
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import Self

from shadow_core.base import kernel
from shadow_core.base.errors import ShadowError
from shadow_core.base.logs import log
from shadow_core.base.processes import readable
from shadow_core.protocol import records
from shadow_core.protocol.records import Answer, K, R, Record, Refusal, Reply, Request

MAX_PACKET = 64 << 10
MAX_RECORD = 64 << 20
MAX_FDS = 200
REBIND_INTERVAL = 1.0
_IN_FILE = b"@"  # the record is too large for a packet, and is in the last descriptor


class Malformed(ConnectionError):
    """The peer does not speak this protocol, so nothing more on the connection can be trusted."""


def close_all(fds: Iterable[int]) -> None:
    for fd in fds:
        os.close(fd)


class Channel:
    """One connection. Sending never blocks: a peer that stops reading gets an `OSError`."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(True)
        self._sock = sock

    @classmethod
    def connect(cls, path: str) -> Self:
        return cls(connect(path, socket.SOCK_SEQPACKET))

    def send(self, record: Record, fds: Sequence[int] = ()) -> None:
        data = records.encode(record)
        if len(data) <= MAX_PACKET:
            return self._send(data, fds)
        with open(kernel.memory_file("shadow-engine-record"), "wb", buffering=0) as file:
            file.write(data)
            return self._send(_IN_FILE, [*fds, file.fileno()])

    async def send_in_turn(self, record: Record) -> None:
        """Wait while the peer is behind."""
        while True:
            with suppress(BlockingIOError):
                return self.send(record)
            await asyncio.sleep(0.005)

    def _send(self, data: bytes, fds: Sequence[int]) -> None:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))]
        self._sock.sendmsg([data], rights if fds else [], socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def receive(self, *families: type[K]) -> tuple[K, list[int]]:
        data, fds, flags, _ = socket.recv_fds(self._sock, MAX_PACKET, MAX_FDS + 1)
        try:
            for fd in fds:
                os.set_inheritable(fd, False)
            if not data:
                raise ConnectionResetError("the peer has gone")
            if flags & socket.MSG_CTRUNC:
                raise OSError(errno.EMFILE, "no room for the descriptors that were sent")
            if data == _IN_FILE and fds:
                data = os.pread(fds[-1], min(os.fstat(fds[-1]).st_size, MAX_RECORD), 0)
                os.close(fds.pop())
            return records.decode(data, *families), fds
        except BaseException as error:
            close_all(fds)
            if isinstance(error, ValueError | RecursionError):
                raise Malformed(f"malformed message: {error}") from None
            raise

    async def next(self, *families: type[K]) -> tuple[K, list[int]]:
        await self.readable()
        return self.receive(*families)

    async def readable(self) -> None:
        await readable(self.fileno())

    def is_readable(self) -> bool:
        (poll := select.poll()).register(self._sock, select.POLLIN)
        return bool(poll.poll(0))

    def call(self, request: Request[R], fds: Sequence[int] = ()) -> tuple[R, list[int]]:
        self.send(request, fds)
        answer, received = self.receive(Answer)
        return request.result(answer), received

    def reply(self, request: Request[R], value: R, fds: Sequence[int] = ()) -> None:
        self.send(Reply(value, serial=request.serial), fds)

    def fileno(self) -> int:
        return self._sock.fileno()

    def close(self) -> None:
        self._sock.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def connect(path: str, kind: int) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK)
    try:
        sock.connect(path)
    except OSError:
        sock.close()
        raise
    return sock


async def ask_with_descriptors(
    path: str, request: Request[R], timeout: float = 2
) -> tuple[R, list[int]]:
    """One question on a connection of its own. `OSError` means that nobody answered."""
    with Channel.connect(path) as channel:
        channel.send(request)
        async with asyncio.timeout(timeout):
            answer, fds = await channel.next(Answer)
    return request.result(answer), fds


async def ask(path: str, request: Request[R], timeout: float = 2) -> R:
    return (await ask_with_descriptors(path, request, timeout))[0]


class Listener:
    """Listens on a path that the caller has the right to, and again if someone deletes it."""

    def __init__(self, path: str, kind: int = socket.SOCK_SEQPACKET) -> None:
        self._path, self._kind = path, kind
        with suppress(FileNotFoundError):
            os.unlink(path)  # a dead process's
        self._sock = self._bind()

    def _bind(self) -> socket.socket:
        sock = socket.socket(socket.AF_UNIX, self._kind | socket.SOCK_NONBLOCK)
        try:
            sock.bind(self._path)
            os.chmod(self._path, 0o600)
            sock.listen(4096)
        except OSError:
            sock.close()
            raise
        return sock

    async def accept(self) -> socket.socket:
        while True:
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(REBIND_INTERVAL):
                        await readable(self._sock.fileno())
                    return self._sock.accept()[0]
                if not os.path.exists(self._path):
                    unreachable, self._sock = self._sock, self._bind()
                    unreachable.close()
            except OSError:  # the peer gave up, or we lack a descriptor or the folder for now
                await asyncio.sleep(0.01)

    async def serve(self, converse: Callable[[Channel], Awaitable[None]]) -> None:
        """Run `converse` for each connection. A failure ends that connection alone."""

        async def attend(peer: socket.socket) -> None:
            with Channel(peer) as channel:
                try:
                    await converse(channel)
                except ShadowError as error:
                    with suppress(OSError):
                        channel.send(Refusal.of(error))
                except Malformed as error:
                    log.warning("dropped a connection: %s", error)
                except OSError:
                    pass
                except Exception:
                    log.exception("dropped a connection")

        async with asyncio.TaskGroup() as connections:
            while True:
                connections.create_task(attend(await self.accept()))
