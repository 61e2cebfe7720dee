"""The process that the user started: it keeps a gateway, GMS and two engines running."""

import asyncio
import dataclasses
import itertools
import os
import shutil
import socket
import time

from shadow_core.base import listener, processes
from shadow_core.base.errors import EXIT_DIED, EXIT_REFUSED, ShadowError
from shadow_core.base.folder import Folder, default_path, is_locked, read_json
from shadow_core.base.logs import log
from shadow_core.base.settings import Spec
from shadow_core.monitoring import sidecar
from shadow_core.monitoring.roster import Roster
from shadow_core.monitoring.sidecar import Sidecar, Watched
from shadow_core.protocol import transport
from shadow_core.protocol.transport import Message

ENGINES = 2
FIRST_BACKOFF = 0.25
MAX_BACKOFF = 300.0
# With no engine serving, this many failed starts in a row are handed on to whatever started us.
MAX_FAILED_STARTS = 10


class Supervisor:
    def __init__(self, folder: Folder, spec: Spec, sock: socket.socket) -> None:
        self._folder, self._spec, self._sock = folder, spec, sock
        self._news = asyncio.Event()
        self._roster = Roster(folder, self._news.set)
        self._gateway = sidecar.gateway(folder, spec, sock)
        self._gateway.failed.add_done_callback(lambda _: self._news.set())
        self._gms: dict[str, Sidecar] = {}
        self._engines: dict[str, Watched] = {}
        self._armed: set[str] = set()
        self._numbers = itertools.count(1)
        self._failures, self._retry_at = 0, 0.0
        self._stop: bool | None = None  # whether to drain

    async def run(self) -> int:
        processes.on_stop(self._request_stop)
        control = transport.listen(self._folder.socket("supervisor"))
        chores = asyncio.gather(self._roster.run(), transport.answer_status(control, self._status))
        address = self._spec.listen.url()
        log.info("serving %s once an engine is up; state in %s", address, self._folder.path)
        try:
            while self._stop is None:
                self._news.clear()
                if (code := self._bury()) is not None:
                    return code
                self._replenish()
                await self._news.wait()
            return 0
        finally:
            await self._shut_down()
            chores.cancel()

    def _status(self) -> Message:
        failure = read_json(self._folder.failed_start) if self._failures else None
        return {
            "pid": os.getpid(),
            "failed_starts": self._failures,
            "retry_in": round(max(self._retry_at - time.monotonic(), 0), 1),
            "last_error": failure,
        }

    def _request_stop(self, drain: bool) -> None:
        if self._stop:  # a second signal cuts the drain short
            for engine in self._engines.values():
                engine.ask_to_stop(drain=False)
        self._stop = drain
        self._news.set()

    def _bury(self) -> int | None:
        """Deal with what has ended. Returns an exit code if the worker cannot go on."""
        for part in (self._gateway, *self._gms.values()):
            if part.failed.done():
                part.failed.result()
        for name, state in self._roster.engines.items():
            if state["role"] != "starting" and name not in self._armed:
                self._armed.add(name)
                self._failures, self._retry_at = 0, 0.0
        serving = bool(self._roster.with_role("active"))
        for name in [name for name, engine in self._engines.items() if engine.ended.done()]:
            code = self._engines.pop(name).ended.result()
            if name in self._armed:
                self._armed.discard(name)
                continue
            self._failures += 1
            if code == EXIT_REFUSED and not self._folder.history.exists():
                return code  # the engine's keeper has said why
            if not serving and self._failures >= MAX_FAILED_STARTS:
                log.error("no engine is serving, and %d starts have failed", self._failures)
                return EXIT_DIED
            doubled = FIRST_BACKOFF * 2 ** min(self._failures - 1, 16)
            delay = min(doubled, MAX_BACKOFF if serving else 1)
            self._retry_at = time.monotonic() + delay
            asyncio.get_running_loop().call_later(delay + 0.01, self._news.set)
            log.warning("%s did not arm; the next try is in %g s", name, delay)
        if not serving and self._retry_at > time.monotonic() + 1:
            self._retry_at = 0.0  # backing off only protects an engine that serves
        return None

    def _replenish(self) -> None:
        timeout = self._spec.options.hang_timeout
        for state in self._roster.engines.values():
            for device in set(state["devices"]) - self._gms.keys():
                self._gms[device] = sidecar.gms(self._folder, device, timeout)
                self._gms[device].failed.add_done_callback(lambda _: self._news.set())
        # The second engine waits until the first has accepted its settings, so that a mistake
        # in them is reported once.
        wanted = ENGINES if self._gms else 1
        while len(self._engines) < wanted and time.monotonic() >= self._retry_at:
            name = f"engine-{next(self._numbers)}"
            command = processes.module_command("shadow_core.keeper.main", name)
            control = self._folder.keeper_socket(name)
            engine = Watched(name, command, control, timeout, self._spec.environment())
            engine.ended.add_done_callback(lambda _: self._news.set())
            self._engines[name] = engine

    async def _shut_down(self) -> None:
        active = {state["id"] for state in self._roster.with_role("active")}
        # Shadows go first, or one would take over. The gateway goes after the active engine
        # has left its routers and finished its requests.
        for group in (self._engines.keys() - active, self._engines.keys() & active):
            await asyncio.gather(*(self._engines[name].stop(bool(self._stop)) for name in group))
        listener.close(self._sock)
        await asyncio.gather(*(p.stop(False) for p in (self._gateway, *self._gms.values())))
        _clear(self._folder)


def _clear(folder: Folder) -> None:
    """Remove what an earlier run left, and nothing that we did not make."""
    for home in folder.engines.glob("*engine-*"):
        shutil.rmtree(home, ignore_errors=True)
    ours = ["gms-*.held", "gms-*.sock", "gateway.sock", "supervisor.sock"]
    records = folder.history, folder.changes, folder.gateway_record, folder.first_answer
    ours += [path.name for path in (*records, folder.failed_start)]
    for pattern in ours:
        for path in folder.path.glob(pattern):
            path.unlink(missing_ok=True)


async def supervise() -> int:
    spec = Spec.take_from_environment()
    sock = listener.bind(spec.listen)
    try:
        listen = spec.listen
        if not listen.uds:
            listen = dataclasses.replace(listen, port=sock.getsockname()[1])
        folder = Folder.create(spec.options.dir or default_path(listen.port, listen.uds))
        folder.claim("supervisor")
        folder.claim("gateway")
        if any(map(is_locked, [*folder.path.glob("gms-*.lock"), *folder.engines.iterdir()])):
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
