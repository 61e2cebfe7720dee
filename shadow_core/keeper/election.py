"""The locks that engines wait for: one to serve, one to start."""

import asyncio
import fcntl
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


async def in_thread(wait: Callable[[], T]) -> T:
    """Run a wait that may never end, on a thread that need not be joined."""
    loop = asyncio.get_running_loop()
    result: asyncio.Future[T] = loop.create_future()

    def run() -> None:
        try:
            loop.call_soon_threadsafe(result.set_result, wait())
        except Exception as error:
            loop.call_soon_threadsafe(result.set_exception, error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.shield(result)


class Lock:
    """A flock on a folder, which unlike a lock file cannot be replaced while it is in use."""

    def __init__(self, folder: Path) -> None:
        self._fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        self._given_up = False

    def try_take(self) -> bool:
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def take(self) -> None:
        """Block, with no polling."""
        fcntl.flock(self._fd, fcntl.LOCK_EX)
        if self._given_up:
            self.give_up()

    def give_up(self) -> None:
        """Free the lock for good, also if a wait for it is still under way."""
        self._given_up = True
        fcntl.flock(self._fd, fcntl.LOCK_UN)
