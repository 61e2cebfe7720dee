"""An engine's processes on this host. The death of any one ends them all."""

import asyncio
import ctypes
import os
import resource
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from shadow_core.base import kernel
from shadow_core.base.processes import (
    CRASH_SIGNALS,
    Child,
    Line,
    background,
    describe_exit,
    readable,
)
from shadow_core.base.settings import IN_ENGINE_VARIABLE, Spec
from shadow_core.keeper import priority
from shadow_core.keeper.crew import Member
from shadow_core.monitoring.heartbeat import Heartbeat
from shadow_core.protocol import editions, records, transport
from shadow_core.protocol.engine import EngineRequest, EngineSettings, Event, Fail
from shadow_core.protocol.history import Ending
from shadow_core.protocol.records import Answer, Record
from shadow_core.protocol.transport import Channel

GONE_DEADLINE = 120.0
_PR_SET_CHILD_SUBREAPER = 36
_NO_CORE = 1  # as a limit. Unlike 0, it also stops a dump to a program, such as systemd's.
_FIRST_VICTIM = b"1000"  # the highest oom_score_adj


@dataclass(eq=False, kw_only=True)
class LinkedProcess(Member):
    tether: int
    handles: tuple[int, int]  # its pidfd and its heartbeat's descriptor, for other keepers


def _stat(pid: int) -> tuple[str, int]:
    """A process's name, and its exit code once it has begun to die. 0 where that is not known."""
    try:
        name, _, fields = Path(f"/proc/{pid}/stat").read_bytes().partition(b"(")[2].rpartition(b")")
        code = os.waitstatus_to_exitcode(int(fields.split()[-1]))
        return f"process {pid} ({name.decode(errors='replace')})", code
    except (OSError, ValueError, IndexError):
        return f"process {pid}", 0


def was_killed(zombie: psutil.Process) -> bool:
    return _stat(zombie.pid)[1] == -signal.SIGKILL


def death_of(pid: int, known_code: int = 0) -> Ending:
    name, code = _stat(pid)
    code = known_code or code
    reason = f"{name} {describe_exit(code) if code else 'died'}"
    crashed = code > 0 or -code in CRASH_SIGNALS
    return Ending("killed", reason, suspect=crashed, crashed=crashed)


class EngineProcesses:
    def __init__(
        self,
        spec: Spec,
        settings: EngineSettings,
        on_message: Callable[[Member, Record], None],
        on_end: Callable[[Ending], None],
        outsider: Callable[[], int | None],
    ) -> None:
        """`on_end` is called once, on whichever thread saw the end first.

        `outsider` gives a child of the keeper's that is no part of the engine.
        """
        self._on_message, self._on_end, self._outsider = on_message, on_end, outsider
        self._once = threading.Lock()
        self._usual_score = Path("/proc/self/oom_score_adj").read_bytes()
        self._lowered = False
        self.linked: list[LinkedProcess] = []
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans stay in sight
        env = {IN_ENGINE_VARIABLE: records.encode(settings).decode(), "PYTHONUNBUFFERED": "1"}
        env[editions.VARIABLE] = spec.options.edition
        env["PYTHONFAULTHANDLER"] = os.environ.get("PYTHONFAULTHANDLER", "1")  # for crash reports
        self._top = Child(spec.command, env | spec.env, speaker=settings.engine)
        if not spec.options.core_dumps:  # a process is not dead until its core is written
            with suppress(OSError, ValueError):  # it is gone, or may dump none anyway
                most = resource.getrlimit(resource.RLIMIT_CORE)[1]
                resource.prlimit(self._top.pid, resource.RLIMIT_CORE, (_NO_CORE, most))
        self._watches = [background(self._watch_top())]

    def all(self) -> list[psutil.Process]:
        return [p for p in psutil.Process().children(recursive=True) if p.pid != self._outsider()]

    def last_errors(self) -> list[Line]:
        return list(self._top.last_errors)

    def device_pids(self) -> list[int]:
        return [process.pid for process in self.linked if process.device]

    def set_expendable(self, expendable: bool) -> None:
        """When the host runs out of memory, a shadow should go before the engine that serves."""
        with suppress(OSError, psutil.Error):
            for process in self.all():
                with suppress(OSError):
                    score = _FIRST_VICTIM if expendable else self._usual_score
                    Path(f"/proc/{process.pid}/oom_score_adj").write_bytes(score)

    def set_lowered(self, lowered: bool) -> None:
        """Of their priority, which threads and processes that they start later inherit."""
        if lowered != self._lowered:
            self._lowered, threads = lowered, []
            with suppress(OSError, psutil.Error):
                for process in self.all():
                    with suppress(psutil.Error):
                        threads += [thread.id for thread in process.threads()]
            priority.set_lowered(self._top.pid, threads, lowered)

    def end(self, ending: Ending) -> None:
        if self._once.acquire(blocking=False):
            self._top.kill()
            transport.close_all(process.tether for process in self.linked)  # MPI leaves the group
            self._on_end(ending)

    async def gone(self) -> None:
        """Wait until every process has been reaped, which is when its memory is back."""
        for watch in self._watches:
            watch.cancel()
        with suppress(TimeoutError):  # stuck in the driver, say: it must not hold up a new engine
            async with asyncio.timeout(GONE_DEADLINE):
                await self._top.exited()
                self._top.reap()
                while left := self.all():
                    for process in left:
                        with suppress(psutil.Error, ChildProcessError):
                            process.kill()
                            os.waitpid(process.pid, os.WNOHANG)
                    await asyncio.sleep(0.01)

    async def attend(self, channel: Channel, pid: int, tether: int, shared: int) -> None:
        """Listen to one process for as long as it lives."""
        handles = kernel.pidfd(pid), shared
        process = LinkedProcess(
            pid=pid, send=channel.send, heartbeat=Heartbeat(shared), tether=tether, handles=handles
        )
        self.linked.append(process)

        def watch() -> None:
            while not process.heartbeat.is_dead(wait=3600):
                pass
            self.end(death_of(pid))

        threading.Thread(target=watch, daemon=True).start()
        while True:
            message: Record = (await channel.next(Event, EngineRequest, Answer))[0]
            if isinstance(message, Fail):
                reason = f"{_stat(pid)[0]} raised " * message.raised + message.reason
                # Once its only device is quiet, a successor need not wait for it to be gone.
                quiet = message.is_quiet and len(self.device_pids()) == 1
                flags = message.suspect, message.transient
                self.end(Ending("error", reason, *flags, is_quiet=quiet))
            else:
                self._on_message(process, message)

    def watch_helpers(self) -> None:
        """From now on the top process's other children, a detokeniser say, are vital too."""
        linked = {process.pid for process in self.linked}
        for helper in psutil.Process(self._top.pid).children():
            with suppress(OSError, psutil.Error):
                ended = helper.status() == psutil.STATUS_ZOMBIE and not was_killed(helper)
                if helper.pid not in linked and not ended:
                    watch = self._watch_helper(helper.pid, kernel.pidfd(helper.pid))
                    self._watches.append(background(watch))

    async def _watch_helper(self, pid: int, pidfd: int) -> None:
        await readable(pidfd)
        self.end(death_of(pid))

    async def _watch_top(self) -> None:
        if (code := await self._top.exited()) < 0:
            self.end(death_of(self._top.pid, code))
        else:
            reason = f"the engine exited with status {code}; its log is above"
            self.end(Ending("error", reason, transient=False))
