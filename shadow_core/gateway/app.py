"""The gateway as an ASGI application."""

import asyncio

from shadow_core.base import asgi
from shadow_core.base.asgi import Receive, Scope, Send
from shadow_core.base.settings import Listen
from shadow_core.gateway import failures, health, metrics
from shadow_core.gateway.budget import Budget
from shadow_core.gateway.exchange import Exchange
from shadow_core.gateway.outbox import Outbox
from shadow_core.gateway.quarantine import Quarantine
from shadow_core.gateway.switch import Switch
from shadow_core.gateway.websocket import Relay
from shadow_core.protocol.tunnel import RequestHead

_RESERVED = b"x-shadow-"


def _head_of(scope: Scope) -> RequestHead:
    head = RequestHead(**{key: scope[key] for key in RequestHead.__struct_fields__ if key in scope})
    head.headers = [header for header in head.headers if not header[0].startswith(_RESERVED)]
    head.extensions = {name: {} for name in head.extensions if name == "websocket.http.response"}
    return head


class Gateway:
    def __init__(self, switch: Switch, listen: Listen) -> None:
        self._switch, self._listen = switch, listen
        self.quarantine, self._budget = Quarantine(switch), Budget()
        self.exchanges: set[Exchange] = set()
        self._metrics = metrics.Metrics(switch, self.quarantine, self.exchanges)
        self._health = health.Health(switch)
        self._open_requests = 0

    @property
    def engine_settings(self) -> Listen:
        """A joined worker's gateway learns them from the engines."""
        return self._switch.state.listen if self._switch.state else self._listen

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        head = _head_of(scope)
        route = asgi.route_of(head.path, self.engine_settings.root_path)
        if (head.type, head.method) == ("http", "GET") and route in metrics.ROUTES:
            return await self._metrics.serve(head, send)
        if (head.type, head.method) == ("http", "GET") and route in health.ROUTES:
            return await self._health.serve(head, route, send)
        request: Exchange | Relay
        if head.type == "http":
            outbox = Outbox(scope, send)
            request = Exchange(head, outbox, self._switch, self.quarantine, self._budget)
            self.exchanges.add(request)
        else:
            request = Relay(head, self._switch)
        if self._switch.draining:
            request.fail(failures.unavailable("the worker is stopping"))
        self._open_requests += 1
        try:
            return await request.run(receive, send)
        finally:
            self._open_requests -= 1
            if isinstance(request, Exchange):
                self.exchanges.remove(request)

    async def idle(self) -> None:
        while self._open_requests:
            await asyncio.sleep(0.01)
