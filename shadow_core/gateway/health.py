"""The health routes. A probe is never held: its timeout would restart a worker that is mending."""

import asyncio
from contextlib import suppress

from shadow_core.base import asgi
from shadow_core.gateway.switch import Switch, Upstream
from shadow_core.protocol.engine_client import Response
from shadow_core.protocol.tunnel import RequestHead

# How long each waits for an engine's own answer. The kubelet allows a second, and a hang is the
# keeper's to judge. Whoever asks for SGLang's second route wants to see a token made.
ROUTES = {"/health": 0.5, "/health_generate": None}
MAX_UNANSWERED = 256


class Health:
    def __init__(self, switch: Switch) -> None:
        self._switch = switch
        self._unanswered: set[asyncio.Task[Response | None]] = set()
        self._unwell: Upstream | None = None  # its last answer was a 5xx, so we do not speak for it

    async def serve(self, head: RequestHead, route: str, send: asgi.Send) -> None:
        theirs, upstream = None, self._switch.ready()
        if upstream is not None and self._switch.outage() is None:
            patience = None if upstream is self._unwell else ROUTES[route]
            if patience is None or len(self._unanswered) < MAX_UNANSWERED:
                # A late probe runs on, since its verdict counts for the next.
                asking = asyncio.create_task(self._ask(upstream, head))
                self._unanswered.add(asking)
                asking.add_done_callback(self._unanswered.discard)
                with suppress(TimeoutError):
                    theirs = await asyncio.wait_for(asyncio.shield(asking), patience)
        if failure := self._switch.outage():
            await failure.respond(send)
        elif theirs is None:
            await asgi.respond(send, 200, [], b"")
        else:
            await send(asgi.start(theirs.status, theirs.headers))
            await send(asgi.body(theirs.body, more=False))

    async def _ask(self, upstream: Upstream, head: RequestHead) -> Response | None:
        """None if the engine ended first, which begins a takeover."""
        try:
            response = await upstream.client.fetch(head)
        except ConnectionError:
            return None
        self._unwell = upstream if response.status >= 500 else None
        return response
