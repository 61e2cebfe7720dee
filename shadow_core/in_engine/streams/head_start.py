"""At a takeover, short requests that have no answer yet reach the scheduler before the standbys.

Otherwise they would just miss the standbys' first step, which is long, and wait for its end. A
long prompt would hold the standbys up for several steps.
"""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar

from shadow_core.protocol.tunnel import Follow, Frame

LONGEST = 0.012
LARGEST_BODY = 4096

# A plugin calls it once the present request is on its way to the scheduler.
reached_engine: ContextVar[Callable[[], None]] = ContextVar("reached_engine", default=lambda: None)


class HeadStart:
    def __init__(self) -> None:
        self._running: set[object] = set()
        self._delayed: list[tuple[Frame, Callable[[Frame], None]]] = []
        self._ids: set[int] = set()

    def begin(self, request: object) -> None:
        self._running.add(request)

    def finish(self, request: object) -> None:
        self._running.discard(request)
        if self._delayed and not self._running:
            asyncio.get_running_loop().call_soon(self._end)

    def delays(self, frame: Frame, pass_on: Callable[[Frame], None]) -> bool:
        promotes = type(frame) is Follow and frame.promoted
        if not (frame.id in self._ids or (promotes and self._running)):
            return False
        if not self._delayed:
            asyncio.get_running_loop().call_later(LONGEST, self._end)
        self._ids.add(frame.id)
        self._delayed.append((frame, pass_on))
        return True

    def _end(self) -> None:
        delayed, self._delayed = self._delayed, []
        self._ids.clear()
        self._running.clear()
        for frame, pass_on in delayed:
            pass_on(frame)
