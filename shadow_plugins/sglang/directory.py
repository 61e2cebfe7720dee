"""A prefill worker's public bootstrap port.

Each engine has SGLang's own bootstrap server on a port of its own, so that to a decode engine a
successor is simply another peer. The public port says which engine serves. It opens only once the
earlier ones are wholly gone, so a decode engine that finds a new one there knows that nothing more
will be written to the pages that it gave the last.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec
from aiohttp import web

from shadow_core.base import listener
from shadow_core.base.settings import Listen

ROUTE = "/shadow-engine/v1"
BEAT = 2.0
MOST_ROOMS, ROOMS_LAST = 65_536, 600.0  # that are remembered as withdrawn, and for how long


class Serving(msgspec.Struct, frozen=True):
    """The first line of `GET ROUTE`. Empty lines follow for as long as the engine lives."""

    engine: str
    port: int


class Directory:
    """`POST ROUTE` withdraws a list of rooms: their decode engine wants no transfer."""

    def __init__(self, serving: Serving) -> None:
        self.is_open = asyncio.Event()
        self._serving, self._away_until = serving, 0.0
        self._withdrawn: OrderedDict[int, float] = OrderedDict()  # each with its expiry
        self._awaited: dict[int, asyncio.Future[None]] = {}

    async def open(self, address: Listen, away_for: float) -> None:
        """A stock decode engine forgets a dead peer only when its heartbeats fail."""
        self._away_until = time.monotonic() + away_for
        app = web.Application()
        app.add_routes([web.get(ROUTE, self._watch), web.post(ROUTE, self._withdraw)])
        app.add_routes([web.route("*", "/{rest:.*}", self._refer)])
        await (runner := web.AppRunner(app, access_log=None)).setup()
        await web.SockSite(runner, listener.bind(address)).start()
        self.is_open.set()

    @contextmanager
    def withdrawal_of(self, room: int) -> Iterator[asyncio.Future[None]]:
        withdrawn = self._awaited[room] = asyncio.get_running_loop().create_future()
        if self._withdrawn.pop(room, 0) > time.monotonic():
            withdrawn.set_result(None)
        try:
            yield withdrawn
        finally:
            if self._awaited.get(room) is withdrawn:
                del self._awaited[room]

    async def _watch(self, request: web.Request) -> web.StreamResponse:
        with suppress(ConnectionError):
            await (response := web.StreamResponse()).prepare(request)
            await response.write(msgspec.json.encode(self._serving))
            while True:
                await response.write(b"\n")
                await asyncio.sleep(BEAT)
        return response

    async def _withdraw(self, request: web.Request) -> web.Response:
        try:
            rooms = msgspec.json.decode(await request.read(), type=list[int])
        except msgspec.DecodeError as error:
            raise web.HTTPBadRequest(text=f"expected a list of rooms: {error}") from None
        for room in rooms:
            if (withdrawn := self._awaited.get(room)) is None:
                self._withdrawn[room] = time.monotonic() + ROOMS_LAST
                self._withdrawn.move_to_end(room)
            elif not withdrawn.done():
                withdrawn.set_result(None)
        while len(self._withdrawn) > MOST_ROOMS:
            self._withdrawn.popitem(last=False)
        return web.Response()

    async def _refer(self, request: web.Request) -> web.Response:
        if time.monotonic() < self._away_until:
            raise web.HTTPServiceUnavailable(text="another engine has just taken over")
        raise web.HTTPTemporaryRedirect(request.url.with_port(self._serving.port))
