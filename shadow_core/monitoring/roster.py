"""A live view of a worker's engines. A keeper's connection closing is the news of its death."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from shadow_core.base.folder import Folder
from shadow_core.base.logs import log
from shadow_core.protocol import records, transport
from shadow_core.protocol.control import (
    EngineStatus,
    FromWatcher,
    GetEngineStatus,
    Role,
    State,
    Watch,
)
from shadow_core.protocol.history import History
from shadow_core.protocol.records import BadRecord, Record
from shadow_core.protocol.transport import Channel

SCAN_INTERVAL = 0.1
PARKED_SCAN_INTERVAL = 0.5


async def statuses(folder: Folder) -> list[EngineStatus]:
    """Each engine that answers, oldest first."""

    async def ask(engine: str) -> EngineStatus | None:
        with suppress(OSError):
            return await transport.ask(folder.keeper_socket(engine), GetEngineStatus())
        return None

    answers = await asyncio.gather(*map(ask, folder.engine_ids()))
    living = (status for status in answers if status and not status.state.ended)
    return sorted(living, key=lambda status: status.state.started)


def saved_history(folder: Folder) -> History:
    return records.load(folder.history, History) or History()


class Roster:
    """`on_state` gets each new state, and last of all one that has `ended`."""

    def __init__(
        self,
        folder: Folder,
        on_state: Callable[[State], None],
        greeting: Watch | None = None,
        but: str | None = None,
    ) -> None:
        self._folder, self._on_state, self._greeting = folder, on_state, greeting or Watch()
        self._loop = asyncio.get_running_loop()
        self._channels: dict[str, Channel] = {}
        self._ignored = {but}
        self.engines: dict[str, State] = {}
        self.history = saved_history(folder)

    def with_role(self, role: Role) -> list[State]:
        return [state for state in self.engines.values() if state.role == role]

    def tell(self, engine: str, record: FromWatcher) -> None:
        with suppress(KeyError, OSError):
            self._channels[engine].send(record)

    async def meet(self) -> None:
        """Hear from the engines that are there now, unless they are slow to answer."""
        self._scan()
        for _ in range(200):
            if self._channels.keys() <= self.engines.keys():
                return
            await asyncio.sleep(0.005)

    async def run(self, interval: float = SCAN_INTERVAL) -> None:
        while True:
            self._scan()
            await asyncio.sleep(interval)

    def catch_up(self) -> None:
        """Read all that has been sent so far."""
        for engine in list(self._channels):
            self._read(engine)

    def _scan(self) -> None:
        for engine in set(self._folder.engine_ids()) - self._channels.keys() - self._ignored:
            with suppress(OSError):  # not listening yet or any more, or we lack a descriptor
                channel = Channel.connect(self._folder.keeper_socket(engine))
                self._channels[engine] = channel
                self._loop.add_reader(channel.fileno(), self._read, engine)
                channel.send(self._greeting)

    def _read(self, engine: str) -> None:
        while engine in self._channels and self._channels[engine].is_readable():
            try:
                record: Record = self._channels[engine].receive(State, History)[0]
            except BadRecord as error:
                log.error("%s is ignored: %s", engine, error)
                self._ignored.add(engine)
                self._drop(engine)
            except ConnectionError:
                self._drop(engine)
            except OSError as error:  # our own trouble, and no sign of the engine's
                log.warning("missed a message from %s: %s", engine, error)
                return
            else:
                self._hear(record)

    def _hear(self, record: Record) -> None:
        if isinstance(record, History):
            self.history = max(self.history, record, key=lambda history: history.revision)
        elif isinstance(record, State):
            known = self.engines.pop(record.id, None)
            if not record.ended:
                self.engines[record.id] = record
            if known or not record.ended:
                self._on_state(record)

    def _drop(self, engine: str) -> None:
        with self._channels.pop(engine) as channel:
            self._loop.remove_reader(channel.fileno())
        if state := self.engines.get(engine):
            self._hear(replace(state, ended=True))
