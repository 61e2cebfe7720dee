"""Keeping the supervisor, the gateways and the other keepers told of this engine."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from shadow_core.protocol.control import FromWatcher, Leaving, Released, State, Watch
from shadow_core.protocol.history import History
from shadow_core.protocol.records import Record
from shadow_core.protocol.transport import Channel

RESEND_AFTER = 0.1


class Watchers:
    def __init__(
        self,
        state: Callable[[], State],
        history: Callable[[], History],
        on_message: Callable[[Record], None],
    ) -> None:
        self._state, self._history, self._on_message = state, history, on_message
        self._loop = asyncio.get_running_loop()
        self._channels: set[Channel] = set()
        self._behind: set[Channel] = set()
        self._released: dict[Channel, int] = {}  # by each gateway: the last `Leaving` that it met
        self._news = asyncio.Event()

    async def attend(self, channel: Channel, greeting: Watch) -> None:
        self._on_message(greeting)
        self._channels.add(channel)
        if greeting.is_gateway:
            self._released[channel] = -1
        try:
            self._catch_up(channel)
            while True:
                message, _ = await channel.next(FromWatcher)
                if isinstance(message, Released):
                    self._released[channel] = message.serial
                    self._news.set()
                else:
                    self._on_message(message)
        finally:
            self._channels.discard(channel)
            self._released.pop(channel, None)
            self._news.set()

    def announce(self, record: State | History) -> None:
        """Safe on any thread."""
        for channel in list(self._channels):
            self._send(channel, record)

    def _send(self, channel: Channel, record: State | History) -> None:
        try:
            channel.send(record)
        except OSError:  # to hang up on a watcher that is slow would tell it that we had died
            if channel not in self._behind:
                self._behind.add(channel)
                later = self._loop.call_later
                self._loop.call_soon_threadsafe(later, RESEND_AFTER, self._catch_up, channel)

    def _catch_up(self, channel: Channel) -> None:
        self._behind.discard(channel)
        if channel in self._channels:
            self._send(channel, self._history())
            self._send(channel, self._state())

    async def released(self, leaving: Leaving, timeout: float) -> bool:
        """Whether every gateway lets go of the engine in time."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while any(serial != leaving.serial for serial in self._released.values()):
                    self._news.clear()
                    await self._news.wait()
                return True
        return False
