"""The moment after a takeover in which an engine's HTTP server takes every request in again."""

import asyncio
from contextlib import suppress

from shadow_core.in_engine.garbage import put_off_collection

QUIET = 0.02  # with no continued request for this long, the readmission is over
LONGEST_WAIT = 0.15


class Readmission:
    """The server has one thread, and the last stream to come back has the longest pause.

    So the garbage collector waits, and streams that run again send their tokens in larger events.
    """

    def __init__(self) -> None:
        self._over = asyncio.Event()
        self._over.set()
        self._ending: asyncio.TimerHandle | None = None

    def arrive(self) -> None:
        if self._ending is not None:
            self._ending.cancel()
        self._ending = asyncio.get_running_loop().call_later(QUIET, self._over.set)
        self._over.clear()
        put_off_collection()

    async def give_way(self) -> None:
        if not self._over.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(LONGEST_WAIT):
                    await self._over.wait()
