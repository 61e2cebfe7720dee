"""An engine's top process: it starts the engine, holds its locks and answers for it.

It is small, so its own death is quick, and the kernel then kills the engine.
"""

import argparse
import asyncio
import os
import secrets
import shutil
import signal
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from shadow_core.base import processes
from shadow_core.base.errors import EXIT_DIED, EXIT_REFUSED, ShadowError
from shadow_core.base.folder import Folder, is_locked, try_lock, write_json
from shadow_core.base.logs import log
from shadow_core.base.settings import DRAIN_TIMEOUT, Spec
from shadow_core.keeper.election import Lock, in_thread
from shadow_core.keeper.engine_processes import Ending, EngineProcesses, LinkedProcess
from shadow_core.keeper.fence import Term
from shadow_core.keeper.lifecycle import EarlyParkingLifecycle, Lifecycle
from shadow_core.keeper.public_address import PublicAddress
from shadow_core.keeper.watchdog import Watchdog
from shadow_core.monitoring import roster
from shadow_core.protocol import history, transport
from shadow_core.protocol.transport import Channel, Message

PROGRESS_INTERVAL = 15.0


def container() -> int:
    """The same number for all processes of one container."""
    return os.stat("/proc/self/ns/mnt").st_ino


def _move_in(folder: Folder, engine: str) -> None:
    """Make this engine's folder, and remove those of dead engines that never served."""
    for other in folder.engine_ids():
        home = folder.engines / other
        if not is_locked(home) and Term.load(home) is None:
            shutil.rmtree(home, ignore_errors=True)
    draft = folder.engines / f".{engine}"
    draft.mkdir(exist_ok=True)
    try_lock(draft)
    draft.rename(folder.engines / engine)


class Keeper:
    def __init__(self, folder: Folder, engine: str, spec: Spec, address: PublicAddress) -> None:
        self._folder, self._engine, self._spec, self._address = folder, engine, spec, address
        self._loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[Ending] = self._loop.create_future()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._watchers: set[Channel] = set()
        self._role, self._phase, self._closing = "starting", "importing", False
        self._started, self._parked = time.time(), False
        self._start_lock = Lock(folder.path)
        self._turn: asyncio.Future[None] | None = None
        self._lifecycle = (EarlyParkingLifecycle if spec.parks_early else Lifecycle)(
            folder, engine, spec
        )
        _move_in(folder, engine)
        self._spawn(transport.serve(transport.listen(folder.keeper_socket(engine)), self._converse))
        self._processes = EngineProcesses(
            folder, engine, spec, folder.failed_start.exists(), self._hear, self._on_end
        )
        self._watchdog = Watchdog(self._processes, spec.options.hang_timeout)

    async def run(self) -> int:
        processes.on_stop(lambda drain: self._spawn(self._stop(drain)))
        self._spawn(self._watchdog.run())
        self._spawn(self._show_progress())
        life = self._spawn(self._live())
        ending = await self._ended
        life.cancel()
        self._announce()
        await self._address.close()
        await self._processes.gone()
        if self._lifecycle.term is None:
            shutil.rmtree(self._folder.engines / self._engine, ignore_errors=True)
        if ending.cause == "stopped":
            log.info("stopped")
            return 0
        if self._role != "starting":
            log.warning("ended (%s): %s", ending.cause, ending.reason)
            return EXIT_DIED
        if not ending.transient:
            write_json(self._folder.failed_start, ending.reason)
        log.error("could not start: %s", ending.reason)
        return EXIT_DIED if ending.transient else EXIT_REFUSED

    async def _live(self) -> None:
        lifecycle, children = self._lifecycle, self._processes
        await lifecycle.park(children, self._progress)
        children.watch_helpers()
        self._parked = True
        self._watchdog.started = not self._spec.parks_early
        if not lifecycle.is_unopposed():
            self._start_lock.give_up()
            self._become("shadow")
            log.info("armed after %.1f s", time.time() - self._started)
        await lifecycle.win()
        failover = await lifecycle.take_over(children)
        self._become("active")
        self._watchdog.started = True
        self._start_lock.give_up()
        history.record(self._folder, failover)
        if failover is None:
            log.info("active after %.1f s", time.time() - self._started)
        else:
            log.warning(
                "took over from %(from)s (%(cause)s): cache %(cache)s, phases in ms %(phases_ms)s",
                failover,
            )
        assert lifecycle.term is not None
        self._spawn(self._address.open(lifecycle.term, lifecycle.fence.terms))
        await lifecycle.settle(children)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run work whose failure ends the engine."""

        def finish(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if task.cancelled() or (error := task.exception()) is None:
                return
            if isinstance(error, ShadowError):
                self._processes.end(Ending("error", str(error), transient=False))
            elif isinstance(error, TimeoutError):
                self._processes.end(Ending("hang", f"timed out while {self._phase}"))
            elif not self._ended.done():
                log.error("failed while %s", self._phase, exc_info=error)
                self._processes.end(Ending("error", repr(error)))

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(finish)
        return task

    def _on_end(self, ending: Ending) -> None:
        self._loop.call_soon_threadsafe(self._ended.set_result, ending)
        with suppress(OSError):  # a successor may have cleared our folder already
            self._lifecycle.step_down(ending)

    def _hear(self, process: LinkedProcess, message: Message) -> None:
        match message["op"]:
            case "progress":
                self._progress(message["phase"])
            case "compiling":
                self._watchdog.compiling()
            case "turn":
                process.device = message["device"]
                self._spawn(self._give_turn(process))

    async def _give_turn(self, process: LinkedProcess) -> None:
        if self._turn is None:
            if not self._start_lock.try_take():
                self._progress("waiting for the other engine to start")
            self._turn = asyncio.ensure_future(in_thread(self._start_lock.take))
        self._announce()
        await self._turn
        await self._processes.tell(process, "turn")

    def _progress(self, phase: str) -> None:
        if phase != self._phase:
            self._phase = phase
            log.info("%s", phase)

    async def _show_progress(self) -> None:
        while self._role == "starting":
            log.info("starting: %s (%.0f s)", self._phase, time.time() - self._started)
            await asyncio.sleep(PROGRESS_INTERVAL)

    def _become(self, role: str) -> None:
        self._role, self._phase = role, "parked" if role == "shadow" else "serving"
        self._announce()

    def _state(self) -> Message:
        return {
            "id": self._engine,
            "role": self._role,
            "phase": self._phase,
            "pid": os.getpid(),
            "started": self._started,
            "kv": self._lifecycle.kv,
            "memory": self._lifecycle.memory,
            "devices": sorted(
                {process.device for process in self._processes.linked if process.device}
            ),
            "closing": self._closing,
            "ended": self._ended.done(),
            "since": self._lifecycle.term and self._lifecycle.term.since,
        }

    def _announce(self) -> None:
        for watcher in self._watchers:
            with suppress(OSError):
                watcher.send(self._state())

    async def _converse(self, channel: Channel) -> None:
        message, fds = await channel.next()
        try:
            match message.get("op"):
                case "join":
                    await self._processes.attend(channel, message, *fds)
                case "watch":
                    channel.send(self._state())
                    self._watchers.add(channel)
                    await channel.readable()
                case "witness":
                    self._send_pidfds(channel)
                case op:
                    channel.send(await self._answer(op))
        except ShadowError as error:
            channel.send(transport.failure(error))
        finally:
            self._watchers.discard(channel)

    def _send_pidfds(self, channel: Channel) -> None:
        pidfds: list[int] = []
        try:
            if self._parked and not self._ended.done():
                pidfds.extend(os.pidfd_open(process.pid) for process in self._processes.linked)
            channel.send({}, pidfds)
        finally:
            transport.close_all(pidfds)

    async def _answer(self, op: object) -> Message:
        workers = [process.pid for process in self._processes.linked if process.device]
        match op:
            case "ping":
                return {}
            case "status":
                pids = [os.getpid(), *(process.pid for process in self._processes.all())]
                return self._state() | {
                    "pids": pids,
                    "device_pids": workers,
                    "container": container(),
                    "address": self._spec.listen.url(),
                }
            case "access":
                return {"api_key": self._spec.api_key}
            case "kill":  # as a crash would: the keeper has to notice for itself
                killed_at = time.monotonic()
                os.kill(workers[0], signal.SIGKILL)
                return {"monotonic": killed_at}
            case "switchover":
                await self._hand_over("switchover")
                return {}
        raise ShadowError(f"a keeper has no operation {op!r}")

    async def _check_successor(self) -> None:
        if not any(state["role"] == "shadow" for state in await roster.states(self._folder)):
            raise ShadowError("no shadow is armed, so nothing can take over")

    async def _wait_for_none(self, kind: str) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_TIMEOUT):
                while any(counts[kind] for counts in await self._processes.order("in_flight")):
                    await asyncio.sleep(0.01)
                return True
        return False

    async def _hand_over(self, cause: str) -> None:
        """End the engine at a moment when all that it has in hand can be continued."""
        if self._role != "active" or self._closing:
            raise ShadowError(f"{self._engine} is not active, or is already handing over")
        await self._check_successor()
        self._closing = True
        try:
            self._announce()
            await asyncio.sleep(0.02)  # for requests that the gateway has already sent
            if not await self._wait_for_none("fragile"):
                raise ShadowError(
                    f"responses that cannot be continued were still open after {DRAIN_TIMEOUT:g} s"
                )
            await self._check_successor()
        except ShadowError:
            self._closing = False
            self._announce()
            raise
        self._processes.end(Ending(cause, "it was asked to hand over"))

    async def _stop(self, drain: bool) -> None:
        if self._role == "active":
            if self._spec.options.join and not self._address.is_own:
                await asyncio.sleep(0.2)  # a pod's containers are all signalled at once
                with suppress(ShadowError):
                    return await self._hand_over("stopped")
            await self._address.withdraw()
            if drain:
                log.info("draining for up to %g s", DRAIN_TIMEOUT)
                await self._wait_for_none("all")
        return self._processes.end(Ending("stopped", "it was asked to stop"))


async def keep(engine: str) -> int:
    spec = Spec.take_from_environment()
    assert spec.options.dir is not None
    folder = Folder.create(spec.options.dir)
    address = PublicAddress(folder, engine, spec)
    await address.check()
    return await Keeper(folder, engine, spec, address).run()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("engine", nargs="?", default=f"engine-{secrets.token_hex(3)}")
    name = parser.parse_args().engine
    processes.run(name, keep(name))
