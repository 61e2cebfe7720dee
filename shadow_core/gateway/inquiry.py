"""Which request kills engines. This is the policy alone: it has no clock and does no I/O.

A death from within makes a *suspect* of each request that had not proved harmless on that engine.
Suspects wait. While a shadow is armed they go on *trial*, a group at a time. A group that meets a
death is split, and a request that meets one alone is guilty.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from shadow_core.gateway.bodies import Fingerprint, Memory

MAX_DEATHS = 8
GROUPS = 16  # more than two, since a trial costs a second and a death costs a start
# A client's notes lag behind the engine, so a culprit may get a little past the place of its death.
LAG_STEPS = 2
PROOF_STEPS, PROOF_SECONDS = 4, 1.0
LONGEST_TRIAL = 30.0
LONGEST_WAIT = 600.0  # with no shadow armed
GUILTY_FOR, MAX_GUILTY = 600.0, 1024
SUSPECTED_FOR, MAX_SUSPECTED = 2 * LONGEST_WAIT, 16384

Ruling = Literal["suspected", "tried", "cleared", "guilty", "too_many_deaths", "waited_too_long"]


@dataclass(eq=False, slots=True)
class Case:
    """What is known of one request. Its exchange keeps this up to date."""

    deaths: int = 0
    reached: int = 0  # how far its answer had got at the last death
    stuck_at: int = 0  # the furthest that a death from within has found it, or its body
    watched: bool = False  # it has met a death from within, and not yet proved harmless
    over: bool = False  # it needs no engine any more
    body: Fingerprint | None = None  # only once it is needed
    is_copy: bool = False  # it is suspected only for having a suspect's body
    excused: bool = False
    waits_since: float = 0
    # On the present engine:
    proven: bool = False
    moved: bool = False  # clearly past `stuck_at`
    boarded_at: float = 0
    steps: int = 0
    first_step_at: float = 0

    def board(self, now: float) -> None:
        self.proven = self.moved = False
        self.boarded_at, self.steps = now, 0

    def advance(self, now: float, reached: int | None) -> None:
        """Its answer has grown: by tokens up to `reached`, or else by bytes that may have none."""
        if reached is not None and reached <= self.stuck_at:
            return
        self.first_step_at = self.first_step_at if self.steps else now
        self.steps += 1
        self.moved |= reached is not None and (self.steps > LAG_STEPS or not self.stuck_at)
        lasted = self.steps >= PROOF_STEPS and now - self.first_step_at >= PROOF_SECONDS
        if lasted or (reached is not None and not self.watched):
            self.prove()

    def prove(self) -> None:
        self.proven, self.watched = True, False


class Inquiry:
    def __init__(self) -> None:
        self.guilty = Memory(MAX_GUILTY, GUILTY_FOR)
        self.suspected = Memory(MAX_SUSPECTED, SUSPECTED_FOR)  # each with its `stuck_at`
        self.trial: set[Case] = set()
        self._groups: deque[list[Case]] = deque()
        self._armed_at = 0.0

    @property
    def is_open(self) -> bool:
        return bool(self._groups or self.trial)

    def died(self, aboard: Sequence[Case], from_within: bool, now: float) -> dict[Case, Ruling]:
        """`aboard` is oldest first. Those with no ruling may go on at once."""
        tried = self._end_trial()
        for case in aboard:
            case.deaths += 1
        rulings: dict[Case, Ruling] = {}
        if from_within:
            others = [case for case in aboard if not case.proven and case not in tried]
            rulings |= dict.fromkeys(self._culprits([*tried], others, now), "guilty")
            for case in aboard:
                case.watched, case.stuck_at = True, max(case.stuck_at, case.reached)
        for case in aboard:
            if case.deaths >= MAX_DEATHS:
                rulings.setdefault(case, "too_many_deaths")
        again = [case for case in tried if case not in rulings]
        if from_within:
            # What came last may only have met an engine that was already dying.
            rulings |= self._detain([case for case in others[::-1] if case not in rulings], now)
            return rulings | self._detain(again, now)
        return rulings | self._postpone(again, now)

    def handed_over(self, now: float) -> dict[Case, Ruling]:
        """The engine ended on purpose, and the next has no shadow yet."""
        return self._postpone([*self._end_trial()], now)

    def _end_trial(self) -> dict[Case, None]:
        """Those that were still on it."""
        self._acquit([case for case in self.trial if case.proven])
        tried, self.trial = self.trial, set()
        return dict.fromkeys(sorted(tried, key=lambda case: case.boarded_at))

    def _culprits(self, tried: list[Case], others: list[Case], now: float) -> list[Case]:
        if len({case.body for case in tried}) == 1:
            if all(case.moved and not case.excused for case in tried):
                for case in tried:  # it got further than before, so another may be to blame
                    case.excused = True
                return []
            return tried
        if not tried and len(others) == 1:  # two engines in a row died at one place in its answer
            (case,) = others
            if case.watched and not case.moved and now - case.boarded_at < LONGEST_TRIAL:
                return others
        return []

    def _detain(self, cases: list[Case], now: float) -> dict[Case, Ruling]:
        size = math.ceil(len(cases) / GROUPS) or 1
        self._groups += [cases[start : start + size] for start in range(0, len(cases), size)]
        for case in cases:
            case.waits_since, case.is_copy = now, False
        return dict.fromkeys(cases, "suspected")

    def _postpone(self, cases: list[Case], now: float) -> dict[Case, Ruling]:
        self._groups.extendleft([cases] * bool(cases))
        for case in cases:
            case.waits_since = now
        return dict.fromkeys(cases, "suspected")

    def remember(self, case: Case, guilty: bool, now: float) -> None:
        """Call for each that is ruled suspected or guilty, once it has its `body`."""
        assert case.body is not None
        if guilty:
            self.suspected.discard(case.body)
            self.guilty.add(case.body, now)
        elif case.body not in self.guilty:
            self.suspected.add(case.body, now, max(case.stuck_at, self.suspected.get(case.body)))

    def expire(self, now: float) -> None:
        self.guilty.expire(now)
        self.suspected.expire(now)

    def screen(self, case: Case, now: float) -> Ruling | None:
        """For a new request that has its `body`."""
        assert case.body is not None
        if case.body in self.guilty:
            return "guilty"
        if case.body not in self.suspected:
            return None
        self._detain([case], now)
        case.is_copy = case.watched = True
        case.stuck_at = self.suspected.get(case.body)
        return "suspected"

    def review(self, armed: bool, now: float) -> dict[Case, Ruling]:
        """Call often while it is open, except between a death and `died`.

        `armed` lets a trial begin, and needs every suspect and culprit to have been remembered.
        """
        self.expire(now)
        self._armed_at = now if armed else self._armed_at
        self._follow_trial(now)
        rulings = {
            case: ruling for case in self._waiting() if (ruling := self._without_trial(case, now))
        }
        groups = ([c for c in group if not (c.over or c in rulings)] for group in self._groups)
        self._groups = deque(filter(None, groups))
        if armed and self._groups and not self.trial:
            self.trial = set(group := self._groups.popleft())
            rulings |= dict.fromkeys(group, "tried")
        return rulings

    def _waiting(self) -> Iterator[Case]:
        return (case for group in self._groups for case in group if not case.over)

    def _follow_trial(self, now: float) -> None:
        def is_late(case: Case) -> bool:
            return now - case.boarded_at > LONGEST_TRIAL

        self._acquit([c for c in self.trial if c.proven or (is_late(c) and not c.over)])
        # One whose client left before any answer stays, since it may have hung the engine.
        self.trial = {c for c in self.trial if not (c.over and (c.steps or is_late(c)))}

    def _acquit(self, cases: list[Case]) -> None:
        if cases:
            for case in cases:
                case.watched = False
                self.trial.remove(case)
            left = {case.body for case in (*self.trial, *self._waiting()) if not case.is_copy}
            for case in cases:
                if case.body is not None and case.body not in left:
                    self.suspected.discard(case.body)

    def _without_trial(self, case: Case, now: float) -> Ruling | None:
        if case.body in self.guilty:
            return "guilty"
        if case.is_copy and case.body not in self.suspected:
            case.watched, case.stuck_at = False, 0
            return "cleared"
        if now - max(case.waits_since, self._armed_at) > LONGEST_WAIT:
            return "waited_too_long"
        return None
