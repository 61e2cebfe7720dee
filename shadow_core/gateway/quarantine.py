"""Carrying out the inquiry's rulings: holding suspects back, trying them and refusing culprits."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from shadow_core.base.logs import log
from shadow_core.gateway import failures, inquiry
from shadow_core.gateway.bodies import Fingerprint
from shadow_core.gateway.failures import Failure
from shadow_core.gateway.inquiry import Case, Inquiry, Ruling
from shadow_core.gateway.switch import MAX_HELD, Passenger, Switch
from shadow_core.protocol.control import Suspects
from shadow_core.protocol.history import Ending

REVIEW_INTERVAL = 0.02
HASH_AFTER = 0.5  # by then the takeover is over
JUDGED_WITHIN = 2.0
_HARMLESS = ("GET", "HEAD", "OPTIONS")

_FAILURES: dict[Ruling, Failure] = {
    # Not a 5xx, which a router would take to its other workers.
    "guilty": Failure(
        422,
        "poison",
        "this request, or one with the same body, has caused engine deaths, so it is not run",
    ),
    "too_many_deaths": Failure(
        503,
        "poison",
        f"this request was in flight at {inquiry.MAX_DEATHS} engine deaths, "
        "so it is not sent again",
    ),
    "waited_too_long": failures.unavailable(
        "this request may have caused an engine's death, and no shadow has been armed "
        f"for {inquiry.LONGEST_WAIT:g} s to try it with"
    ),
}
_FINDINGS = {"suspected": "suspected of killing an engine", "guilty": "found to kill engines"}

Body = Sequence[bytes]


class Accused(Passenger, Protocol):
    case: Case

    def detain(self) -> None:
        """It is not to run for now."""


class Quarantine:
    def __init__(self, switch: Switch) -> None:
        self._switch, self._inquiry = switch, Inquiry()
        switch.on_end = self._judge
        self._aboard: dict[Case, tuple[Accused, Body]] = {}  # at a death that is not yet judged
        self._judged, self._judged_at = asyncio.Event(), 0.0
        self._waiting: dict[Case, Accused] = {}
        # By size. A ruling of None is for one that may turn out to have a culprit's body.
        self._unhashed: dict[int, list[tuple[Accused, Body, Ruling | None]]] = {}
        self._hashing = asyncio.Lock()
        self._news = asyncio.Event()
        self._totals = Suspects()

    def status(self) -> Suspects:
        self._inquiry.expire(time.monotonic())
        self._totals.waiting = len(self._waiting)
        self._totals.refused_bodies = len(self._inquiry.guilty)
        return self._totals

    def forget(self) -> int:
        """Returns how many bodies were refused or suspected."""
        self._inquiry.expire(time.monotonic())
        count = len(self._inquiry.guilty) + len(self._inquiry.suspected)
        self._inquiry.guilty.clear()
        self._inquiry.suspected.clear()
        log.warning("forgot %d bodies that were refused or suspected, as asked", count)
        return count

    async def admit(self, request: Accused, body: Body) -> None:
        """A new request goes to the switch, unless its body is known."""
        case, trace = request.case, request.trace
        while trace.head.method not in _HARMLESS and not case.over:
            if self._aboard:  # it may be a retry of what has just killed the engine
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._judged.wait(), JUDGED_WITHIN)
            if trace.size in self._unhashed:
                await self._hash(trace.size)
            elif case.body is None and self._is_known_size(trace.size):
                case.body = await asyncio.to_thread(Fingerprint.of, trace.head, body)
            else:
                break
        if case.over:
            return None
        if case.body is None or not (ruling := self._inquiry.screen(case, time.monotonic())):
            return self._switch.admit(request)
        if ruling == "suspected" and len(self._waiting) >= MAX_HELD:
            return request.fail(failures.unavailable(f"{MAX_HELD} suspects are already waiting"))
        self._totals.suspected += ruling == "suspected"
        return self._carry_out(request, ruling)

    def _is_known_size(self, size: int) -> bool:
        memories = self._inquiry.guilty, self._inquiry.suspected
        if any(memories):
            self._inquiry.expire(time.monotonic())
        return any(memory.has_size(size) for memory in memories)

    def is_on_trial(self, case: Case) -> bool:
        return case in self._inquiry.trial

    def stranded(self, request: Accused, body: Body) -> None:
        """Its engine has gone, and the switch will soon say how."""
        if request.trace.head.method not in _HARMLESS:
            self._aboard[request.case] = request, body
            self._judged.clear()

    def _judge(self, planned: bool, ending: Ending | None) -> None:
        """This is part of every stream's pause, so it hashes nothing."""
        aboard, self._aboard, tried = self._aboard, {}, set(self._inquiry.trial)
        now = self._judged_at = time.monotonic()
        self._judged.set()
        self._news.set()
        from_within = not planned and ending is not None and ending.from_within
        if planned:
            rulings = self._inquiry.handed_over(now)
        else:
            rulings = self._inquiry.died([*aboard], from_within, now)
        deadly_at: dict[int, int] = {}  # by the size of a culprit's body
        for case, ruling in rulings.items():
            if case in aboard:
                request, body = aboard.pop(case)
                self._carry_out(request, ruling)
                if from_within and ruling in _FINDINGS:
                    self._totals.suspected += case not in tried
                    self._hash_later(request, body, ruling)
                if ruling == "guilty":
                    deadly_at[request.trace.size] = case.stuck_at
            elif ruling == "guilty":
                self._inquiry.remember(case, True, now)
                log.warning("%s: the last suspect to go on, whose client left", _FINDINGS[ruling])
        for case, (request, body) in aboard.items() if deadly_at else ():
            if case.reached <= deadly_at.get(request.trace.size, -1):  # a copy would get there too
                self._hash_later(request, body, None)

    def _hash_later(self, request: Accused, body: Body, ruling: Ruling | None) -> None:
        self._unhashed.setdefault(request.trace.size, []).append((request, body, ruling))

    async def _hash(self, size: int) -> None:
        async with self._hashing:
            for request, body, ruling in self._unhashed.get(size, ()):  # it may grow meanwhile
                case, trace = request.case, request.trace
                case.body = case.body or await asyncio.to_thread(Fingerprint.of, trace.head, body)
                if ruling is not None:
                    self._inquiry.remember(case, ruling == "guilty", time.monotonic())
                    log.warning("%s: %s", _FINDINGS[ruling], str(trace))
                elif case.body in self._inquiry.guilty:
                    self._carry_out(request, "guilty")
            self._unhashed.pop(size, None)

    def _carry_out(self, request: Accused, ruling: Ruling) -> None:
        if request.case.over:
            return
        waited = self._end_wait(request)
        if ruling == "suspected":
            self._switch.leave(request)
            request.detain()
            self._waiting[request.case] = request
            self._news.set()
        elif ruling in ("tried", "cleared"):
            log.info("a suspect goes on after %.1f s: %s", waited, str(request.trace))
            self._switch.admit(request)
        else:
            request.fail(_FAILURES[ruling])

    def _end_wait(self, request: Accused) -> float:
        if self._waiting.pop(request.case, None) is None:
            return 0
        waited, totals = time.monotonic() - request.case.waits_since, self._totals
        totals.wait_seconds += waited
        totals.longest_wait_seconds = max(totals.longest_wait_seconds, waited)
        return waited

    async def run(self) -> None:
        while await self._news.wait():
            await asyncio.sleep(REVIEW_INTERVAL)
            if self._unhashed and time.monotonic() - self._judged_at > HASH_AFTER:
                for size in list(self._unhashed):
                    await self._hash(size)
            if not self._switch.is_judging:
                self._review()
            if not (self._inquiry.is_open or self._unhashed):
                self._news.clear()

    def _review(self) -> None:
        switch = self._switch
        for case, request in list(self._waiting.items()):
            if switch.closed and not case.over:
                request.fail(failures.unavailable("the worker is stopping"))
            if case.over:
                self._end_wait(request)
        # A worker that is stopping starts no shadow, and needs its engine for nothing else.
        spare = switch.is_armed or (switch.draining and not switch.passengers())
        may_try = spare and switch.ready() is not None and not self._unhashed
        for case, ruling in self._inquiry.review(may_try, time.monotonic()).items():
            self._carry_out(self._waiting[case], ruling)
