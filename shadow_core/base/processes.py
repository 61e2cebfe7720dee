"""Starting processes that cannot outlive us, and running our own."""

import asyncio
import fcntl
import os
import resource
import select
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from typing import IO, Any, NamedTuple, NoReturn

import uvloop

from shadow_core.base import kernel, logs
from shadow_core.base.errors import EXIT_DIED, EXIT_REFUSED, ShadowError, TransientError

TETHER_VARIABLE = "SHADOW_ENGINE_TETHER"
BEAT_VARIABLE = "SHADOW_ENGINE_BEAT"  # a pipe by which a child shows that its event loop turns
BEAT_INTERVAL = 0.5
LAST_LINES, LONGEST_LINE = 500, 1000
CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
STOP_NOW = signal.SIGUSR1  # SIGINT would print a traceback in a child that is still importing


def tether(read_end: int, group: int) -> None:
    """Have the kernel kill a process group when this pipe's write end closes.

    It needs no code of ours to run, so it works after SIGKILL and on stopped processes.
    """
    fcntl.fcntl(read_end, fcntl.F_SETOWN, -group)
    fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)


def module_command(module: str, *args: str) -> list[str]:
    return [sys.executable, "-P", "-m", module, *args]


def raise_descriptor_limit() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def path_for_others(fd: int) -> str:
    """Where other processes can open this descriptor's file, for as long as it is open here."""
    return f"/proc/{os.readlink('/proc/self')}/fd/{fd}"


def container() -> int:
    """The same number for all processes of one container."""
    return os.stat("/proc/self/ns/mnt").st_ino


def describe_exit(code: int) -> str:
    """`code` is an exit status, or a signal's number with a minus."""
    if code >= 0:
        return f"exited with status {code}"
    return f"died of {signal.Signals(-code).name if -code in [*signal.Signals] else -code}"


async def readable(fd: int) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    loop.add_reader(fd, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(fd)


class Line(NamedTuple):
    at: float  # on the monotonic clock
    text: str


class Child:
    """A process group of our own making. `speaker` is put before each line that it prints."""

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        fds: Sequence[int] = (),
        speaker: str | None = None,
        cwd: str | None = None,
    ) -> None:
        read_end, self._tether = os.pipe()
        output = subprocess.PIPE if speaker else None
        try:
            self._process = subprocess.Popen(
                command,
                env={**os.environ, **env, TETHER_VARIABLE: str(read_end)},
                pass_fds=[read_end, *fds],
                cwd=cwd,
                start_new_session=True,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
            self.pid = self._process.pid
            tether(read_end, self.pid)
        except OSError:
            os.close(self._tether)
            raise
        finally:
            os.close(read_end)
        self.last_errors: deque[Line] = deque(maxlen=LAST_LINES)  # of its stderr, with a speaker
        self._relays = [
            threading.Thread(target=self._relay, args=(source, target, speaker), daemon=True)
            for source, target in [(self._process.stdout, 1), (self._process.stderr, 2)]
            if source
        ]
        for relay in self._relays:
            relay.start()

    def _relay(self, source: IO[bytes], target: int, speaker: str) -> None:
        with source:
            for line in iter(lambda: source.readline(1 << 20), b""):
                logs.relay(target, speaker, line)
                if target == 2:
                    text = line[:LONGEST_LINE].decode(errors="replace").rstrip()
                    self.last_errors.append(Line(time.monotonic(), text))

    def signal(self, number: int) -> None:
        if self._process.returncode is None:
            os.kill(self.pid, number)

    def cut_tether(self) -> None:
        """What our own death would do."""
        os.close(self._tether)

    def kill(self) -> None:
        # Until it is reaped the leader keeps the group's id from being given to a stranger.
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    async def exited(self) -> int:
        """The leader's exit code, negative for a signal. It is left unreaped."""
        while True:
            with suppress(OSError):  # out of descriptors, which says nothing of the child
                pidfd = kernel.pidfd(self.pid)
                break
            await asyncio.sleep(0.1)
        try:
            await readable(pidfd)
        finally:
            os.close(pidfd)
        result = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        assert result is not None
        return result.si_status if result.si_code == os.CLD_EXITED else -result.si_status

    def reap(self) -> None:
        """End what is left of a group whose leader has exited, and print its last lines."""
        self.kill()
        self._process.wait()
        self.cut_tether()
        for relay in self._relays:
            relay.join(1)


def on_stop(stop: Callable[[bool], object]) -> None:
    """Call `stop(True)`, to drain, at a first SIGTERM, and `stop(False)` at any other request."""
    loop = asyncio.get_running_loop()

    def drain() -> None:
        loop.add_signal_handler(signal.SIGTERM, stop, False)
        stop(True)

    loop.add_signal_handler(signal.SIGTERM, drain)
    for number in (signal.SIGINT, STOP_NOW):
        loop.add_signal_handler(number, stop, False)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup means what it says
        loop.add_signal_handler(signal.SIGHUP, stop, False)


def _leave(code: int) -> NoReturn:
    logs.flush()
    os._exit(code)  # threads may be waiting for locks that will never be free


_background: set[asyncio.Task[None]] = set()


def background(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Run work whose failure ends this process, since nobody would notice that it had stopped."""

    def finish(task: asyncio.Task[None]) -> None:
        _background.discard(task)
        if not task.cancelled() and task.exception() is not None:
            logs.log.error("a task of this process failed", exc_info=task.exception())
            _leave(EXIT_DIED)

    task = asyncio.create_task(work)
    _background.add(task)
    task.add_done_callback(finish)
    return task


async def _beat(fd: int) -> None:
    while True:
        with suppress(OSError):
            os.write(fd, b".")
        await asyncio.sleep(BEAT_INTERVAL)


def run(speaker: str, main: Coroutine[Any, Any, int]) -> NoReturn:
    """The whole life of one of our processes."""
    logs.configure(speaker)
    raise_descriptor_limit()
    parent, beat = os.environ.pop(TETHER_VARIABLE, None), os.environ.pop(BEAT_VARIABLE, None)
    if parent and select.select([int(parent)], [], [], 0)[0]:
        os._exit(1)  # the parent died before it could tether us

    async def live() -> None:
        if beat:
            background(_beat(int(beat)))
        try:
            _leave(await main)
        except ShadowError as error:
            logs.log.error("%s", error)
            _leave(EXIT_DIED if isinstance(error, TransientError) else EXIT_REFUSED)
        except Exception:
            logs.log.exception("this process failed")
            _leave(EXIT_DIED)

    uvloop.run(live())
    raise AssertionError
