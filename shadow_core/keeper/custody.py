"""What an engine's top process does on any host: it holds its processes, folder and locks there."""

import asyncio
import os
import time
from collections.abc import Callable, Coroutine
from typing import Any

from shadow_core.base import processes
from shadow_core.base.errors import ShadowError, TransientError
from shadow_core.base.folder import Folder
from shadow_core.base.logs import log
from shadow_core.base.processes import background
from shadow_core.base.settings import Spec
from shadow_core.keeper.crew import Member
from shadow_core.keeper.election import Lock
from shadow_core.keeper.engine_processes import EngineProcesses
from shadow_core.keeper.fence import Fence
from shadow_core.keeper.home import Home
from shadow_core.keeper.watchers import Watchers
from shadow_core.monitoring.roster import PARKED_SCAN_INTERVAL, Roster
from shadow_core.pages.backend import HOST
from shadow_core.protocol import control, hosts
from shadow_core.protocol.control import Role, State
from shadow_core.protocol.engine import EngineSettings
from shadow_core.protocol.history import Ending, Term
from shadow_core.protocol.records import Record
from shadow_core.protocol.transport import Channel, Listener


class Custody:
    def __init__(
        self,
        folder: Folder,
        spec: Spec,
        settings: EngineSettings,
        outsider: Callable[[], int | None] = lambda: None,
    ) -> None:
        self._folder, self._engine, self._spec = folder, settings.engine, spec
        self._loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[Ending] = self._loop.create_future()
        self._role: Role = "starting"
        self._phase, self._started, self._parked = "importing", time.monotonic(), False
        self._term = Term(self._engine)
        self._home = Home(folder, self._term)
        # The worker's folder outlives anything in it, so that is where the lock to serve is.
        self._serve_lock, self._start_lock = Lock(folder.path), Lock(folder.engines)
        self._fence = Fence(folder, self._engine)
        self._roster = Roster(folder, self._hear_peer, but=self._engine)
        self._watchers = Watchers(self._state, lambda: self._roster.history, self._hear_watcher)
        self._listener = Listener(folder.keeper_socket(self._engine))
        self._processes = EngineProcesses(spec, settings, self._hear_engine, self._on_end, outsider)

    def _hear_engine(self, process: Member, message: Record) -> None:
        raise NotImplementedError

    def _hear_watcher(self, message: Record) -> None:
        raise NotImplementedError

    async def _answer(self, channel: Channel, request: Record) -> None:
        raise NotImplementedError

    async def _until_ended(self, *work: Coroutine[Any, Any, None]) -> Ending:
        background(self._listener.serve(self._converse))
        background(self._roster.run(PARKED_SCAN_INTERVAL))
        chores = [background(self._home.keep()), *map(self._spawn, work)]
        ending = await self._ended
        for chore in chores:
            chore.cancel()
        return ending

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run work whose failure ends the engine, with its reason."""

        async def guarded() -> None:
            try:
                await work
            except ShadowError as error:
                transient = isinstance(error, TransientError)
                self._processes.end(Ending("error", str(error), transient=transient))
            except TimeoutError:
                self._processes.end(Ending("hang", f"timed out while {self._phase}"))
            except Exception as error:
                await asyncio.wait([self._ended], timeout=0.1)  # a death is the likelier cause
                if not self._ended.done():
                    log.error("failed while %s", self._phase, exc_info=error)
                    self._processes.end(Ending("error", repr(error)))

        return background(guarded())

    async def _note_parked(self) -> None:
        self._processes.watch_helpers()
        self._parked = True
        self._processes.set_lowered(False)
        await self._roster.meet()
        await self._fence.witness()

    def _begin_term(self) -> None:
        """Call once past the near fence."""
        self._term.since, self._term.took_over = time.monotonic(), bool(self._fence.terms)
        self._publish_term()

    def _settle(self) -> None:
        """Call once past the far fence."""
        self._fence.forget()
        self._start_lock.give_up()
        self._term.settled = True
        self._publish_term()

    def _on_end(self, ending: Ending) -> None:
        """On any thread. The engine has been sent SIGKILL."""
        self._term.ending = ending
        self._loop.call_soon_threadsafe(self._ended.set_result, ending)
        self._publish_term()
        self._serve_lock.give_up()

    def _state(self) -> State:
        return State(
            id=self._engine,
            role=self._role,
            phase=self._phase,
            pid=os.getpid(),
            started=self._started,
            kv=self._spec.options.kv,
            memory={},
            devices=sorted({p.device for p in self._processes.linked if p.device}),
            parked=self._parked,
            listen=self._spec.listen.without_secrets(),
            drain_timeout=self._spec.drain_timeout,
            term=self._term,
            ended=self._term.ending is not None,
            edition=self._spec.options.edition,
        )

    def _status(self) -> control.EngineStatus:
        return control.EngineStatus(
            state=self._state(),
            history=self._roster.history,
            pids=[os.getpid(), *(process.pid for process in self._processes.all())],
            device_pids=self._processes.device_pids(),
            container=processes.container(),
        )

    def _announce(self) -> None:
        self._watchers.announce(self._state())

    def _publish_term(self) -> None:
        self._announce()
        self._home.save_term()

    def _become(self, role: Role) -> None:
        self._role, self._phase = role, "parked" if role == "shadow" else "serving"
        self._announce()

    def _hear_peer(self, state: State) -> None:
        self._fence.hear(state)
        if state.role == "active" and not state.ended and not self._serve_lock.is_held:
            self._processes.set_expendable(True)
        if not self._parked:
            serving = self._roster.with_role("active")
            self._processes.set_lowered(any(HOST in active.devices for active in serving))

    async def _converse(self, channel: Channel) -> None:
        request: Record
        kinds = control.Join, control.Watch, control.KeeperRequest, hosts.Attend
        request, fds = await channel.next(*kinds)
        match request:
            case control.Join():
                await self._processes.attend(channel, request.pid, *fds)
            case control.Watch():
                await self._watchers.attend(channel, request)
            case control.Witness():
                handles = [fd for process in self._processes.linked for fd in process.handles]
                channel.reply(request, None, handles)
            case _:
                await self._answer(channel, request)
