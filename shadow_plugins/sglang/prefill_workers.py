"""In a decode engine's HTTP server: the prefill workers that its requests name."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import aiohttp
import msgspec
from yarl import URL

from shadow_core.base.logs import log
from shadow_core.base.settings import KEEP_IDLE
from shadow_plugins.sglang.directory import BEAT, ROOMS_LAST, ROUTE, Serving

SUCCESSOR_WITHIN = 5.0  # a new request waits so long for a prefill engine, and then does without
RECENT_ROOMS = 4096
MOST_WORKERS = 1024
_GATHER_FOR = 0.05
_UNREACHABLE = (aiohttp.ClientError, TimeoutError, msgspec.DecodeError)

OnLost = Callable[[str, int], None]


class PrefillWorker:
    def __init__(
        self, session: aiohttp.ClientSession, host: str, port: int, on_lost: OnLost
    ) -> None:
        self._session, self._host, self._port, self._on_lost = session, host, port, on_lost
        self._url = URL.build(scheme="http", host=host.strip("[]"), port=port, path=ROUTE)
        self._serving: Serving | None = None
        self._is_up, self._has_news = asyncio.Event(), asyncio.Event()
        self._recent: deque[int] = deque(maxlen=RECENT_ROOMS)
        self._untold: deque[int] = deque(maxlen=2 * RECENT_ROOMS)

    async def port_for(self, room: int) -> int | None:
        """That of the engine which is to fill this room, or None if there is none."""
        with suppress(TimeoutError):
            async with asyncio.timeout(SUCCESSOR_WITHIN):
                await self._is_up.wait()
            assert self._serving is not None
            self._recent.append(room)
            return self._serving.port
        log.warning("no prefill engine answers at %s, so a prompt is computed here", self._url)
        return None

    def withdraw(self, room: int) -> None:
        self._recent.append(room)
        self._untold.append(room)
        self._has_news.set()

    async def follow(self) -> None:
        """It returns once the worker has been away for long."""
        telling, seen = asyncio.create_task(self._tell()), time.monotonic()
        while (away := time.monotonic() - seen) < ROOMS_LAST:
            with suppress(*_UNREACHABLE):
                await self._watch()
            if self._is_up.is_set():
                self._is_up.clear()
                seen = time.monotonic()
            await asyncio.sleep(0.02 + min(away / 20, BEAT))
        telling.cancel()

    async def _watch(self) -> None:
        while True:
            async with self._session.get(self._url, allow_redirects=False) as reply:
                if reply.status == 200:
                    self._meet(msgspec.json.decode(await reply.content.readline(), type=Serving))
                    while await reply.content.readline():
                        pass
                    return
            self._meet(Serving("one without a shadow", self._port))
            await asyncio.sleep(BEAT / 2)

    def _meet(self, serving: Serving) -> None:
        """A successor is sent again what its predecessor had not answered, transferred or not."""
        if (earlier := self._serving) not in (None, serving):
            assert earlier is not None
            self._on_lost(self._host, earlier.port)
            self._untold.extend(self._recent)
            self._has_news.set()
        self._serving = serving
        self._is_up.set()

    async def _tell(self) -> None:
        while await self._has_news.wait():
            await asyncio.sleep(_GATHER_FOR)
            await self._is_up.wait()
            self._has_news.clear()
            rooms = [*self._untold]
            self._untold.clear()
            try:
                async with self._session.post(self._url, json=rooms, allow_redirects=False):
                    pass
            except _UNREACHABLE:
                self._untold.extend(rooms)
                self._has_news.set()


class PrefillWorkers:
    """`on_lost` is given the bootstrap address of each engine that has been succeeded."""

    def __init__(self, on_lost: OnLost) -> None:
        self._on_lost = on_lost
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_IDLE),
            timeout=aiohttp.ClientTimeout(sock_connect=BEAT, sock_read=3 * BEAT),
        )
        self._known: dict[tuple[str, int], tuple[PrefillWorker, asyncio.Task[None]]] = {}

    def at(self, host: str, port: int) -> PrefillWorker:
        if (host, port) not in self._known:
            if len(self._known) >= MOST_WORKERS:  # which SGLang sends to the client
                raise ValueError(f"requests have named over {MOST_WORKERS} prefill workers")
            worker = PrefillWorker(self._session, host, port, self._on_lost)
            self._known[host, port] = worker, asyncio.create_task(self._follow(host, port))
        return self._known[host, port][0]

    async def _follow(self, host: str, port: int) -> None:
        try:
            await self._known[host, port][0].follow()
        except Exception:  # a client named it, so it must not end the engine
            log.exception("cannot follow the prefill worker at %r", (host, port))
        finally:
            del self._known[host, port]
