"""Asking a late engine what it is doing."""

import asyncio
import math
import time
from contextlib import suppress
from pathlib import Path

import psutil

from shadow_core.keeper.engine_processes import EngineProcesses
from shadow_core.monitoring import heartbeat
from shadow_core.protocol.engine import Explain, Whereabouts

WATCH_FOR = 0.5  # the last seconds before a step is late
ANSWER_WITHIN = 0.1
STARVED_SHARE = 0.5  # of the time that a process's threads wanted a core, they had none
_BUSY = 0.05  # of the time watched


def _scheduling(processes: list[psutil.Process]) -> tuple[float, float, bool]:
    """Seconds that their threads have run and have waited to, and whether one waits for a disk."""
    ran, waited, on_disk = 0, 0, False
    for process in processes:
        with suppress(OSError, psutil.Error):
            on_disk |= process.status() == psutil.STATUS_DISK_SLEEP
            for thread in Path(f"/proc/{process.pid}/task").iterdir():
                running, waiting, _ = (thread / "schedstat").read_text().split()
                ran, waited = ran + int(running), waited + int(waiting)
    return ran / 1e9, waited / 1e9, on_disk


class LateSteps:
    def __init__(self, processes: EngineProcesses) -> None:
        self._processes = processes
        self._seen: dict[int, Whereabouts] = {}
        self._seen_at = 0.0

    async def _look(self) -> dict[int, Whereabouts]:
        """Those that answer. One that holds Python's lock cannot."""
        asked = {p.pid: self._processes.ask(p, Explain()) for p in self._processes.takers(Explain)}
        tasks = {pid: asyncio.ensure_future(answer) for pid, answer in asked.items()}
        if tasks:
            await asyncio.wait(tasks.values(), timeout=ANSWER_WITHIN)
        self._seen = {pid: task.result() for pid, task in tasks.items() if not task.cancel()}
        self._seen_at = time.monotonic()
        return self._seen

    async def finds_compiler(self) -> bool:
        return any(seen.is_compiling for seen in (await self._look()).values())

    def _step_due(self) -> float:
        return heartbeat.step_due([process.heartbeat for process in self._processes.linked])

    def next_look(self) -> float:
        """Seconds until the step in hand should be watched."""
        seconds = self._step_due() - WATCH_FOR - time.monotonic()
        return seconds + 0.005 if seconds > 0 else math.inf

    async def finds_step_stuck(self) -> bool:
        """True if it is late, a rank has stood at one instruction, and nothing explains that."""
        if (due := self._step_due()) > time.monotonic() + WATCH_FOR:
            return False
        devices = [p.pid for p in self._processes.linked if p.device]
        with suppress(OSError, psutil.Error):
            ranks = [psutil.Process(pid) for pid in devices]
            helpers = [child for rank in ranks for child in rank.children(recursive=True)]
            first, before = await self._look(), [*map(_scheduling, (ranks, helpers))]
            await asyncio.sleep(WATCH_FOR)
            last, after = await self._look(), [*map(_scheduling, (ranks, helpers))]
            (ran, waited), (helped, _) = (
                (now[0] - then[0], now[1] - then[1])
                for then, now in zip(before, after, strict=True)
            )
            excused = (
                waited > max(STARVED_SHARE * (ran + waited), _BUSY * WATCH_FOR)
                or helped > _BUSY * WATCH_FOR
                or any(on_disk for *_, on_disk in (*before, *after))
                or any(seen.is_compiling for seen in (*first.values(), *last.values()))
                or not first.keys() & last.keys() >= {*devices}
            )
            if self._step_due() == due and not excused:
                return any(first[pid].place == last[pid].place for pid in devices)
        return False

    def stacks(self) -> dict[int, str]:
        """By process, if they were seen just now."""
        is_fresh = time.monotonic() < self._seen_at + WATCH_FOR
        return {pid: seen.stack for pid, seen in self._seen.items() if is_fresh}
