"""What the kernel can tell of an engine's processes on this host."""

import time
from contextlib import suppress
from pathlib import Path

import psutil

from shadow_core.keeper.engine_processes import EngineProcesses, death_of, was_killed
from shadow_core.monitoring.heartbeat import TICK
from shadow_core.protocol.hosts import Load, Usage

INTERVAL = 1.0


def _usage(processes: list[psutil.Process]) -> Usage:
    seconds, data, runnable = 0.0, 0, False
    for process in processes:
        with suppress(psutil.Error, OSError):
            runnable |= process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
            seconds += sum(process.cpu_times()[:4])
            data += process.memory_info().rss
            data += (io := process.io_counters()).read_bytes + io.write_chars
    return Usage(seconds, data, runnable)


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


class Survey:
    def __init__(self, processes: EngineProcesses) -> None:
        self._processes = processes
        self._known: list[psutil.Process] = []
        self._helper_seconds: dict[int, float] = {}
        self.usage = Usage()  # while it starts
        self.stopped: list[int] = []
        self.compiled_at = 0.0

    def take(self, starting: bool, late: bool = False) -> None:
        if late or starting:  # listing them reads all of /proc, so an idle engine's are not
            with suppress(OSError, psutil.Error):  # we are out of descriptors for now
                self._known = self._processes.all()
        if starting:
            self.usage = _usage(self._known)
        linked = {process.pid for process in self._processes.linked}
        self.stopped, seconds = [], {}
        for process in self._known:
            with suppress(psutil.Error, OSError):
                status = process.status()
                if status == psutil.STATUS_STOPPED:
                    self.stopped.append(process.pid)
                elif status == psutil.STATUS_ZOMBIE and starting and was_killed(process):
                    self._processes.end(death_of(process.pid))
                elif late and process.pid not in linked and process.ppid() in linked:
                    family = [process, *process.children(recursive=True)]
                    seconds[process.pid] = _usage(family).seconds
        # A child that is using the processor is a compiler that the engine waits for.
        if any(
            used - self._helper_seconds.get(pid, used) > TICK / 10 for pid, used in seconds.items()
        ):
            self.compiled_at = time.monotonic()
        self._helper_seconds = seconds

    def load(self) -> Load:
        """What cannot be read counts as a wait for the disk, which excuses a late step."""
        try:
            ranks = [psutil.Process(pid) for pid in self._processes.device_pids()]
            helpers = [child for rank in ranks for child in rank.children(recursive=True)]
        except (OSError, psutil.Error):
            return Load(0, 0, 0, on_disk=True)
        (ran, waited, on_disk), (helped, _, helper_on_disk) = map(_scheduling, (ranks, helpers))
        return Load(ran, waited, helped, on_disk or helper_on_disk)
