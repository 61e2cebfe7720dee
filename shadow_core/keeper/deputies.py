"""A keeper's lines to its deputies, through which their processes seem to be its own."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from shadow_core.base.errors import ShadowError, TransientError
from shadow_core.base.peers import Peers
from shadow_core.keeper.crew import Member
from shadow_core.monitoring.heartbeat import Mirror
from shadow_core.protocol import hosts, records
from shadow_core.protocol.engine import EngineRequest, EngineSettings, Event
from shadow_core.protocol.history import Ending
from shadow_core.protocol.records import Answer, Record
from shadow_core.protocol.transport import Channel

ATTEND_WITHIN = 60.0


class Deputies:
    """With one host there are none."""

    def __init__(
        self,
        peers: Peers | None,
        settings: EngineSettings,
        on_message: Callable[[Member, Record], None],
        end: Callable[[Ending], None],
    ) -> None:
        self._settings, self._on_message, self._end = settings, on_message, end
        self._vacant = set(range(peers.share.total)) - peers.share.places if peers else set()
        self._channels: list[Channel] = []
        self._members: dict[tuple[int, int], Member] = {}  # by host and process
        self._is_over = False
        self.pulses: dict[int, hosts.Pulse] = {}

    def members(self) -> list[Member]:
        return [self._members[key] for key in sorted(self._members)]

    async def wait_for_all(self) -> None:
        deadline = time.monotonic() + ATTEND_WITHIN
        while self._vacant:
            if time.monotonic() > deadline:
                raise TransientError(f"host {min(self._vacant)} did not start its part")
            await asyncio.sleep(0.05)

    def dismiss(self, reason: str) -> None:
        """Safe on any thread."""
        self._is_over = True
        for channel in self._channels:
            with suppress(OSError):
                channel.send(hosts.End(reason))

    async def attend(self, channel: Channel, greeting: hosts.Attend) -> None:
        host, places = greeting.share.first, greeting.share.places
        if self._is_over or not places <= self._vacant:
            raise ShadowError(f"{self._settings.engine} needs nothing of host {host}")
        self._vacant -= places
        self._channels.append(channel)
        ending = Ending("killed", "its part of the engine is gone")
        try:
            channel.send(hosts.Welcome(self._settings))
            while not isinstance(message := (await channel.next(hosts.FromDeputy))[0], hosts.Ended):
                self._hear(channel, host, message)
            ending = message.ending
        finally:  # a quiet device there says nothing of those here
            reason = f"on host {host}, {ending.reason}"
            self._end(replace(ending, reason=reason, at=time.monotonic(), is_quiet=False))

    def _hear(self, channel: Channel, host: int, message: hosts.FromDeputy) -> None:
        if isinstance(message, hosts.Up):
            record: Record = records.decode(message.record, Event, EngineRequest, Answer)
            self._on_message(self._member(channel, host, message.pid), record)
        elif isinstance(message, hosts.Pulse):
            self.pulses[host] = message
            for pid, reading in message.heartbeats.items():
                mirror = self._member(channel, host, int(pid)).heartbeat
                assert isinstance(mirror, Mirror)
                mirror.follow(reading, message.at)

    def _member(self, channel: Channel, host: int, pid: int) -> Member:
        def send(record: Record) -> None:
            channel.send(hosts.Down(pid, records.encode(record).decode()))

        if (host, pid) not in self._members:
            self._members[host, pid] = Member(pid=pid, send=send, heartbeat=Mirror(), host=host)
        return self._members[host, pid]
