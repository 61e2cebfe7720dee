"""Telling a hung engine from one that is idle, starting, on a long step or compiling."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, NamedTuple

import psutil

from shadow_core.base.logs import log
from shadow_core.keeper.engine_processes import EngineProcesses, death_of, was_killed
from shadow_core.keeper.late_steps import LateSteps
from shadow_core.monitoring import heartbeat
from shadow_core.monitoring.heartbeat import TICK
from shadow_core.protocol.history import Ending

SURVEY_INTERVAL = 1.0
COMPILE_ALLOWANCE = 600.0
# In hang timeouts: how long a start may do nothing at all, and how long it may only compute.
# Both double with each start in a row that hung, in case it was only waiting for something slow.
START_IDLE, START_SPINNING = 12, 360
BUSY_SHARE = 0.1  # of a core; an idle engine's polling takes less
DATA_STEP = 1 << 20


class _Usage(NamedTuple):
    seconds: float
    data: int  # bytes written or fetched from disk, and bytes in memory
    runnable: bool

    @classmethod
    def of(cls, processes: list[psutil.Process]) -> "_Usage":
        seconds, data, runnable = 0.0, 0, False
        for process in processes:
            with suppress(psutil.Error, OSError):
                runnable |= process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
                seconds += sum(process.cpu_times()[:4])
                data += process.memory_info().rss
                data += (io := process.io_counters()).read_bytes + io.write_chars
        return cls(seconds, data, runnable)


class Watchdog:
    """A start gives no heartbeat, so it is judged by what its processes use."""

    def __init__(
        self,
        processes: EngineProcesses,
        timeout: float,
        earlier_hangs: int,
        may_be_quick: Callable[[], bool],
    ) -> None:
        self._late, self._may_be_quick = LateSteps(processes), may_be_quick
        self._processes, self._timeout = processes, timeout
        self._patience = timeout * 2 ** min(earlier_hangs, 8)
        self._stage: Literal["starting", "waiting", "running"] = "starting"
        self._phase = ""
        self._compiled_at = self._moved_at = self._busy_at = time.monotonic()
        self._usage, self._data = _Usage(0, 0, False), 0
        self._helper_seconds: dict[int, float] = {}
        self._stopped_since: dict[int, float] = {}
        self._known: list[psutil.Process] = []
        self.stacks: dict[int, str] = {}  # by process, once it has found a hang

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
            beats = [process.heartbeat for process in self._processes.linked]
            overdue = heartbeat.overdue(beats) if self._stage == "running" else 0
            if (late := overdue > 2 * TICK) or now - surveyed > SURVEY_INTERVAL:
                with suppress(OSError, psutil.Error):  # we are out of descriptors for now
                    self._survey(late, now - surveyed)
                surveyed = now
            if late and await self._late.finds_compiler():
                self._compiled_at = now
            if now - thawed > self._timeout and (reason := await self._verdict(now, overdue)):
                halted = bool(self._stopped_since)
                self._processes.end(Ending("hang", reason, suspect=not halted, halted=halted))
                self.stacks = self._late.stacks()
                for pid, stack in self.stacks.items():
                    log.error("process %d was at:\n%s", pid, stack)

    async def _verdict(self, now: float, overdue: float) -> str | None:
        for pid, since in self._stopped_since.items():
            if now - since > self._timeout:
                return f"process {pid} is stopped"
        excused = now - self._compiled_at < self._timeout and overdue < COMPILE_ALLOWANCE
        if overdue > self._timeout and not excused:
            stuck = max(self._processes.linked, key=lambda process: process.heartbeat.overdue())
            return f"no progress for {overdue:.1f} s in process {stuck.pid}"
        for since, limit in ((self._busy_at, START_IDLE), (self._moved_at, START_SPINNING)):
            if self._stage == "starting" and now - since > limit * self._patience:
                return f"the start hung: no progress for {now - since:.0f} s while {self._phase}"
        if self._may_be_quick() and await self._late.finds_step_stuck():
            return "a step stood still for far longer than such steps take"
        return None

    def _survey(self, late: bool, elapsed: float) -> None:
        starting = self._stage != "running"
        if late or starting:  # listing them reads all of /proc, so an idle engine's are not
            self._known = self._processes.all()
        if starting:
            self._measure_start(elapsed)
        linked = {process.pid for process in self._processes.linked}
        stopped, seconds = {}, {}
        for process in self._known:
            with suppress(psutil.Error, OSError):
                status = process.status()
                if status == psutil.STATUS_STOPPED:
                    stopped[process.pid] = self._stopped_since.get(process.pid, time.monotonic())
                elif status == psutil.STATUS_ZOMBIE and starting and was_killed(process):
                    self._processes.end(death_of(process.pid))
                elif late and process.pid not in linked and process.ppid() in linked:
                    family = [process, *process.children(recursive=True)]
                    seconds[process.pid] = _Usage.of(family).seconds
        # A child that is using the processor is a compiler that the engine waits for.
        if any(
            used - self._helper_seconds.get(pid, used) > TICK / 10 for pid, used in seconds.items()
        ):
            self._compiled_at = time.monotonic()
        self._stopped_since, self._helper_seconds = stopped, seconds

    def _measure_start(self, elapsed: float) -> None:
        before, self._usage = self._usage, _Usage.of(self._known)
        if abs(self._usage.data - self._data) > DATA_STEP:  # a download or a load, however slow
            self._data = self._usage.data
            self._moved_at = self._busy_at = time.monotonic()
        elif self._usage.seconds - before.seconds > BUSY_SHARE * elapsed or (
            before.runnable and self._usage.runnable  # on a busy host, or a slow disk
        ):
            self._busy_at = time.monotonic()
