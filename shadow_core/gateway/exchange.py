"""One client's request, carried across as many engines as it takes."""

import asyncio
import re
import time

from shadow_core.base import asgi
from shadow_core.base.asgi import Receive, Send
from shadow_core.gateway import failures
from shadow_core.gateway.budget import MAX_BODY, MAX_BUFFERED_REPLY, MAX_MEMORY, MAX_NOTES, Budget
from shadow_core.gateway.failures import Failure, Trace
from shadow_core.gateway.inquiry import Case
from shadow_core.gateway.outbox import Outbox
from shadow_core.gateway.quarantine import Quarantine
from shadow_core.gateway.standbys import Progress, Standby
from shadow_core.gateway.switch import Outcome, Switch, Upstream
from shadow_core.protocol.editions import Lineage, continues
from shadow_core.protocol.notes import ERROR_EVENTS
from shadow_core.protocol.tunnel import (
    Body,
    Close,
    Declined,
    Frame,
    Head,
    Notes,
    Once,
    Pause,
    RequestHead,
)

MAX_UNSENT = 256 << 10  # above this the engine is slowed to the client's pace
MAX_EVENT = 1 << 20  # a longer one is forwarded in pieces
DEATH_NOTICE = 2.0  # how long a keeper may take to confirm that a broken response was a death

TOO_LARGE = Failure(413, "too_large", f"a request's body may be at most {MAX_BODY} bytes")
_WHOLE_EVENTS = re.compile(rb".*(?:\n\r?\n|\r\r)", re.DOTALL)
_TOKENS = re.compile(rb'(?:^|,)[\d\[]|"Steps"')  # in notes, as against a prompt's or pins


class Exchange:
    """The engine's side is driven by frames, and the client's by `run`. An outbox joins them.

    Whatever enters that counts as delivered, so a takeover never waits for a client.
    """

    def __init__(
        self,
        head: RequestHead,
        outbox: Outbox,
        switch: Switch,
        quarantine: Quarantine,
        budget: Budget,
    ) -> None:
        self._head, self._switch, self._budget = head, switch, budget
        self._quarantine, self.case, self.trace = quarantine, Case(), Trace(head)
        self._body: list[bytes] = []
        self._charged = 0
        self._notes: bytearray | None = bytearray()  # None once they cannot continue the answer
        self._lineage: Lineage | None = None  # of the engine that made the last of them
        self._once = self._has_boarded = False
        self.outcome: Outcome | None = None
        self._carried_as: Outcome | None = None  # until the next engine has it
        self.standby = Standby()
        # With the present engine:
        self._upstream: Upstream | None = None
        self._id, self._paused = 0, False
        self._reply: Head | None = None
        self._withheld = bytearray()  # of a reply that goes whole, or of an unfinished event
        self._buffering = False
        # With the client:
        self._sent_head: Head | None = None
        self._is_events = self._delivered = self._complete = self._left = False
        self._outbox = outbox
        self._failure: Failure | None = None
        self._news = self._outbox.news

    @property
    def fragile(self) -> bool:
        return self._once or (self._delivered and self._notes is None)

    @property
    def unanswered(self) -> bool:
        return self._reply is None and not self._notes

    @property
    def urgency(self) -> tuple[bool, int]:
        return self._delivered, self.trace.size

    def progress(self) -> Progress | None:
        if self._upstream is None or self._quarantine.is_on_trial(self.case):  # a suspect gets none
            return None
        # A stream's notes say how its first events were spelt only once those have been sent.
        if self._notes and (self._delivered or self._reply is None):
            return Progress(self._head, self._body, self._notes, logged=self._delivered)
        return None

    async def run(self, receive: Receive, send: Send) -> None:
        watching = None
        try:
            if await self._read_body(receive):
                watching = asyncio.create_task(self._watch_client(receive))
                await self._quarantine.admit(self, self._body)
            await self._deliver(send)
        finally:
            if watching is not None:
                watching.cancel()
            self._get_off()
            self._body, self._notes, self._withheld = [], None, bytearray()
            self._outbox.take()
            self._budget.refund(self._charged)

    def _charge(self, size: int) -> bool:
        self._charged += size
        return self._budget.charge(size)

    async def _read_body(self, receive: Receive) -> bool:
        more = True
        if (
            not self._failure
            and int(asgi.header(self._head.headers, b"content-length") or 0) > MAX_BODY
        ):
            self.fail(TOO_LARGE)
        while more and not (self._failure or self._left):
            event = await receive()
            part, more = event.get("body", b""), event.get("more_body", False)
            self._left = event["type"] == "http.disconnect"
            self._body += [part] * bool(part)
            self.trace.size += len(part)
            if not self._charge(len(part)):
                self.fail(failures.unavailable(f"open requests exceed {MAX_MEMORY} bytes"))
            elif self.trace.size > MAX_BODY:
                self.fail(TOO_LARGE)
        return not (self._failure or self._left)

    async def _watch_client(self, receive: Receive) -> None:
        await receive()
        self._left = True
        self._news.set()

    async def _deliver(self, send: Send) -> None:
        begun = False
        while not self._left:
            self._news.clear()
            if self._sent_head is not None and not begun:
                begun = True
                await self._outbox.begin(self._sent_head.status, self._sent_head.headers)
            if self._outbox.size or self._complete:
                await self._outbox.flush(last := self._complete)
                if last:
                    return
                if self._paused and self._outbox.size < MAX_UNSENT:
                    self._pause(False)
            elif self._failure is not None:
                if not begun:
                    await self._failure.respond(send)
                elif self._is_events:
                    await send(asgi.body(self._failure.event(self._head.path), more=False))
                return  # otherwise the connection is closed, to show that the body is not whole
            else:
                await self._outbox.wait()

    def board(self, upstream: Upstream) -> None:
        if not continues(upstream.lineage, self._lineage):  # no answer is made by two models
            if self._delivered:
                return self.fail(failures.cut("the model changed, so this response cannot go on"))
            self.standby.drop()
            self._notes = None
            self._carried_as = self.outcome = self.outcome and "resent"
        resent, self._lineage = self._has_boarded, upstream.lineage
        self._has_boarded = True
        self._upstream, self._paused, self._reply = upstream, False, None
        self._withheld = bytearray()
        self._notes = self._notes or bytearray()  # if they were lost, nothing was delivered
        self.case.board(time.monotonic())
        if self._carried_as is not None:
            self._switch.counts[self._carried_as] += 1
            self._carried_as = None
        client, logged = upstream.client, self._sent_head is not None
        self._id = self.standby.promote(client, self, self._notes) or client.open(
            self, self._head, self._body, bytes(self._notes), logged, resent=resent
        )
        return None

    def _get_off(self) -> None:
        self.case.over = True
        self._switch.leave(self)
        self.standby.drop()
        if self._upstream is not None:
            self._upstream.client.cancel(self._id)
            self._upstream = None

    def _pause(self, paused: bool) -> None:
        if self._upstream is not None:
            self._paused = paused
            self._upstream.client.send(Pause(self._id, paused))

    def hear(self, frame: Frame) -> None:
        if type(frame) is Body:  # nearly all are, and matching is slow
            return self._hear_body(frame)
        match frame:
            case Head():
                self._hear_head(frame)
            case Notes():
                self._keep(frame.notes)
            case Once():
                self._once = True
            case Declined() if self._upstream is not None:
                self._upstream.client.cancel(self._id)
                self.board(self._upstream)
            case Close():
                asyncio.get_running_loop().call_later(DEATH_NOTICE, self._broken, self._upstream)
        return None

    def _broken(self, upstream: Upstream | None) -> None:
        if self._upstream is upstream:
            self.fail(failures.cut("the engine broke off this response"))

    def _hear_head(self, reply: Head) -> None:
        self._reply = reply
        events = asgi.is_event_stream(reply.headers)
        length = asgi.header(reply.headers, b"content-length")
        if self._sent_head is not None:
            self._buffering = not (events and reply.status < 300)  # a refusal, to be quoted
        else:
            self._is_events = events and not asgi.header(reply.headers, b"content-encoding")
            # Until it is whole, a reply of a known length can still be asked for again.
            self._buffering = not events and length.isdigit() and int(length) <= MAX_BUFFERED_REPLY
            if not self._buffering:
                self._begin()

    def _begin(self) -> None:
        self._sent_head, self._buffering = self._reply, False
        if not self._is_events:
            self._delivered, self._notes = True, None
        self._news.set()

    def _hear_body(self, part: Body) -> None:
        assert self._reply is not None
        data = part.data
        if not self.case.proven:
            if not part.more and self._reply.status < 400:
                self.case.prove()
            elif not self._reply.noted or self._notes is None:
                self.case.advance(time.monotonic(), None)
        if self._reply.noted:
            self._keep(part.notes)
        elif self._buffering:
            self._withheld += data
            if self._sent_head is not None and not part.more:
                detail = self._withheld[:500].decode(errors="replace")
                return self.fail(failures.cut(f"the next engine refused to continue: {detail}"))
            if self._charge(len(data)) and part.more:
                return None
            data, self._withheld = bytes(self._withheld), bytearray()
            self._begin()
        elif self._is_events:  # whole events only, so that an error event can follow a cut
            self._withheld += data
            whole = _WHOLE_EVENTS.match(self._withheld)
            waits = part.more and len(self._withheld) < MAX_EVENT
            end = (whole.end() if whole else 0) if waits else len(self._withheld)
            data, self._withheld = bytes(self._withheld[:end]), self._withheld[end:]
            self._notes = None if data else self._notes
        return self._forward(data, part.more)

    def _forward(self, data: bytes, more: bool) -> None:
        if data:
            self._delivered, self.trace.first_bytes = True, self.trace.first_bytes or data[:300]
            self._outbox.put(data)
            if self._outbox.size > MAX_UNSENT and not self._paused:
                self._pause(True)
                self._news.set()
            if self.outcome == "continued" and data.startswith(ERROR_EVENTS):
                self.outcome, said = "failed", data[:500].decode(errors="replace").strip()
                self.trace.log_failure("the engine's error", said)
        if not more:
            self._complete = True
            self._get_off()
            self._news.set()

    def _keep(self, notes: bytes | None) -> None:
        if notes is None:
            self._notes = None
        elif notes and self._notes is not None:
            self._notes += b"," + notes if self._notes else notes
            if not self.case.proven and _TOKENS.search(notes):
                self.case.advance(time.monotonic(), len(self._notes))
            if not self._charge(len(notes) + 1) or len(self._notes) > MAX_NOTES:
                self._notes = None
        if self._notes is None:
            self.standby.drop()

    def lost(self) -> None:
        self._upstream, self.case.reached = None, len(self._notes or b"")
        self._quarantine.stranded(self, self._body)
        self._carried_as = self.outcome = "continued" if self._notes else "resent"
        if self.fragile:
            return self.fail(failures.cut("the engine died, and this response cannot be continued"))
        return self._switch.hold(self)

    def detain(self) -> None:
        self.standby.drop()
        self.outcome = self.outcome and "suspected"

    def fail(self, failure: Failure) -> None:
        self._get_off()
        self._failure, self.outcome = failure, self.outcome and "failed"
        self._switch.counts[failure.reason] += 1
        self.trace.log_failure(failure.status, failure.message)
        self._news.set()
