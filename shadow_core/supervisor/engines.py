"""The worker's engines: how many there should be, and what follows when one ends."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from shadow_core.base import processes
from shadow_core.base.errors import EXIT_DIED, EXIT_REFUSED
from shadow_core.base.folder import Folder
from shadow_core.base.logs import log
from shadow_core.monitoring.roster import Roster
from shadow_core.monitoring.sidecar import Watched
from shadow_core.protocol import records
from shadow_core.protocol.control import Dismiss, KeeperDied, Start, State, Withdraw
from shadow_core.protocol.history import Ending, FailedStart
from shadow_core.supervisor.edition import Edition

ENGINES = 2
FIRST_BACKOFF = 0.25
MAX_BACKOFF = 300.0
# With no engine serving, this many failed starts in a row are handed on to whatever started us.
MAX_FAILED_STARTS = 10


@dataclass
class Engine:
    name: str
    keeper: Watched
    edition: Edition
    began_as_spare: bool
    has_armed: bool = False
    is_excused: bool = False  # its end is no failed start of the worker's
    ending: Ending | None = None


class Engines:
    def __init__(self, folder: Folder, edition: Edition, on_news: Callable[[], None]) -> None:
        self._folder, self._on_news = folder, on_news
        self.edition = edition  # of the engine that serves, or last did
        self.roster = Roster(folder, self._hear)
        self.running: dict[str, Engine] = {}
        self.has_served = self.is_stopping = self._is_paused = False
        self._obituaries: list[KeeperDied] = []
        self._numbers = itertools.count(1)
        self.failures, self.retry_at = 0, 0.0
        self._failures_alone = 0  # one that fails beside an engine may only have lacked its memory
        self.own_error: str | None = None  # why we could not even begin the last start

    @property
    def last_error(self) -> str | None:
        failure = records.load(self._folder.failed_start, FailedStart) if self.failures else None
        return self.own_error or (failure.reason if failure else None)

    def _hear(self, state: State) -> None:
        engine = self.running.get(state.id)
        if engine and state.role != "starting" and not engine.has_armed:
            engine.has_armed = self.has_served = True
            self.failures, self._failures_alone, self.retry_at = 0, 0, 0.0
        if engine and state.role == "active" and not state.ended:
            self.edition = engine.edition
        if engine:
            engine.ending = state.term.ending
        if state.is_spare and state.needs_devices and self.roster.with_role("shadow"):
            self.failures = 0
        if self.is_stopping:
            self.roster.tell(state.id, Withdraw())
        self._on_news()

    def bury(self) -> int | None:
        """Deal with those that have ended. Returns an exit code if the worker cannot go on."""
        for engine in [engine for engine in self.running.values() if engine.keeper.ended.done()]:
            del self.running[engine.name]
            if (code := engine.keeper.ended.result()) < 0:
                reason = f"its top process, {engine.keeper.pid}, {processes.describe_exit(code)}"
                log.warning("%s ended: %s", engine.name, reason)
                self._obituaries = [*self._obituaries[-3:], KeeperDied(engine.name, reason)]
            if engine.has_armed or engine.is_excused:
                continue
            if code == EXIT_REFUSED and not self.has_served:
                return code  # the engine's keeper has said why
            self.back_off(f"{engine.name} did not arm")
        is_armed = any(engine.has_armed for engine in self.running.values())
        if active := self.roster.with_role("active"):
            while self._obituaries:
                self.roster.tell(active[-1].id, self._obituaries.pop())
        elif self._failures_alone >= MAX_FAILED_STARTS and not is_armed:
            log.error("no engine is serving, and %d starts have failed", self._failures_alone)
            return EXIT_DIED
        elif self.retry_at > time.monotonic() + 1:
            self.retry_at = 0.0  # backing off only protects an engine that serves
        return None

    def back_off(self, what: str) -> None:
        is_served = bool(self.roster.with_role("active"))
        self.failures += 1
        self._failures_alone += not is_served
        doubled = FIRST_BACKOFF * 2 ** min(self.failures - 1, 16)
        delay = min(doubled, MAX_BACKOFF if is_served else 1)
        self.retry_at = time.monotonic() + delay
        asyncio.get_running_loop().call_later(delay + 0.01, self._on_news)
        log.warning("%s; the next try is in %g s", what, delay)

    def missing(self, has_devices: bool) -> int:
        if self._is_paused:
            return 0
        # The second engine waits until the first has accepted its settings, so that a mistake
        # in them is reported once. A drain needs no shadow.
        if not has_devices or self.is_stopping:
            return int(not self.running)
        # A spare waits for the lock to start, so the second engine must have that already.
        placed = [
            state
            for state in self.roster.engines.values()
            if (engine := self.running.get(state.id))
            and (engine.has_armed or (engine.began_as_spare and not state.is_spare))
        ]
        wanted = ENGINES + (len(placed) == ENGINES and not self.edition.spec.options.no_spare)
        return max(wanted - len(self.running), 0)

    def start_next(self) -> None:
        self.start(self.edition, as_spare=len(self.running) == ENGINES)

    def start(self, edition: Edition, as_spare: bool) -> Engine:
        name, spec, launch = f"engine-{next(self._numbers)}", edition.spec, edition.launch
        command = processes.module_command("shadow_core.keeper.main", name, *["--spare"] * as_spare)
        command[0] = spec.command[0]  # the keeper is of the engine's environment
        env = launch.env | Start(spec).environment()
        keeper = Watched(name, command, spec.options.hang_timeout, env, cwd=launch.cwd)
        keeper.ended.add_done_callback(lambda _: self._on_news())
        self.running[name], self.own_error = Engine(name, keeper, edition, as_spare), None
        return self.running[name]

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No engine is replaced meanwhile."""
        self._is_paused, self.failures, self.retry_at = True, 0, 0.0
        try:
            yield
        finally:
            self._is_paused = False
            self._on_news()

    def dismiss(self, engine: Engine) -> None:
        """Call until it has ended, since one that is very new cannot hear. It may refuse."""
        engine.is_excused = True
        self.roster.tell(engine.name, Dismiss())

    def withdraw(self) -> None:
        self.is_stopping = True
        for engine in self.roster.engines:
            self.roster.tell(engine, Withdraw())

    async def stop(self) -> None:
        active = {state.id for state in self.roster.with_role("active")}
        for engine in self.running.values():
            engine.is_excused = True
        # Shadows go first, or one would take over.
        for group in (self.running.keys() - active, self.running.keys() & active):
            await asyncio.gather(*(self.running[name].keeper.stop() for name in group))
