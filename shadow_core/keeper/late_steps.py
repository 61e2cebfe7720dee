"""Asking a late engine what it is doing."""

import asyncio
import math
import time
from typing import Any

from shadow_core.keeper.crew import Crew, Member
from shadow_core.keeper.survey import Survey
from shadow_core.monitoring import heartbeat
from shadow_core.protocol.engine import Explain, Order, Whereabouts
from shadow_core.protocol.hosts import GetLoad, Load

WATCH_FOR = 0.5  # the last seconds before a step is late
ANSWER_WITHIN = 0.1
STARVED_SHARE = 0.5  # of the time that a process's threads wanted a core, they had none
_BUSY = 0.05  # of the time watched


def _excuses(before: Load | None, after: Load | None) -> bool:
    if before is None or after is None or before.on_disk or after.on_disk:
        return True
    ran, waited = after.ran - before.ran, after.waited - before.waited
    is_starved = waited > max(STARVED_SHARE * (ran + waited), _BUSY * WATCH_FOR)
    return is_starved or after.helped - before.helped > _BUSY * WATCH_FOR


class LateSteps:
    def __init__(self, crew: Crew, survey: Survey) -> None:
        self._crew, self._survey = crew, survey
        self._seen: dict[Member, Whereabouts] = {}
        self._seen_at = 0.0

    async def _ask_all(self, order: Order[Any]) -> dict[Member, Any]:
        """Those that answer. One that holds Python's lock cannot."""
        asked = {taker: self._crew.ask(taker, order) for taker in self._crew.takers(type(order))}
        tasks = {member: asyncio.ensure_future(answer) for member, answer in asked.items()}
        if tasks:
            await asyncio.wait(tasks.values(), timeout=ANSWER_WITHIN)
        return {member: task.result() for member, task in tasks.items() if not task.cancel()}

    async def _look(self) -> dict[Member, Whereabouts]:
        self._seen, self._seen_at = await self._ask_all(Explain()), time.monotonic()
        return self._seen

    async def _loads(self) -> list[Load | None]:
        """Of each host."""
        theirs = await self._ask_all(GetLoad())
        return [self._survey.load(), *map(theirs.get, self._crew.takers(GetLoad))]

    async def finds_compiler(self) -> bool:
        return any(seen.is_compiling for seen in (await self._look()).values())

    def _step_due(self) -> float:
        return heartbeat.step_due([member.heartbeat for member in self._crew.members()])

    def next_look(self) -> float:
        """Seconds until the step in hand should be watched."""
        seconds = self._step_due() - WATCH_FOR - time.monotonic()
        return seconds + 0.005 if seconds > 0 else math.inf

    async def finds_step_stuck(self) -> bool:
        """True if it is late, a rank has stood at one instruction, and nothing explains that."""
        if (due := self._step_due()) > time.monotonic() + WATCH_FOR:
            return False
        ranks = [member for member in self._crew.members() if member.device]
        first, before = await self._look(), await self._loads()
        await asyncio.sleep(WATCH_FOR)
        last, after = await self._look(), await self._loads()
        excused = (
            any(map(_excuses, before, after))
            or any(seen.is_compiling for seen in (*first.values(), *last.values()))
            or not first.keys() & last.keys() >= {*ranks}
        )
        if self._step_due() != due or excused:
            return False
        return any(first[rank].place == last[rank].place for rank in ranks)

    def stacks(self) -> dict[str, str]:
        """By process, if they were seen just now."""
        is_fresh = time.monotonic() < self._seen_at + WATCH_FOR
        return {member.name: seen.stack for member, seen in self._seen.items() if is_fresh}
