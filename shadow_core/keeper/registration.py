"""Keeping a worker registered with sglang-router and vllm-router."""

import asyncio
import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from shadow_core.base.logs import log
from shadow_core.base.processes import background
from shadow_core.base.settings import KEEP_IDLE, Listen

KEY_VARIABLE = "SHADOW_ROUTER_API_KEY"
CHECK_INTERVAL = 2.0
WITHDRAW_TIMEOUT = 3.0


class RouterError(Exception):
    pass


async def own_url(listen: Listen, router: str) -> str:
    """The worker's address. For 'all interfaces' it is that of the one that leads to the router."""
    loop = asyncio.get_running_loop()
    family = socket.AF_UNSPEC if ":" in listen.host else socket.AF_INET
    try:
        found = await loop.getaddrinfo(urlsplit(router).hostname, 80, family=family)
        with socket.socket(found[0][0], socket.SOCK_DGRAM) as route:
            route.connect(found[0][4])  # this sends nothing
            return listen.url(route.getsockname()[0])
    except OSError:  # the router's name does not exist yet
        with suppress(OSError):
            found = await loop.getaddrinfo(socket.gethostname(), 80, family=family)
            return listen.url(str(found[0][4][0]))
    return listen.url(socket.gethostname())


class Router:
    """Both routers list workers alike. Only vllm-router has /add_worker and /remove_worker."""

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self.url = session, url

    async def _call(self, method: str, route: str, **options: Any) -> Any:
        """The reply's JSON, or None if the router has no such route."""
        url = self.url + route
        async with self._session.request(method, url, allow_redirects=False, **options) as reply:
            if reply.status == 404:
                return None
            if reply.status >= 300:  # the body is not shown: it might repeat our credentials
                hint = f"; check {KEY_VARIABLE}" if reply.status in (401, 403) else ""
                raise RouterError(f"{method} {route} answered {reply.status}{hint}")
            return await reply.json() if reply.content_type == "application/json" else {}

    async def workers(self) -> dict[str, Any]:
        listing = await self._call("GET", "/workers")
        try:
            return {worker["url"].rstrip("/"): worker for worker in listing["workers"]}
        except (LookupError, TypeError, AttributeError):
            raise RouterError("it does not list workers as either router does") from None

    async def add(self, url: str, api_key: str | None) -> None:
        """sglang-router calls a worker with the key that it was added with, not the client's."""
        if await self._call("POST", "/add_worker", params={"url": url}) is None:
            await self._call("POST", "/workers", json={"url": url, "api_key": api_key})

    async def remove(self, worker: Any) -> None:
        if await self._call("POST", "/remove_worker", params={"url": worker["url"]}) is None:
            await self._call("DELETE", f"/workers/{worker['id']}")


class Registration:
    """Works in the background, so that no router can delay a takeover."""

    def __init__(
        self, routers: Iterable[str], url: str, stale: Iterable[str], api_key: str | None
    ) -> None:
        key = os.environ.get(KEY_VARIABLE, "").strip()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(keepalive_timeout=KEEP_IDLE),
            headers={"Authorization": f"Bearer {key}"} if key else None,
            timeout=aiohttp.ClientTimeout(total=10),
        )
        self._api_key = api_key
        self._withdrawal: asyncio.Future[Any] | None = None
        self._url, stale = url, set(stale) - {url}
        self._routers = [Router(self._session, router) for router in dict.fromkeys(routers)]
        self._tasks = [background(self._keep(r, set(stale))) for r in self._routers]

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def withdraw(self) -> None:
        self.cancel()

        async def leave(router: Router) -> None:
            try:
                async with asyncio.timeout(WITHDRAW_TIMEOUT):
                    if worker := (await router.workers()).get(self._url):
                        await router.remove(worker)
                        log.info("withdrew %s from %s", self._url, router.url)
            except Exception as error:  # nothing that a router says may end an engine
                log.warning("could not withdraw from %s: %s", router.url, _describe(error))

        self._withdrawal = self._withdrawal or asyncio.gather(*map(leave, self._routers))
        await asyncio.shield(self._withdrawal)

    async def _keep(self, router: Router, stale: set[str]) -> None:
        said, misses = "", 0
        while True:
            try:
                misses = 0 if await self._ensure(router, stale, misses) else misses + 1
                if misses > 5:
                    raise RouterError("it accepts the worker but does not list it as healthy")
                news = said if misses else f"registered {self._url} with {router.url}"
                report = log.info
            except Exception as error:  # nothing that a router says may end an engine
                news = f"not registered with {router.url}, and trying on: {_describe(error)}"
                report = log.warning
            if news != said:
                report("%s", said := news)
            await asyncio.sleep(CHECK_INTERVAL / (4 if misses == 1 else 1))

    async def _ensure(self, router: Router, stale: set[str], misses: int) -> bool:
        workers = await router.workers()
        ours = workers.get(self._url)
        if ours is None:
            await router.add(self._url, self._api_key)
        elif not ours.get("is_healthy", True) and misses % 5 == 2:
            await router.remove(ours)  # adding it afresh beats two checks a minute apart
        for url in stale & workers.keys():
            await router.remove(workers[url])
        stale.clear()
        return ours is not None and bool(ours.get("is_healthy", True))


def _describe(error: Exception) -> str:
    """Only texts that cannot hold a request's headers."""
    safe = isinstance(error, RouterError | aiohttp.ClientConnectorError)
    return str(error) if safe else type(error).__name__
