"""A live view of a worker's engines. A keeper's connection closing is the news of its death."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from shadow_core.base.folder import Folder
from shadow_core.protocol import transport
from shadow_core.protocol.transport import Channel, Message

SCAN_INTERVAL = 0.1


async def states(folder: Folder) -> list[Message]:
    """Each engine that answers, oldest first."""

    async def ask(engine: str) -> Message | None:
        with suppress(OSError):
            return await transport.ask(folder.keeper_socket(engine), "status")
        return None

    answers = await asyncio.gather(*map(ask, folder.engine_ids()))
    living = (state for state in answers if state and not state.pop("ended"))
    return sorted(living, key=lambda state: state["started"])


class Roster:
    def __init__(self, folder: Folder, on_change: Callable[[], None]) -> None:
        self._folder, self._on_change = folder, on_change
        self.engines: dict[str, Message] = {}
        self._watched: set[str] = set()

    def with_role(self, role: str) -> list[Message]:
        return [state for state in self.engines.values() if state["role"] == role]

    async def run(self) -> None:
        async with asyncio.TaskGroup() as watches:
            while True:
                for engine in set(self._folder.engine_ids()) - self._watched:
                    self._watched.add(engine)
                    watches.create_task(self._watch(engine))
                await asyncio.sleep(SCAN_INTERVAL)

    async def _watch(self, engine: str) -> None:
        with suppress(OSError), Channel.connect(self._folder.keeper_socket(engine)) as channel:
            channel.send({"op": "watch"})
            while not (state := (await channel.next())[0])["ended"]:
                self.engines[engine] = state
                self._on_change()
        self._watched.discard(engine)
        if self.engines.pop(engine, None):
            self._on_change()
