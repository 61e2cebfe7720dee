"""How clients reach the active engine: through the worker's gateway, or else its own port."""

import asyncio

from shadow_core.base import listener
from shadow_core.base.errors import ShadowError
from shadow_core.base.folder import Folder, read_json
from shadow_core.base.logs import log
from shadow_core.base.settings import Listen, Spec
from shadow_core.gateway.server import Gateway
from shadow_core.keeper.fence import Term
from shadow_core.keeper.registration import Registration, own_url
from shadow_core.monitoring import roster


class PublicAddress:
    def __init__(self, folder: Folder, engine: str, spec: Spec) -> None:
        self._folder, self._engine, self._spec = folder, engine, spec
        self._own: Gateway | None = None
        self._registration: Registration | None = None

    @property
    def is_own(self) -> bool:
        return self._own is not None

    def _gateway(self) -> Listen | None:
        record = read_json(self._folder.gateway_record)
        return Listen(**record) if record else None

    async def check(self) -> None:
        """Refuse now a port that we could not open on promotion. Two engines may share one."""
        if self._gateway() is not None:
            return
        listen = self._spec.listen
        listener.tls_context(listen)
        try:
            listener.close(await listener.bind_soon(listen, 1))
        except ShadowError:
            peers = {state["address"] for state in await roster.states(self._folder)}
            if self._gateway() is None and listen.url() not in peers:
                raise

    async def open(self, term: Term, earlier: list[Term]) -> None:
        """Runs for as long as the engine is active."""
        stale = {other.url for other in earlier}
        if (gateway := self._gateway()) is None:
            self._own = Gateway(self._folder, self._spec.options.hold_timeout, self._engine)
            await self._own.start(await listener.bind_soon(self._spec.listen, 5), self._spec.listen)
            log.info("the worker has no gateway, so this engine serves %s", self._spec.listen.url())
            await self._register(term, self._spec.listen, stale)
            while (gateway := self._gateway()) is None:
                await asyncio.sleep(0.25)
            self._own.stop_accepting()
            self._own, stale = None, {term.url}
        await self._register(term, gateway, stale)

    async def _register(self, term: Term, listen: Listen, stale: set[str | None]) -> None:
        options = self._spec.options
        if not options.router:
            return
        if self._registration is not None:
            self._registration.cancel()
        term.url = options.advertise or await own_url(listen, options.router[0])
        term.save()
        self._registration = Registration(options.router, term.url, filter(None, stale))

    async def withdraw(self) -> None:
        if self._registration is not None:
            await self._registration.withdraw()

    async def close(self) -> None:
        if self._registration is not None:
            self._registration.cancel()
        if self._own is not None:
            self._own.stop_accepting()
            await self._own.abandon()
