"""Which engine gets requests, and the wait when none does."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, Protocol

from shadow_core.base.folder import Folder
from shadow_core.base.logs import log
from shadow_core.base.processes import background
from shadow_core.base.settings import Spec
from shadow_core.gateway.failures import Failure, Trace, unavailable
from shadow_core.monitoring.crashes import MAX_REQUESTS
from shadow_core.monitoring.roster import Roster
from shadow_core.protocol.control import Carried, Leaving, Released, State, Watch
from shadow_core.protocol.editions import continues
from shadow_core.protocol.engine_client import EngineClient
from shadow_core.protocol.history import Ending, Outcomes

MAX_HELD = 8192
RETRY_AFTER = 0.05
REPORT_AFTER = 1.0  # by then the new engine has taken or refused the requests
QUIET_WAIT = 5.0  # how long a handover waits for requests that have had no answer yet

Outcome = Literal["continued", "resent", "suspected", "failed"]


class Upstream:
    """One engine's tunnels, and the requests that are on them."""

    def __init__(self, state: State, switch: "Switch") -> None:
        self.engine, self.lineage = state.id, state.term.lineage
        self.client = EngineClient(lambda: switch.lose(self))
        self.servers, self.connected = range(state.servers), False
        self.planned = False  # its end is no death
        self.passengers: set[Passenger] = set()


class Passenger(Protocol):
    """A request, as the switch sees it."""

    outcome: Outcome | None  # at the last takeover that it met
    trace: Trace

    @property
    def fragile(self) -> bool:
        """The engine's end would cut its response."""

    @property
    def unanswered(self) -> bool:
        """The engine's end would mean sending it again from its start."""

    @property
    def urgency(self) -> tuple[bool, int]:
        """The lowest goes first."""

    def board(self, upstream: Upstream) -> None: ...

    def fail(self, failure: Failure) -> None: ...


class Switch:
    def __init__(self, folder: Folder, spec: Spec, only: str | None) -> None:
        """`only` ties the switch to one engine, whose end is then final."""
        self._folder, self._hold_timeout, self._only = folder, spec.options.hold_timeout, only
        self._supervised = bool(spec.command) and not spec.options.join  # its engines are replaced
        address = None if only else spec.listen.without_secrets()
        self.roster = Roster(folder, self._hear, Watch(is_gateway=True, address=address))
        self._upstreams: dict[str, Upstream] = {}
        self.state: State | None = None  # of the engine that serves, or that last did
        self._active: Upstream | None = None
        self._leaving: Leaving | None = None
        self._released = False
        self.held: dict[Passenger, asyncio.TimerHandle] = {}
        self._stranded: set[Passenger] = set()  # by the deaths since the last report
        self._unjudged: Upstream | None = None  # it served, and we have yet to hear how it ended
        # Told whether that end was planned, and its cause, before any request goes on.
        self.on_end: Callable[[bool, Ending | None], None] = lambda planned, ending: None
        self.draining = self.closed = False
        self.has_engine = asyncio.Event()  # an engine has been active
        self.counts: Counter[str] = Counter()  # for the metrics
        self._has_served = self.roster.history.revision > 0
        self._unserved_since: float | None = time.monotonic()

    def ready(self) -> Upstream | None:
        """The engine to use at once."""
        draining = self._leaving is not None and self._leaving.how != "handover"
        usable = self._active is not None and self._active.connected and not self.is_judging
        return self._active if usable and not draining and not self._released else None

    def outage(self) -> Failure | None:
        """Why the worker is unhealthy. A takeover is no outage until it outlasts the hold."""
        if self.draining or self.closed or (self._is_last_leaving and not self.ready()):
            return unavailable("the worker is stopping")
        if not self._has_served:
            return unavailable("the worker is starting")
        since = self._unserved_since
        if since is not None and time.monotonic() - since >= self._hold_timeout:
            return unavailable(f"no engine has served for {self._hold_timeout:g} s")
        return None

    @property
    def _is_last_leaving(self) -> bool:
        is_last = len(self.roster.engines) == 1 and not self._supervised
        return self._leaving is not None and is_last

    @property
    def is_judging(self) -> bool:
        return self._unjudged is not None

    @property
    def is_armed(self) -> bool:
        return self._leaving is None and self._shadow() is not None

    @property
    def shadow(self) -> str | None:
        return upstream.engine if (upstream := self._shadow()) else None

    def passengers(self) -> set[Passenger]:
        return self._active.passengers if self._active else set()

    def follower(self) -> EngineClient | None:
        """The parked engine, if it can take standbys."""
        shadow, active = self._shadow(), self.state.term.lineage if self.state else None
        return shadow.client if shadow and continues(shadow.lineage, active) else None

    def _shadow(self) -> Upstream | None:
        for state in self.roster.with_role("shadow"):
            upstream = self._upstreams.get(state.id)
            if upstream is not None and upstream.connected:
                return upstream
        return None

    def admit(self, passenger: Passenger, timeout: float | None = None) -> None:
        """Put a new request on the active engine, now or when there is one."""
        if (upstream := self.ready()) is None:
            if self.state is None and not self.roster.history.revision:
                return passenger.fail(unavailable("the worker is starting"))
            if self._is_last_leaving:
                return passenger.fail(unavailable("the worker is stopping"))
            if len(self.held) >= MAX_HELD:
                message = f"no engine is serving, and {MAX_HELD} requests are already held"
                return passenger.fail(unavailable(message))
            return self.hold(passenger, timeout)
        return self._board(passenger, upstream)

    def hold(self, passenger: Passenger, timeout: float | None = None) -> None:
        if self.closed:
            return passenger.fail(unavailable("the worker is stopping"))
        timeout = timeout or self._hold_timeout
        failure = unavailable(f"no engine has served for {timeout:g} s")
        self.held[passenger] = asyncio.get_running_loop().call_later(
            timeout, passenger.fail, failure
        )
        self.counts["held"] += 1
        return None

    def leave(self, passenger: Passenger) -> None:
        """It needs no engine any more."""
        if timer := self.held.pop(passenger, None):
            timer.cancel()
        if self._active is not None:
            self._active.passengers.discard(passenger)

    def close(self) -> None:
        """No engine will come."""
        self.closed = True
        for upstream in list(self._upstreams.values()):
            upstream.planned = True
            upstream.client.close()
        for passenger in list(self.held):
            passenger.fail(unavailable("the worker is stopping"))
        self._judge(None)

    def lose(self, upstream: Upstream) -> None:
        """Its tunnel has closed, which each of its passengers is about to hear."""
        upstream.connected = False
        if self._upstreams.get(upstream.engine) is upstream:
            del self._upstreams[upstream.engine]
            asyncio.get_running_loop().call_later(RETRY_AFTER, self._update)
        if upstream is self._active:
            self._active = None
            self._stranded |= upstream.passengers
            self._unjudged = self._unjudged or upstream
            self._time_outage()

    def _time_outage(self) -> None:
        if self.ready():
            self._has_served, self._unserved_since = True, None
        elif self._unserved_since is None:
            self._unserved_since = time.monotonic()

    def _judge(self, ending: Ending | None) -> None:
        if (upstream := self._unjudged) is not None:
            self._unjudged = None
            self.on_end(upstream.planned or (ending is not None and ending.planned), ending)

    def _judge_now(self) -> None:
        """An engine is ready. Any word of the last one's end was sent before it got the lock."""
        self.roster.catch_up()
        self._judge(None)
        self._update()

    def _board(self, passenger: Passenger, upstream: Upstream) -> None:
        self.leave(passenger)
        upstream.passengers.add(passenger)
        passenger.board(upstream)

    def _hear(self, state: State) -> None:
        if state.ended and (upstream := self._upstreams.pop(state.id, None)):
            upstream.client.close()
        if state.ended and self._unjudged is not None and self._unjudged.engine == state.id:
            self._judge(state.term.ending)
        if state.ended and state.id == self._only:
            self.close()
        self._update()

    def _update(self) -> None:
        states = [s for s in self.roster.engines.values() if self._only in (None, s.id)]
        for state in states:
            if state.role != "starting" and state.id not in self._upstreams and not self.closed:
                self._upstreams[state.id] = Upstream(state, self)
                background(self._connect(self._upstreams[state.id]))
        # A keeper that was killed may look alive for a moment after its successor has spoken.
        active = [state for state in states if state.role == "active"]
        newest = max(active, key=lambda state: state.term.since or 0, default=None)
        if self._active is not None and (newest is None or newest.id != self._active.engine):
            self._active.client.close()
        if newest is not None and (self.state is None or newest.id != self.state.id):
            background(self._report(newest.id, first=self.state is None))
        if newest is not None:
            self.state = newest
            self.has_engine.set()
        self._active = self._upstreams.get(newest.id) if newest else None
        if (leaving := newest.leaving if newest else None) != self._leaving:
            self._leaving, self._released = leaving, False
            if newest is not None and newest.leaving is not None:
                background(self._release(newest.id, newest.leaving))
        if self.is_judging and self._active is not None and self._active.connected:
            asyncio.get_running_loop().call_soon(self._judge_now)
        self._time_outage()
        if upstream := self.ready():
            for passenger in sorted(self.held, key=lambda passenger: passenger.urgency):
                self._board(passenger, upstream)

    async def _connect(self, upstream: Upstream) -> None:
        while self._upstreams.get(upstream.engine) is upstream:
            with suppress(OSError):  # it is dying, or we are out of descriptors for now
                await upstream.client.connect(self._folder, upstream.engine, upstream.servers)
                if self._upstreams.get(upstream.engine) is not upstream:
                    return upstream.client.close()
                upstream.connected = True
                return self._update()
            await asyncio.sleep(RETRY_AFTER)
        return None

    async def _release(self, engine: str, leaving: Leaving) -> None:
        """Requests keep coming until a moment at which the engine's end would cut none."""

        def needs_it(passenger: Passenger) -> bool:
            patient = passenger in earlier and loop.time() < give_up
            return (
                leaving.how != "handover" or passenger.fragile or (patient and passenger.unanswered)
            )

        loop = asyncio.get_running_loop()
        earlier = set(self.passengers())
        give_up = loop.time() + QUIET_WAIT
        while self._leaving == leaving and any(map(needs_it, self.passengers())):
            await asyncio.sleep(0.002)
        if self._leaving == leaving:
            self._released = True
            self.roster.tell(engine, Released(leaving.serial))
            if self._active is not None:
                self._active.planned = True
                self._active.client.close()

    async def _report(self, engine: str, first: bool) -> None:
        stranded, self._stranded = self._stranded, set()
        if not first:
            await asyncio.sleep(REPORT_AFTER)
            counts = Counter(str(passenger.outcome) for passenger in stranded)
            outcomes = Outcomes(**{name: counts[name] for name in Outcomes.__struct_fields__})
            log.warning(
                "of the requests in flight when %s took over, %d were continued, "
                "%d sent again and %d failed; %d were held back as suspects",
                *(engine, outcomes.continued, outcomes.resent, outcomes.failed, outcomes.suspected),
            )
            oldest = sorted(stranded, key=lambda passenger: passenger.trace.received)
            suspects = [str(p.trace) for p in oldest if p.outcome == "suspected"][-MAX_REQUESTS:]
            failed = [p.trace.with_failure() for p in oldest if p.outcome == "failed"]
            self.roster.tell(engine, Carried(outcomes, suspects, failed[-MAX_REQUESTS:]))
