"""Records between two hosts, over TCP. Each is signed, for its place in one connection.

Nothing is encrypted, and neither is what the engines send each other.
"""

import asyncio
import hmac
import secrets
import struct
from typing import Self

from shadow_core.base import peers
from shadow_core.protocol import records
from shadow_core.protocol.records import K, Record

BEAT_INTERVAL = 0.25
MAX_RECORD = 16 << 20
MAX_FIRST_RECORD = 4096  # until then the peer may be anyone
_NONCE = 32
_HEAD = struct.Struct("<I32s")  # a record's length and signature


class Stranger(ConnectionError):
    """The peer does not have our key."""


class PeerLink:
    """It closes once nothing has come for `patience` seconds, so call `next` all the time."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, patience: float
    ) -> None:
        self._reader, self._writer, self._patience = reader, writer, patience
        self.address: str = (writer.get_extra_info("peername") or ["nowhere"])[0]
        self._ours = self._theirs = b""  # the keys of each direction
        self._sent = self._received = 0
        self._silence = 0.0
        self._tending = asyncio.create_task(self._tend())

    @classmethod
    async def connect(cls, head: peers.Peers, patience: float, greeting: Record) -> Self:
        async with asyncio.timeout(patience):
            link = cls(*await asyncio.open_connection(head.address, head.port), patience)
        try:
            await link.meet(is_head=False)
        except BaseException:
            link.close()
            raise
        link.send(greeting)
        return link

    async def meet(self, is_head: bool) -> None:
        """The head signs nothing for a peer that has not shown the key."""
        self._writer.write(ours := secrets.token_bytes(_NONCE))
        theirs = await self._read(_NONCE)
        nonces = ours + theirs if is_head else theirs + ours
        keys = [hmac.digest(peers.key(), side + nonces, "sha256") for side in (b"head", b"other")]
        self._ours, self._theirs = keys if is_head else keys[::-1]
        if not is_head:
            self.send_bytes(b"")
        await self._read_signed()
        self.send_bytes(b"")

    def send(self, record: Record) -> None:
        self.send_bytes(records.encode(record))

    def send_bytes(self, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(_HEAD.pack(len(data), _sign(self._ours, self._sent, data)) + data)
            self._sent += 1

    async def next(self, *families: type[K]) -> K:
        while not (data := await self._read_signed()):
            pass
        return records.decode(data, *families)

    async def _read_signed(self) -> bytes:
        size, signature = _HEAD.unpack(await self._read(_HEAD.size))
        if size <= (MAX_RECORD if self._received else MAX_FIRST_RECORD):
            data = await self._read(size)
            if hmac.compare_digest(signature, _sign(self._theirs, self._received, data)):
                self._received, self._silence = self._received + 1, 0
                return data
        raise Stranger(f"it does not have this host's {peers.KEY_VARIABLE}")

    async def _read(self, size: int) -> bytes:
        try:
            return await self._reader.readexactly(size)
        except asyncio.IncompleteReadError:
            if self._silence > self._patience:
                raise ConnectionAbortedError(f"nothing came for {self._patience:g} s") from None
            if self._sent and not self._received:
                raise Stranger(f"it does not accept this host's {peers.KEY_VARIABLE}") from None
            raise ConnectionResetError("the connection was closed") from None

    async def _tend(self) -> None:
        """Our own waits are counted, not the clock's seconds, in which we may have been frozen."""
        while self._silence <= self._patience:
            await asyncio.sleep(BEAT_INTERVAL)
            self._silence += BEAT_INTERVAL
            if self._received:
                self.send_bytes(b"")
        self._writer.transport.abort()

    def close(self) -> None:
        self._tending.cancel()
        self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _sign(key: bytes, number: int, data: bytes) -> bytes:
    return hmac.digest(key, number.to_bytes(8) + data, "sha256")
