"""The locks that engines wait for: one to serve, one to start."""

import asyncio
import fcntl
import os
import threading
import time
from collections.abc import Awaitable
from pathlib import Path


class Lock:
    """A flock on a folder, which unlike a lock file cannot be replaced while it is in use."""

    def __init__(self, folder: Path) -> None:
        self._fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        self._taken: asyncio.Future[float] | None = None
        self._given_up = False
        self.is_held = False

    def try_take(self) -> bool:
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        self.is_held = True
        return True

    def take(self) -> Awaitable[float]:
        """Wait on a thread, with no polling. Gives the moment at which the lock came."""
        if self._taken is None:
            loop = asyncio.get_running_loop()
            taken = self._taken = loop.create_future()

            def wait() -> None:
                fcntl.flock(self._fd, fcntl.LOCK_EX)
                self.is_held = True
                if self._given_up:
                    return self.give_up()
                loop.call_soon_threadsafe(taken.set_result, time.monotonic())
                return None

            threading.Thread(target=wait, daemon=True).start()
        return asyncio.shield(self._taken)

    def give_up(self) -> None:
        """Free the lock for good, also if a wait for it is still under way."""
        self._given_up, self.is_held = True, False
        fcntl.flock(self._fd, fcntl.LOCK_UN)
