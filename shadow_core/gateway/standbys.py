"""Keeping the shadow up to date with each answer, so that a takeover has little to replay."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

from shadow_core.protocol.engine_client import EngineClient, Receiver
from shadow_core.protocol.tunnel import Follow, Frame, RequestHead

INTERVAL = 0.025
INTERVAL_PER_REQUEST = 0.0004  # so that the cost of following does not grow with their number
MAX_TRIES = 2  # for one request, in case it is what ends the shadows


class Progress(NamedTuple):
    head: RequestHead
    body: Sequence[bytes]
    notes: bytearray
    logged: bool


class Followed(Protocol):
    standby: "Standby"

    def progress(self) -> Progress | None:
        """None unless its answer has begun and could be continued."""


class Standby:
    """One request's copy on the shadow. Nothing waits for it, and it may be lost at any time."""

    def __init__(self) -> None:
        self._client: EngineClient | None = None
        self._id = self._sent = self._tries = 0

    @property
    def exists(self) -> bool:
        return self._client is not None

    def update(self, client: EngineClient, progress: Progress) -> None:
        head, body, notes, logged = progress
        if self._client is client:
            if len(notes) > self._sent and client.has_sent(self._id):
                client.send(Follow(self._id, self._take_new(notes), promoted=False))
        elif self._tries < MAX_TRIES:
            self.drop()
            self._client, self._sent, self._tries = client, len(notes), self._tries + 1
            self._id = client.open(self, head, body, bytes(notes), logged, standby=True)

    def _take_new(self, notes: bytearray) -> bytes:
        new, self._sent = bytes(notes[self._sent + 1 :]), len(notes)  # without the comma
        return new

    def promote(self, client: EngineClient, receiver: Receiver, notes: bytearray) -> int | None:
        """Make it the real request, and return its id. None if that engine has no standby."""
        self._tries = 0
        if self._client is not client or not client.has_sent(self._id):
            self.drop()
            return None
        self._client = None
        client.hand_over(self._id, receiver)
        client.send(Follow(self._id, self._take_new(notes), promoted=True), together=True)
        return self._id

    def drop(self) -> None:
        if self._client is not None:
            self._client.cancel(self._id)
            self._client = None

    def hear(self, _: Frame) -> None:
        """All that a standby ever says is that it is declined."""
        self.drop()
        self._tries = MAX_TRIES

    def lost(self) -> None:
        self._client = None


async def keep_up(
    requests: Collection[Followed], shadow: Callable[[], EngineClient | None]
) -> None:
    while True:
        await asyncio.sleep(max(INTERVAL, INTERVAL_PER_REQUEST * len(requests)))
        if (client := shadow()) is not None:
            for request in requests:
                if client.is_behind:
                    break  # the shadow is behind, and gets more at once later
                if (progress := request.progress()) is not None:
                    request.standby.update(client, progress)
