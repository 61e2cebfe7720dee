"""How clients reach the active engine: through the worker's gateway, or else its own port."""

import asyncio
from collections.abc import Callable

from shadow_core.base import listener
from shadow_core.base.errors import ShadowError
from shadow_core.base.folder import Folder
from shadow_core.base.settings import Listen, Spec
from shadow_core.keeper.registration import Registration, own_url
from shadow_core.monitoring import roster, sidecar
from shadow_core.protocol import records
from shadow_core.protocol.control import GatewayAddress


class PublicAddress:
    def __init__(self, folder: Folder, spec: Spec) -> None:
        self._folder, self._spec = folder, spec
        self._gateway = None if spec.options.join else spec.listen
        self._private: sidecar.Sidecar | None = None
        self._registration: Registration | None = None
        self._withdrawn = False

    @property
    def is_own(self) -> bool:
        return self._find_gateway() is None

    def private_gateway_pid(self) -> int | None:
        return None if self._private is None else self._private.current.pid

    def gateway_is_at(self, listen: Listen) -> None:
        self._gateway = listen

    def _find_gateway(self) -> Listen | None:
        if not self._gateway and (
            saved := records.load(self._folder.gateway_record, GatewayAddress)
        ):
            return saved.listen
        return self._gateway

    async def prepare(self, engine: str) -> None:
        """Refuse now a port that we could not open on promotion. Two engines may share one."""
        if not self.is_own:
            return
        try:
            listener.close(await listener.bind_soon(self._spec.listen, 1))
        except ShadowError:
            peers = {status.state.listen.url() for status in await roster.statuses(self._folder)}
            if self.is_own and self._spec.listen.url() not in peers:
                raise
        self._private = sidecar.private_gateway(self._spec, engine)

    async def watch_private_gateway(self) -> None:
        """Raises if it cannot run, and stops it once the worker has a gateway."""
        while self._private is not None and self.is_own:
            if (await asyncio.wait([self._private.failed], timeout=0.25))[0]:
                self._private.failed.result()
        if self._private is not None:
            await self._private.stop(drain_for=self._spec.options.hold_timeout)

    async def register(self, stale: set[str], on_url: Callable[[str], None]) -> None:
        """Keep the routers told. `stale` has the addresses that earlier engines gave them."""
        options = self._spec.options
        while options.router:
            gateway = self._find_gateway()
            url = options.advertise or await own_url(
                gateway or self._spec.listen, options.router[0]
            )
            if self._withdrawn:
                return
            if self._registration is not None:
                self._registration.cancel()
            on_url(url)
            self._registration = Registration(options.router, url, stale, self._spec.api_key)
            if gateway is not None:
                return
            while self.is_own:
                await asyncio.sleep(0.25)
            stale = {url}

    async def withdraw(self) -> None:
        self._withdrawn = True
        if self._registration is not None:
            await self._registration.withdraw()

    async def close(self) -> None:
        """The engine has ended. Its private gateway still has the last bytes to deliver."""
        if self._registration is not None:
            self._registration.cancel()
        if self._private is not None:
            await self._private.stop(drain_for=self._spec.drain_timeout)
