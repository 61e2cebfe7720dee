"""Telling a hung engine from one that is idle, on a long step or compiling."""

import asyncio
import time
from contextlib import suppress

import psutil

from shadow_core.in_engine.keeper_link import COMPILE_ALLOWANCE, TICK
from shadow_core.keeper.engine_processes import Ending, EngineProcesses, was_killed

SURVEY_INTERVAL = 1.0


class Watchdog:
    """Until `started` is set only a stopped or killed process counts, since a start is slow."""

    def __init__(self, processes: EngineProcesses, timeout: float) -> None:
        self._processes, self._timeout = processes, timeout
        self.started = False
        self._compiled_at = 0.0
        self._helper_seconds: dict[int, float] = {}
        self._stopped_since: dict[int, float] = {}
        self._known: list[psutil.Process] = []

    def compiling(self) -> None:
        self._compiled_at = time.monotonic()

    async def run(self) -> None:
        surveyed = 0.0
        while True:
            await asyncio.sleep(2 * TICK)
            now = time.monotonic()
            heartbeats = (process.heartbeat.overdue() for process in self._processes.linked)
            overdue = max(heartbeats, default=0) if self.started else 0
            if (late := overdue > 2 * TICK) or now - surveyed > SURVEY_INTERVAL:
                surveyed = now
                self._survey(late)
            excused = now - self._compiled_at < self._timeout and overdue < COMPILE_ALLOWANCE
            if overdue > self._timeout and not excused:
                self._processes.end(Ending("hang", f"no progress for {overdue:.1f} s"))
            for pid, since in self._stopped_since.items():
                if now - since > self._timeout:
                    self._processes.end(Ending("hang", f"process {pid} is stopped"))

    def _survey(self, late: bool) -> None:
        if late or not self.started:  # listing the tree reads all of /proc, so idle ones do not
            self._known = self._processes.all()
        joined = {process.pid for process in self._processes.linked}
        stopped, seconds = {}, {}
        for process in self._known:
            with suppress(psutil.Error, OSError):
                status = process.status()
                if status == psutil.STATUS_STOPPED:
                    stopped[process.pid] = self._stopped_since.get(process.pid, time.monotonic())
                elif status == psutil.STATUS_ZOMBIE and not self.started and was_killed(process):
                    self._processes.end(Ending("killed", f"process {process.pid} died"))
                elif late and process.pid not in joined and process.ppid() in joined:
                    seconds[process.pid] = sum(
                        sum(p.cpu_times()[:4]) for p in [process, *process.children(recursive=True)]
                    )
        # A child that is using the processor is a compiler that the engine waits for.
        if any(
            used - self._helper_seconds.get(pid, used) > TICK / 10 for pid, used in seconds.items()
        ):
            self.compiling()
        self._stopped_since, self._helper_seconds = stopped, seconds
