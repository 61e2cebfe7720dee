"""An engine's processes, as seen by their keeper. The death of any one ends them all."""

import asyncio
import ctypes
import itertools
import json
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from shadow_core.base.errors import ShadowError
from shadow_core.base.folder import Folder
from shadow_core.base.processes import Child
from shadow_core.base.settings import FILES_VARIABLE, IN_ENGINE_VARIABLE, Spec
from shadow_core.monitoring.heartbeat import Heartbeat
from shadow_core.protocol import transport
from shadow_core.protocol.transport import Channel, Message

_PR_SET_CHILD_SUBREAPER = 36


@dataclass(frozen=True)
class Ending:
    cause: str  # killed, error, hang, switchover or stopped
    reason: str
    suspect: bool = False  # the KV cache may be damaged
    transient: bool = True  # another start may well succeed
    at: float = field(default_factory=time.monotonic)

    @property
    def planned(self) -> bool:
        return self.cause in ("switchover", "stopped")


@dataclass
class LinkedProcess:
    pid: int
    channel: Channel
    heartbeat: Heartbeat
    tether: int
    orders: set[str] = field(default_factory=set)
    device: str | None = None


def was_killed(zombie: psutil.Process) -> bool:
    status = int(Path(f"/proc/{zombie.pid}/stat").read_text().split()[-1])
    return os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGKILL


def _copies(files: dict[str, str]) -> dict[str, str]:
    """They are in this process's memory, where nobody can edit or delete them."""
    paths = {}
    for path, text in files.items():
        fd = os.memfd_create("shadow-engine-file")
        os.write(fd, text.encode(errors="surrogateescape"))
        paths[path] = f"/proc/{os.getpid()}/fd/{fd}"
    return paths


class EngineProcesses:
    def __init__(
        self,
        folder: Folder,
        engine: str,
        spec: Spec,
        cautious: bool,
        on_event: Callable[[LinkedProcess, Message], None],
        on_end: Callable[[Ending], None],
    ) -> None:
        """`on_end` is called once, on whichever thread saw the end first."""
        self._home = folder.engines / engine
        self._on_event, self._on_end = on_event, on_end
        self._once = threading.Lock()
        self._numbers = itertools.count()
        self._awaited: dict[int, asyncio.Future[Any]] = {}
        self._watches: list[asyncio.Task[None]] = []
        self.linked: list[LinkedProcess] = []
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans stay in sight
        settings = {
            "dir": str(folder.path),
            "engine": engine,
            "kv": spec.options.kv,
            "cautious": cautious,
        }
        env = {IN_ENGINE_VARIABLE: json.dumps(settings), "PYTHONUNBUFFERED": "1"}
        env |= spec.env | {FILES_VARIABLE: json.dumps(_copies(spec.files))}
        self._top = Child(spec.command, env, speaker=engine)
        self._watches.append(asyncio.create_task(self._watch_top()))

    def all(self) -> list[psutil.Process]:
        return psutil.Process().children(recursive=True)

    def end(self, ending: Ending) -> None:
        if self._once.acquire(blocking=False):
            self._top.kill()
            transport.close_all(process.tether for process in self.linked)  # MPI leaves the group
            self._on_end(ending)

    async def gone(self) -> None:
        """Wait until every process has been reaped, which is when its memory is back."""
        for watch in self._watches:
            watch.cancel()
        await self._top.exited()
        self._top.reap()
        while left := self.all():
            for process in left:
                with suppress(psutil.Error, ChildProcessError):
                    process.kill()
                    os.waitpid(process.pid, os.WNOHANG)
            await asyncio.sleep(0.01)

    async def attend(self, channel: Channel, greeting: Message, tether: int) -> None:
        """Listen to one process for as long as it lives."""
        pid = greeting["pid"]
        process = LinkedProcess(pid, channel, Heartbeat(self._home / f"{pid}.heartbeat"), tether)
        self.linked.append(process)

        def watch() -> None:
            process.heartbeat.wait_for_death()
            self.end(Ending("killed", f"process {pid} died"))

        threading.Thread(target=watch, daemon=True).start()
        while True:
            message, _ = await channel.next()
            match message["op"]:
                case "offer":
                    process.orders.update(message["orders"])
                case "done":
                    if not (result := self._awaited.pop(message["id"])).cancelled():
                        result.set_result(message["result"])
                case "fail":
                    transient = message.get("transient", False)
                    self.end(Ending("error", message["reason"], message["suspect"], transient))
                case _:
                    self._on_event(process, message)

    async def tell(self, process: LinkedProcess, op: str, **arguments: Any) -> Any:
        number = next(self._numbers)
        result = self._awaited[number] = asyncio.get_running_loop().create_future()
        with suppress(OSError):  # then it is dead, and the engine is about to end
            process.channel.send({"op": op, "id": number, "arguments": arguments})
        return await result

    def takers(self, op: str) -> list[LinkedProcess]:
        return [process for process in self.linked if op in process.orders]

    async def order(self, op: str, **arguments: Any) -> list[Any]:
        """Give an order to each process that takes it, and return their results."""
        if not (takers := self.takers(op)):
            raise ShadowError(f"no process of the engine can {op}: one of its hooks never fired")
        return await asyncio.gather(*(self.tell(process, op, **arguments) for process in takers))

    def watch_helpers(self) -> None:
        """From now on the top process's other children, a detokeniser say, are vital too."""
        joined = {process.pid for process in self.linked}
        for helper in psutil.Process(self._top.pid).children():
            with suppress(OSError, psutil.Error):
                ended = helper.status() == psutil.STATUS_ZOMBIE and not was_killed(helper)
                if helper.pid not in joined and not ended:
                    watch = self._watch_helper(helper.pid, os.pidfd_open(helper.pid))
                    self._watches.append(asyncio.create_task(watch))

    async def _watch_helper(self, pid: int, pidfd: int) -> None:
        await transport.readable(pidfd)
        self.end(Ending("killed", f"process {pid} died"))

    async def _watch_top(self) -> None:
        if (code := await self._top.exited()) < 0:
            self.end(Ending("killed", f"process {self._top.pid} got {signal.strsignal(-code)!r}"))
        else:
            reason = f"the engine exited with status {code}; its log is above"
            self.end(Ending("error", reason, transient=False))
