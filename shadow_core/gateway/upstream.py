"""Which engine gets requests, and the wait when none does."""

import asyncio
import heapq
import itertools
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from shadow_core.base.folder import Folder
from shadow_core.monitoring.roster import Roster
from shadow_core.protocol import engine_http

MAX_HELD = 8192
# Held requests are let go a few at a time, each when an earlier one has begun its answer or has
# had PACE seconds. Let go at once, all would wait for the engine to parse the last of them.
# The first goes alone, so that a client with no answer yet gets into the engine's first step.
WINDOW = 4
PACE = 0.01


class Unavailable(Exception):
    """No engine can take the request in time."""


class EngineLost(Exception):
    pass


class Upstream:
    """One engine, from its promotion to its death."""

    def __init__(self, folder: Folder, engine: str) -> None:
        self.engine = engine
        self.session = engine_http.session(folder, engine)
        self.lost = asyncio.Event()
        self.planned = False  # it has said that it will hand over
        self._attempts: set[asyncio.Timeout] = set()

    @asynccontextmanager
    async def attempt(self) -> AsyncIterator[None]:
        """A scope that ends as soon as the engine does, long before its sockets close."""
        if self.lost.is_set():
            raise EngineLost
        try:
            async with asyncio.timeout(None) as scope:
                self._attempts.add(scope)
                try:
                    yield
                finally:
                    self._attempts.discard(scope)
        except TimeoutError:
            raise EngineLost from None

    def lose(self) -> None:
        self.lost.set()
        for scope in self._attempts:
            scope.reschedule(-math.inf)


class Switch:
    def __init__(self, folder: Folder, hold_timeout: float, only: str | None) -> None:
        """`only` ties the switch to one engine, whose end is then final."""
        self._folder, self._hold_timeout, self._only = folder, hold_timeout, only
        self.roster = Roster(folder, self._update)
        self.active: Upstream | None = None
        self._held: list[tuple[tuple[bool, int], int, asyncio.Future[Upstream]]] = []
        self.holding = 0
        self._order = itertools.count()
        self._narrow()
        self._open = asyncio.Event()
        self._work = asyncio.Event()
        self._closed = False
        self._closers: set[asyncio.Task[None]] = set()

    def _narrow(self) -> None:
        self._window, self._widen_by = asyncio.Semaphore(), WINDOW

    async def run(self) -> None:
        await asyncio.gather(self.roster.run(), self._let_go())

    def close(self) -> None:
        """No engine will come."""
        self._closed = True
        if self.active is not None:
            self.active.lose()
        for *_, waiter in self._held:
            if not waiter.done():
                waiter.set_exception(Unavailable("the worker is stopping"))

    def ready(self) -> Upstream | None:
        """The engine to use at once, if no request is waiting ahead."""
        return self.active if self._open.is_set() and not self._closed else None

    async def hold(self, resumed: bool, size: int, timeout: float | None = None) -> Upstream:
        """Wait for an engine. Requests that have seen nothing go first, the smallest first.

        The caller must call `next` soon after.
        """
        if self._closed or (self.active is None and not self._folder.history.exists()):
            raise Unavailable("the worker is starting" if not self._closed else "it is stopping")
        if self.holding >= MAX_HELD:
            raise Unavailable(f"no engine is serving, and {MAX_HELD} requests are already held")
        waiter: asyncio.Future[Upstream] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._held, ((resumed, size), next(self._order), waiter))
        self.holding += 1
        self._work.set()
        timeout = timeout or self._hold_timeout
        try:
            async with asyncio.timeout(timeout):
                return await waiter
        except TimeoutError:
            raise Unavailable(f"no engine has served for {timeout:g} s") from None
        finally:
            self.holding -= 1
            if len(self._held) > 2 * self.holding + 64:  # those that gave up
                self._held = sorted(entry for entry in self._held if not entry[2].done())

    def next(self) -> None:
        """A request that was let go has begun its answer."""
        if self._window.locked():
            for _ in range(self._widen_by):
                self._window.release()
            self._widen_by = 1

    async def _let_go(self) -> None:
        while True:
            await self._work.wait()
            await self._open.wait()
            with suppress(TimeoutError):
                async with asyncio.timeout(PACE):
                    await self._window.acquire()
            while self._held and self._open.is_set() and self.active is not None:
                if not (waiter := heapq.heappop(self._held)[2]).done():
                    waiter.set_result(self.active)
                    break
            if not self._held:
                self._work.clear()
                self._narrow()

    def _update(self) -> None:
        states = [s for s in self.roster.with_role("active") if self._only in (None, s["id"])]
        # A keeper that was killed may look alive for a moment after its successor has spoken.
        state = max(states, key=lambda state: state["since"], default=None)
        if self.active is not None and (state is None or state["id"] != self.active.engine):
            self.active.lose()
            closer = asyncio.create_task(self._dispose(self.active))
            self._closers.add(closer)
            closer.add_done_callback(self._closers.discard)
            self.active = None
        if state is not None:
            self.active = self.active or Upstream(self._folder, state["id"])
            self.active.planned = state["closing"]
        if state is None or state["closing"]:
            self._open.clear()
        else:
            self._open.set()

    @staticmethod
    async def _dispose(upstream: Upstream) -> None:
        await asyncio.sleep(1)  # not during the takeover
        await upstream.session.close()
