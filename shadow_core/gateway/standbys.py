"""Keeping the shadow up to date with each answer, so that a takeover has little to replay."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

from shadow_core.protocol.engine_client import EngineClient, Receiver
from shadow_core.protocol.tunnel import CaughtUp, Follow, Frame, RequestHead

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
        self._has_caught_up = False

    @property
    def exists(self) -> bool:
        return self._client is not None

    def is_replaying_on(self, client: EngineClient) -> bool:
        return self._client is client and not self._has_caught_up

    def update(self, client: EngineClient, progress: Progress) -> None:
        head, body, notes, logged = progress
        if self._client is client:
            if len(notes) > self._sent and client.has_sent(self._id):
                client.send(Follow(self._id, self._take_new(notes), promoted=False))
        elif self._tries < MAX_TRIES:
            self.drop()
            self._client, self._sent, self._tries = client, len(notes), self._tries + 1
            self._has_caught_up = False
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

    def hear(self, frame: Frame) -> None:
        if type(frame) is CaughtUp:
            self._has_caught_up = True
        else:  # it is declined
            self.drop()
            self._tries = MAX_TRIES

    def lost(self) -> None:
        self._client = None


class Standbys:
    def __init__(
        self, requests: Collection[Followed], follower: Callable[[], EngineClient | None]
    ) -> None:
        self._requests, self._follower = requests, follower
        self._client: EngineClient | None = None
        self._backlog: set[Followed] = set()  # of those that were open when that one parked

    @property
    def have_caught_up(self) -> bool:
        client = self._follower()
        return client is None or (client is self._client and not self._backlog)

    async def keep_up(self) -> None:
        while True:
            await asyncio.sleep(max(INTERVAL, INTERVAL_PER_REQUEST * len(self._requests)))
            if (client := self._follower()) is not self._client:
                self._client, self._backlog = client, {*self._requests} if client else set()
            if client is not None and self._update_all(client):
                self._backlog = {r for r in self._backlog if r.standby.is_replaying_on(client)}

    def _update_all(self, client: EngineClient) -> bool:
        for request in self._requests:
            if client.is_behind:
                return False  # the shadow gets more at once later
            if (progress := request.progress()) is not None:
                request.standby.update(client, progress)
        return True
