"""The process that the user started: it keeps a gateway, GMS, two engines and a spare running."""

import asyncio
import dataclasses
import itertools
import os
import socket
import time
from contextlib import suppress

from shadow_core.base import listener, logs, processes
from shadow_core.base.errors import EXIT_DIED, EXIT_REFUSED, ShadowError, TransientError
from shadow_core.base.folder import Folder, default_path, is_locked, is_occupied, remove_home
from shadow_core.base.logs import log
from shadow_core.base.settings import Spec
from shadow_core.monitoring import sidecar
from shadow_core.monitoring.roster import Roster
from shadow_core.monitoring.sidecar import Sidecar, Watched
from shadow_core.protocol import records
from shadow_core.protocol.control import (
    GetSupervisorStatus,
    KeeperDied,
    Start,
    State,
    SupervisorStatus,
    Withdraw,
)
from shadow_core.protocol.history import FailedStart
from shadow_core.protocol.transport import Listener

ENGINES = 2
FIRST_BACKOFF = 0.25
MAX_BACKOFF = 300.0
# With no engine serving, this many failed starts in a row are handed on to whatever started us.
MAX_FAILED_STARTS = 10


class Supervisor:
    def __init__(self, folder: Folder, spec: Spec, sock: socket.socket) -> None:
        self._folder, self._spec = folder, spec
        self._news = asyncio.Event()
        self._roster = Roster(folder, self._hear)
        self._gateway = self._keep(sidecar.gateway(spec, sock))
        self._relays = [self._keep(sidecar.relay(spec))] if spec.kv_events else []
        self._gms: dict[str, Sidecar] = {}
        self._engines: dict[str, Watched] = {}
        self._armed: set[str] = set()
        self._spares: set[str] = set()  # those that began as one
        self._served = False
        self._obituaries: list[KeeperDied] = []
        self._numbers = itertools.count(1)
        self._failures, self._retry_at = 0, 0.0
        self._own_error: str | None = None  # why we could not even begin the last start
        self._stopping: asyncio.Task[None] | None = None

    def _keep(self, part: Sidecar) -> Sidecar:
        part.failed.add_done_callback(lambda _: self._news.set())
        return part

    async def run(self) -> int:
        processes.on_stop(self._stop)
        control = Listener(self._folder.socket("supervisor"))
        processes.background(control.answer(GetSupervisorStatus, self._status))
        processes.background(self._roster.run())
        address = self._spec.listen.url()
        log.info("serving %s once an engine is up; state in %s", address, self._folder.path)
        try:
            while self._stopping is None or not self._stopping.done():
                self._news.clear()
                if (code := self._bury()) is not None:
                    return code
                self._replenish()
                await self._news.wait()
            return 0
        finally:
            await self._shut_down()

    def _status(self) -> SupervisorStatus:
        failure = records.load(self._folder.failed_start, FailedStart) if self._failures else None
        return SupervisorStatus(
            pid=os.getpid(),
            failed_starts=self._failures,
            retry_in=round(max(self._retry_at - time.monotonic(), 0), 1),
            last_error=self._own_error or (failure.reason if failure else None),
        )

    def _stop(self, drain: bool) -> None:
        """The engines outlast the gateway's drain, so that a death in it is still a takeover."""
        if self._stopping is not None:
            return self._gateway.current.ask_to_stop(drain=False)
        seconds = self._spec.drain_timeout if drain else 0
        self._stopping = processes.background(self._gateway.stop(seconds))
        self._stopping.add_done_callback(lambda _: self._news.set())
        for engine in self._roster.engines:
            self._roster.tell(engine, Withdraw())
        return None

    def _hear(self, state: State) -> None:
        if state.role != "starting" and state.id in self._engines.keys() - self._armed:
            self._armed.add(state.id)
            self._served, self._failures, self._retry_at = True, 0, 0.0
        if state.is_spare and state.devices and self._roster.with_role("shadow"):
            self._failures = 0
        if self._stopping is not None:
            self._roster.tell(state.id, Withdraw())
        self._news.set()

    def _bury(self) -> int | None:
        """Deal with what has ended. Returns an exit code if the worker cannot go on."""
        self._check_sidecars()
        for name in [name for name, engine in self._engines.items() if engine.ended.done()]:
            engine = self._engines.pop(name)
            self._spares.discard(name)
            if (code := engine.ended.result()) < 0:
                reason = f"its top process, {engine.pid}, {processes.describe_exit(code)}"
                log.warning("%s ended: %s", name, reason)
                self._obituaries = [*self._obituaries[-3:], KeeperDied(name, reason)]
            if name in self._armed:
                self._armed.discard(name)
            elif code == EXIT_REFUSED and not self._served:
                return code  # the engine's keeper has said why
            else:
                self._back_off(f"{name} did not arm")
        if active := self._roster.with_role("active"):
            while self._obituaries:
                self._roster.tell(active[-1].id, self._obituaries.pop())
        elif self._failures >= MAX_FAILED_STARTS and not self._armed:
            log.error("no engine is serving, and %d starts have failed", self._failures)
            return EXIT_DIED
        elif self._retry_at > time.monotonic() + 1:
            self._retry_at = 0.0  # backing off only protects an engine that serves
        return None

    def _check_sidecars(self) -> None:
        for device, gms in list(self._gms.items()):
            if gms.failed.done() and self._served:  # engines that have their pages need no GMS
                log.error("%s", gms.failed.exception())
                del self._gms[device]
                self._back_off("no new engine can start without GMS")
        for part in (self._gateway, *self._relays, *self._gms.values()):
            if part.failed.done():
                raise (TransientError if self._served else ShadowError)(part.failed.exception())

    def _back_off(self, what: str) -> None:
        self._failures += 1
        doubled = FIRST_BACKOFF * 2 ** min(self._failures - 1, 16)
        delay = min(doubled, MAX_BACKOFF if self._roster.with_role("active") else 1)
        self._retry_at = time.monotonic() + delay
        asyncio.get_running_loop().call_later(delay + 0.01, self._news.set)
        log.warning("%s; the next try is in %g s", what, delay)

    def _replenish(self) -> None:
        if time.monotonic() < self._retry_at:
            return
        try:
            self._start_missing()
        except OSError as error:  # no memory, process or descriptor is to be had for now
            self._own_error = f"cannot start an engine: {error}"
            self._back_off(self._own_error)

    def _wanted(self, has_devices: bool) -> int:
        # The second engine waits until the first has accepted its settings, so that a mistake
        # in them is reported once. A drain needs no shadow.
        if not has_devices or self._stopping is not None:
            return 1
        # A spare waits for the lock to start, so the second engine must have that already.
        placed = [
            state
            for state in self._roster.engines.values()
            if state.id in self._armed or (state.id in self._spares and not state.is_spare)
        ]
        return ENGINES + (len(placed) == ENGINES and not self._spec.options.no_spare)

    def _start_missing(self) -> None:
        timeout = self._spec.options.hang_timeout
        devices = {device for state in self._roster.engines.values() for device in state.devices}
        wanted = self._wanted(has_devices=bool(devices or self._gms))
        if len(self._engines) >= wanted and devices <= self._gms.keys():
            return
        if self._folder.is_deleted():
            raise OSError(f"{self._folder.path} was deleted, so the worker needs a restart")
        for device in devices - self._gms.keys():
            self._gms[device] = self._keep(sidecar.gms(self._folder, device, timeout))
        while len(self._engines) < wanted:
            name = f"engine-{next(self._numbers)}"
            command = processes.module_command("shadow_core.keeper.main", name)
            if len(self._engines) == ENGINES:
                command.append("--spare")
                self._spares.add(name)
            engine = Watched(name, command, timeout, Start(self._spec).environment())
            engine.ended.add_done_callback(lambda _: self._news.set())
            self._engines[name], self._own_error = engine, None

    async def _shut_down(self) -> None:
        await self._gateway.stop()
        active = {state.id for state in self._roster.with_role("active")}
        # Shadows go first, or one would take over.
        for group in (self._engines.keys() - active, self._engines.keys() & active):
            await asyncio.gather(*(self._engines[name].stop() for name in group))
        await asyncio.gather(*(part.stop() for part in (*self._relays, *self._gms.values())))
        if not self._folder.is_deleted():
            with suppress(OSError):
                _clear(self._folder)


def _clear(folder: Folder) -> None:
    """Remove what an earlier run left, and nothing that we did not make."""
    folder.remove_responses()
    for home in folder.engines.glob("*engine-*"):
        remove_home(home)
    ours = ["gms-*.held", "gms-*.sock", "gateway.sock", "supervisor.sock"]
    ours += ["relay.sock", "relay-*.count"]
    ours += [path.name for path in (folder.history, folder.gateway_record, folder.failed_start)]
    for pattern in ours:
        for path in folder.path.glob(pattern):
            path.unlink(missing_ok=True)


async def supervise() -> int:
    spec = Start.take_from_environment()
    logs.use_json(spec.listen.json_logs)
    sock = listener.bind(spec.listen)
    try:
        listen = spec.listen
        if not listen.uds:
            listen = dataclasses.replace(listen, port=sock.getsockname()[1])
        folder = Folder.create(spec.options.dir or default_path(listen.port, listen.uds))
        folder.claim("supervisor")
        folder.claim("gateway")
        gms_runs = any(map(is_locked, folder.path.glob("gms-*.lock")))
        if gms_runs or any(map(is_occupied, folder.engines.iterdir())):
            raise ShadowError(f"{folder.path} is in use by a GMS or engine; add --shadow-join")
        _clear(folder)
        options = dataclasses.replace(spec.options, dir=str(folder.path))
        spec = dataclasses.replace(spec, options=options, listen=listen)
        sidecar.announce_gateway(folder, spec)
        return await Supervisor(folder, spec, sock).run()
    finally:
        listener.close(sock)


if __name__ == "__main__":
    processes.run("supervisor", supervise())
