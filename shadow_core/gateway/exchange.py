"""One client request, carried across as many engines as it takes."""

import asyncio
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from shadow_core.base.errors import error_body
from shadow_core.gateway.metrics import Metrics
from shadow_core.gateway.upstream import EngineLost, Switch, Unavailable, Upstream
from shadow_core.protocol import stream_notes
from shadow_core.protocol.engine_http import BASE

MAX_BODY = 512 << 20
MAX_NOTES = 64 << 20
MAX_BUFFERED_REPLY = 64 << 20
MAX_MEMORY = 4 << 30  # of bodies and notes, over all requests
MAX_UNSENT = 256 << 10
MAX_DEATHS = 8
DEATH_NOTICE = 2.0  # how long a keeper may take to confirm that a broken connection was a death

_HOP_BY_HOP = frozenset(
    {"connection", "content-length", "expect", "keep-alive", "te", "transfer-encoding", "upgrade"}
)


def end_to_end(headers: Iterable[tuple[str, str]]) -> CIMultiDict[str]:
    return CIMultiDict(
        (name, value)
        for name, value in headers
        if (lower := name.lower()) not in _HOP_BY_HOP and not lower.startswith(stream_notes.PREFIX)
    )


def engine_request(request: web.BaseRequest) -> tuple[URL, CIMultiDict[str]]:
    headers = end_to_end(request.headers.items())
    peer = request.get_extra_info("peername")
    if isinstance(peer, tuple):
        headers[stream_notes.CLIENT_HEADER] = f"{request.scheme} {peer[0]} {peer[1]}"
    return URL(BASE + request.rel_url.raw_path_qs, encoded=True), headers


class Failure(Exception):
    """The end of a request that the gateway itself must tell the client of."""

    def __init__(self, status: int, reason: str, message: str) -> None:
        self.status, self.reason = status, reason
        self.body = error_body(status, message)

    def response(self) -> web.Response:
        headers = {"Retry-After": "5"} if self.status == 503 else None
        return web.Response(
            status=self.status, body=self.body, content_type="application/json", headers=headers
        )


@dataclass
class Budget:
    used: int = 0


class Exchange:
    def __init__(
        self, request: web.BaseRequest, switch: Switch, budget: Budget, metrics: Metrics
    ) -> None:
        self._request, self._switch, self._budget, self._metrics = request, switch, budget, metrics
        self._body = b""
        self._notes: bytearray | None = bytearray()  # None once they cannot continue the answer
        self._charged = 0
        self._response: web.StreamResponse | None = None  # set once the client has its head
        self._is_events = False
        self._delivered = False
        self._paced = False

    async def run(self) -> web.StreamResponse:
        try:
            await self._read_body()
            return await self._carry()
        except Failure as failure:
            self._metrics.failed.labels(failure.reason).inc()
            return await self._fail(failure)
        finally:
            self._budget.used -= self._charged

    def _charge(self, size: int) -> bool:
        self._charged += size
        self._budget.used += size
        return self._budget.used <= MAX_MEMORY

    async def _read_body(self) -> None:
        too_large = Failure(413, "too_large", f"a request's body may be at most {MAX_BODY} bytes")
        if (self._request.content_length or 0) > MAX_BODY:
            raise too_large
        if self._request.headers.get("Expect", "").lower() == "100-continue":
            await self._request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._request.writer.output_size = 0
        parts = []
        async for part in self._request.content.iter_any():
            parts.append(part)
            if not self._charge(len(part)):
                raise Failure(503, "unavailable", f"open requests exceed {MAX_MEMORY} bytes")
            if self._charged > MAX_BODY:
                raise too_large
        self._body = b"".join(parts)

    async def _carry(self) -> web.StreamResponse:
        deaths, progress_at_death = 0, -1
        upstream = self._switch.ready()
        while True:
            upstream = upstream or await self._hold()
            try:
                async with upstream.attempt():
                    return await self._attempt(upstream)
            except (EngineLost, aiohttp.ClientError):
                if self._request.transport is None or self._request.transport.is_closing():
                    raise asyncio.CancelledError from None  # it was the client that left
                await self._confirm_death(upstream)
            if self._delivered and self._notes is None:
                raise Failure(502, "cut", "the engine died, and this response cannot be continued")
            if not upstream.planned and self._request.method != "GET":
                deaths += 1
                if len(self._notes or b"") == progress_at_death or deaths == MAX_DEATHS:
                    # Not a 5xx, which a router would take to its other workers.
                    raise Failure(
                        422,
                        "poison",
                        f"this request was in flight at {deaths} engine deaths and may have "
                        "caused them, so it is not sent again",
                    )
                progress_at_death = len(self._notes or b"")
            self._metrics.carried.labels("continued" if self._notes else "resent").inc()
            upstream = None

    async def _hold(self) -> Upstream:
        self._metrics.held.inc()
        try:
            upstream = await self._switch.hold(self._delivered, len(self._body))
        except Unavailable as error:
            raise Failure(503, "unavailable", str(error)) from None
        self._paced = True
        return upstream

    @staticmethod
    async def _confirm_death(upstream: Upstream) -> None:
        if not upstream.lost.is_set():
            try:
                await asyncio.wait_for(upstream.lost.wait(), DEATH_NOTICE)
            except TimeoutError:
                raise Failure(502, "cut", "the engine broke off this response") from None

    async def _attempt(self, upstream: Upstream) -> web.StreamResponse:
        url, headers = engine_request(self._request)
        if self._notes is None:
            self._notes = bytearray()  # nothing was delivered, so it starts again
        notes = bytes(self._notes[1:])
        headers[stream_notes.NOTES_HEADER] = str(len(notes))
        async with upstream.session.request(
            self._request.method,
            url,
            headers=headers,
            data=notes + self._body or None,
            skip_auto_headers=["Content-Type"],
            allow_redirects=False,
        ) as reply:
            if self._paced:
                self._paced = False
                self._switch.next()
            form = reply.headers.get(stream_notes.FORM_HEADER)
            is_events = reply.content_type == "text/event-stream"
            if self._response is not None and not (is_events and reply.ok):
                detail = (await reply.content.read(500)).decode(errors="replace")
                raise Failure(502, "cut", f"the next engine refused to continue: {detail}")
            if form == stream_notes.WHOLE:
                return await self._collect(reply)
            if not is_events and (reply.content_length or 0) <= MAX_BUFFERED_REPLY:
                return await self._buffer(reply)
            return await self._stream(reply, is_events, marked=form == stream_notes.STREAM)

    async def _buffer(self, reply: aiohttp.ClientResponse) -> web.Response:
        headers = end_to_end(reply.headers.items())
        if self._request.method == "HEAD" and reply.content_length is not None:
            headers["Content-Length"] = str(reply.content_length)
        return web.Response(status=reply.status, headers=headers, body=await reply.read())

    async def _collect(self, reply: aiohttp.ClientResponse) -> web.Response:
        rest = b""
        async for data in reply.content.iter_any():
            before, found, after = (rest + data).partition(stream_notes.REPLY)
            _, notes, rest = stream_notes.split(before)
            self._keep(notes)
            if found:
                line, _, body = (after + await reply.content.read()).partition(b"\n")
                head = json.loads(line)
                headers = end_to_end(head["headers"])
                return web.Response(status=head["status"], headers=headers, body=body)
        raise EngineLost

    async def _stream(
        self, reply: aiohttp.ClientResponse, is_events: bool, marked: bool
    ) -> web.StreamResponse:
        if self._response is None:
            headers = end_to_end(reply.headers.items())
            self._response = web.StreamResponse(status=reply.status, headers=headers)
            self._is_events, self._delivered = is_events, not is_events
            if not is_events:
                self._notes = None
            await self._response.prepare(self._request)
        rest, ended = b"", False
        async for data in reply.content.iter_any():
            if marked:
                data, notes, rest = stream_notes.split(rest + data)
                ended = stream_notes.END in notes[-1:]
                self._keep(notes)
            elif is_events:  # whole events only, so that an error event can follow a cut
                events, gap, rest = (rest + data).rpartition(b"\n\n")
                data = events + gap
            if data:
                self._delivered = True
                if not marked:
                    self._notes = None
                await self._write(data, wait=not ended)
            if ended:
                return self._response
        if marked:
            raise EngineLost
        await self._write(rest, wait=False)
        return self._response

    async def _write(self, data: bytes, wait: bool) -> None:
        """What is written counts as delivered. `wait` slows the engine to a slow client's pace."""
        writer, transport = self._request.writer, self._request.transport
        await writer.write(data, drain=False)  # type: ignore[call-arg]
        if wait and transport is not None and transport.get_write_buffer_size() > MAX_UNSENT:
            # An engine's death cancels this wait, and aiohttp cannot wait again after that.
            await asyncio.shield(writer.drain())

    def _keep(self, notes: list[bytes]) -> None:
        for note in notes:
            if note and note != stream_notes.END and self._notes is not None:
                self._notes += b"," + note
                fits = self._charge(len(note) + 1) and len(self._notes) <= MAX_NOTES
                if note == stream_notes.LOST or not fits:
                    self._notes = None

    async def _fail(self, failure: Failure) -> web.StreamResponse:
        if self._response is None:
            return failure.response()
        if self._is_events:
            # Clients of the Anthropic and Responses routes look for the event's name.
            named = self._request.path.endswith(("/messages", "/responses"))
            with suppress(ConnectionError):
                await self._response.write(
                    b"event: error\n" * named + b"data: %b\n\n" % failure.body
                )
        elif self._request.transport is not None:
            self._request.transport.abort()  # the only way left to say that the body is not whole
        return self._response
