"""Telling a hung engine from one that is idle, starting, on a long step or compiling."""

import asyncio
import time
from collections.abc import Callable, Mapping
from typing import Literal

from shadow_core.base.logs import log
from shadow_core.keeper import survey
from shadow_core.keeper.crew import Crew
from shadow_core.keeper.engine_processes import EngineProcesses
from shadow_core.keeper.late_steps import LateSteps
from shadow_core.monitoring import heartbeat
from shadow_core.monitoring.heartbeat import TICK
from shadow_core.protocol.history import Ending
from shadow_core.protocol.hosts import Pulse, Usage

COMPILE_ALLOWANCE = 600.0
# In hang timeouts: how long a start may do nothing at all, and how long it may only compute.
# Both double with each start in a row that hung, in case it was only waiting for something slow.
START_IDLE, START_SPINNING = 12, 360
BUSY_SHARE = 0.1  # of a core; an idle engine's polling takes less
DATA_STEP = 1 << 20


class Watchdog:
    """A start gives no heartbeat, so it is judged by what its processes use, on all hosts."""

    def __init__(
        self,
        processes: EngineProcesses,
        crew: Crew,
        pulses: Mapping[int, Pulse],
        timeout: float,
        earlier_hangs: int,
        may_be_quick: Callable[[], bool],
    ) -> None:
        """`pulses` has the latest from each follower."""
        self._survey = survey.Survey(processes)
        self._late, self._may_be_quick = LateSteps(crew, self._survey), may_be_quick
        self._processes, self._crew, self._pulses, self._timeout = processes, crew, pulses, timeout
        self._patience = timeout * 2 ** min(earlier_hangs, 8)
        self._stage: Literal["starting", "waiting", "running"] = "starting"
        self._phase = ""
        self._compiled_at = self._moved_at = self._busy_at = time.monotonic()
        self._usage, self._data = Usage(), 0
        self._stopped_since: dict[str, float] = {}
        self.stacks: dict[str, str] = {}  # by process, once it has found a hang

    def starting(self, phase: str, waiting: bool) -> None:
        """The start has reached a new phase. While it waits for another process it cannot hang."""
        if self._stage != "running":
            self._stage, self._phase = "waiting" if waiting else "starting", phase
            self._moved_at = self._busy_at = time.monotonic()

    def running(self) -> None:
        self._stage = "running"

    async def run(self) -> None:
        surveyed = thawed = 0.0
        while True:
            before = time.monotonic()
            await asyncio.sleep(min(2 * TICK, self._late.next_look()))
            if (now := time.monotonic()) - before > 2 * TICK + self._timeout / 2:
                thawed = self._busy_at = now  # we were frozen, and the engine with us, no doubt
            beats = [member.heartbeat for member in self._crew.members()]
            overdue = heartbeat.overdue(beats) if self._stage == "running" else 0
            if (late := overdue > 2 * TICK) or now - surveyed > survey.INTERVAL:
                self._take_survey(late, now - surveyed)
                surveyed = now
            if late and await self._late.finds_compiler():
                self._compiled_at = now
            if now - thawed > self._timeout and (reason := await self._verdict(now, overdue)):
                halted = bool(self._stopped_since)
                self._processes.end(Ending("hang", reason, suspect=not halted, halted=halted))
                self.stacks = self._late.stacks()
                for process, stack in self.stacks.items():
                    log.error("process %s was at:\n%s", process, stack)

    async def _verdict(self, now: float, overdue: float) -> str | None:
        for process, since in self._stopped_since.items():
            if now - since > self._timeout:
                return f"process {process} is stopped"
        excused = now - self._compiled_at < self._timeout and overdue < COMPILE_ALLOWANCE
        if overdue > self._timeout and not excused:
            stuck = max(self._crew.members(), key=lambda member: member.heartbeat.overdue())
            return f"no progress for {overdue:.1f} s in process {stuck.name}"
        for since, limit in ((self._busy_at, START_IDLE), (self._moved_at, START_SPINNING)):
            if self._stage == "starting" and now - since > limit * self._patience:
                return f"the start hung: no progress for {now - since:.0f} s while {self._phase}"
        if self._may_be_quick() and await self._late.finds_step_stuck():
            return "a step stood still for far longer than such steps take"
        return None

    def _take_survey(self, late: bool, elapsed: float) -> None:
        self._survey.take(starting := self._stage != "running", late)
        self._compiled_at = max(self._compiled_at, self._survey.compiled_at)
        stopped = [*map(str, self._survey.stopped)]
        stopped += [f"{pid} on host {n}" for n, p in self._pulses.items() for pid in p.stopped]
        self._stopped_since = {p: self._stopped_since.get(p, time.monotonic()) for p in stopped}
        if starting:
            self._measure_start(elapsed)

    def _measure_start(self, elapsed: float) -> None:
        parts = [self._survey.usage, *(pulse.usage for pulse in self._pulses.values())]
        seconds, data = sum(part.seconds for part in parts), sum(part.data for part in parts)
        before, self._usage = self._usage, Usage(seconds, data, any(p.runnable for p in parts))
        if abs(data - self._data) > DATA_STEP:  # a download or a load, however slow
            self._data = data
            self._moved_at = self._busy_at = time.monotonic()
        elif seconds - before.seconds > BUSY_SHARE * elapsed or (
            before.runnable and self._usage.runnable  # on a busy host, or a slow disk
        ):
            self._busy_at = time.monotonic()
