"""WebSockets are relayed. Their state is the engine's, so a takeover closes them."""

import asyncio

import aiohttp
from aiohttp import web

from shadow_core.gateway.exchange import MAX_BODY, Failure, engine_request
from shadow_core.gateway.upstream import EngineLost, Upstream

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


async def _pump(source: Socket, target: Socket) -> None:
    async for message in source:
        if message.type == aiohttp.WSMsgType.TEXT:
            await target.send_str(message.data)
        elif message.type == aiohttp.WSMsgType.BINARY:
            await target.send_bytes(message.data)
    broken = source.close_code in (None, 0, aiohttp.WSCloseCode.ABNORMAL_CLOSURE)
    await target.close(
        code=aiohttp.WSCloseCode.SERVICE_RESTART if broken else source.close_code or 0
    )


async def relay(request: web.BaseRequest, upstream: Upstream) -> web.StreamResponse:
    url, headers = engine_request(request)
    offered = headers.get("Sec-WebSocket-Protocol", "").replace(",", " ").split()
    for name in [name for name in headers if name.lower().startswith("sec-websocket-")]:
        headers.popall(name, None)
    outer: web.WebSocketResponse | None = None
    try:
        async with (
            upstream.attempt(),
            upstream.session.ws_connect(
                url, headers=headers, protocols=offered, max_msg_size=MAX_BODY
            ) as inner,
        ):
            chosen = [inner.protocol] if inner.protocol else []
            outer = web.WebSocketResponse(protocols=chosen, max_msg_size=MAX_BODY)
            await outer.prepare(request)
            await asyncio.gather(_pump(outer, inner), _pump(inner, outer))
    except aiohttp.WSServerHandshakeError as error:
        return web.Response(status=error.status)
    except (EngineLost, aiohttp.ClientError, ConnectionError):
        if outer is None:
            return Failure(503, "cut", "the engine died during the handshake").response()
        await outer.close(code=aiohttp.WSCloseCode.SERVICE_RESTART, message=b"the engine died")
    return outer
