"""One reload: a shadow from a new command takes over, or else nothing changes."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from shadow_core.base.errors import ShadowError
from shadow_core.base.folder import Folder
from shadow_core.base.logs import log
from shadow_core.base.processes import describe_exit
from shadow_core.monitoring import overview
from shadow_core.protocol import records, transport
from shadow_core.protocol.control import State, Switchover
from shadow_core.protocol.editions import Lineage, continues
from shadow_core.protocol.history import FailedStart
from shadow_core.protocol.reload import Reload, Reloaded, ReloadNews, Stage, Step
from shadow_core.protocol.transport import Channel
from shadow_core.supervisor.edition import Edition
from shadow_core.supervisor.engines import Engine, Engines

T = TypeVar("T")

POLL_INTERVAL = 0.02
SCHEDULER_WITHIN = 1.0  # for it to take in what the new shadow's HTTP server has replayed
ANSWER_ALLOWANCE = 10.0
TAKEOVER_DEADLINE = 300.0
TRIES_TO_ARM = 2


class Reloading:
    def __init__(self, folder: Folder, engines: Engines, request: Reload, client: Channel) -> None:
        self._folder, self._engines, self._roster = folder, engines, engines.roster
        self._request, self._client = request, client
        self._last: Step | None = None
        self._result = Reloaded()
        self._candidate: Engine | None = None
        self._lineages: dict[str, Lineage | None] = {}  # of engines that may have ended by now

    async def run(self, name: str) -> None:
        """`name` is for the new edition."""
        old, result = self._engines.edition, self._result
        try:
            await self._change(old, name)
        except (ShadowError, OSError) as error:
            result.error = str(error)
            log.error("the reload failed, and the old command stays: %s", error)
        if self._candidate is not None and self._engines.edition is not old:
            old.close()
            result.error = None
            if failure := await self._arm("arming", "the new command serves"):
                result.error = f"the new command serves, but no shadow is armed: {failure}"
            self._note_outcome(self._candidate.name)
        elif self._candidate is not None:
            stage = result.stage
            if failure := await self._arm("restoring", f"{result.error}; the old command stays"):
                result.error = f"{result.error}; and the old command arms no shadow: {failure}"
            result.stage = stage
        result.armed = self._is_armed
        self._tell(result)

    async def _change(self, old: Edition, name: str) -> None:
        if self._active is None or self._engines.is_stopping:
            raise ShadowError("no engine is serving, so there is none to take over from")
        if self._request.timeout >= (held := old.spec.options.hold_timeout):
            raise ShadowError(f"--timeout must be below the {held:g} s that requests are held for")
        self._step("reading", "reading the command's options")
        reading = await self._attend(old.followed_by(self._request.launch or old.launch, name))
        edition = reading.result()
        with self._engines.paused():
            try:
                candidate = await self._start(edition)
                await self._hand_over(candidate)
            finally:
                await self._clear_up(edition)

    async def _start(self, edition: Edition) -> Engine:
        """An engine that finds that it cannot use the shared weights is started once more."""
        unshared = self._folder.unshared(edition.spec.options.edition)
        while True:
            is_last = unshared.exists()
            self._folder.failed_start.unlink(missing_ok=True)
            self._candidate = candidate = self._engines.start(edition, as_spare=True)
            candidate.is_excused = True
            await self._until(self._follow_start)
            if candidate.has_armed:
                return candidate
            if is_last or not unshared.exists():
                raise ShadowError(self._why_it_ended(candidate))
            self._step("starting", f"{self._why_it_ended(candidate)}; starting it again")

    def _follow_start(self) -> bool:
        """The old shadow stays until the new engine needs its memory. True once that is over."""
        candidate = self._candidate
        assert candidate is not None
        own = self._roster.engines.get(candidate.name)
        for other in list(self._engines.running.values()) if self._active else ():
            role = state.role if (state := self._roster.engines.get(other.name)) else "starting"
            is_in_the_way = role == "starting" or (role == "shadow" and own and own.devices)
            if other is not candidate and is_in_the_way:
                self._engines.dismiss(other)
        if own is not None and own.role == "starting":
            if own.is_spare or not own.devices:
                self._step("importing", f"{own.id} is importing")
            elif not own.phase.startswith("waiting") and own.phase != "importing":
                self._step("starting", f"{own.id} is {own.phase}")
        return candidate.has_armed or candidate.keeper.ended.done()

    def _why_it_ended(self, candidate: Engine) -> str:
        code = candidate.keeper.ended.result()
        failure = records.load(self._folder.failed_start, FailedStart)
        if failure is not None and code > 0:
            return f"{candidate.name} could not start: {failure.reason}"
        reason = candidate.ending.reason if candidate.ending else f"it {describe_exit(code)}"
        return f"{candidate.name} ended before it took over: {reason}"

    async def _hand_over(self, candidate: Engine) -> None:
        """If the old engine dies meanwhile, the new one takes over as any shadow would."""

        def is_decided() -> bool:
            return self._engines.edition is candidate.edition or candidate.keeper.ended.done()

        async def catch_up() -> None:
            await overview.let_shadow_catch_up(self._folder, candidate.name)
            await asyncio.sleep(SCHEDULER_WITHIN)

        await self._attend(catch_up(), unless=is_decided)
        old, new = self._active, self._roster.engines.get(candidate.name)
        if old is not None and new is not None and not is_decided():
            timeout, text = self._request.timeout, f"{old.id} is handing over to {new.id}"
            if not continues(new.term.lineage, old.term.lineage):
                text += f" once it has finished its answers, within {timeout:g} s"
            self._step("handing_over", text)
            asking = await self._attend(self._ask_to_leave(old.id), unless=is_decided)
            self._roster.catch_up()
            refusal = asking.done() and asking.result()
            if refusal and not is_decided() and candidate.name in self._roster.engines:
                raise ShadowError(refusal)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._until(is_decided, to_the_end=True), TAKEOVER_DEADLINE)
        if candidate.keeper.ended.done():
            raise ShadowError(self._why_it_ended(candidate))
        if not is_decided():
            raise ShadowError(f"{candidate.name} did not take over in {TAKEOVER_DEADLINE:g} s")

    async def _ask_to_leave(self, engine: str) -> str | None:
        """Returns why it will not."""
        request = Switchover(self._request.timeout, self._request.force)
        try:
            with suppress(OSError):  # it may be gone before it can say so
                path = self._folder.keeper_socket(engine)
                await transport.ask(path, request, request.timeout + ANSWER_ALLOWANCE)
        except ShadowError as error:
            return str(error)
        return None

    async def _clear_up(self, edition: Edition) -> None:
        """Unless the new engine has been elected, leave nothing of it."""
        candidate = self._candidate
        while candidate and self._engines.edition is not edition:
            if candidate.keeper.ended.done():
                break
            self._engines.dismiss(candidate)
            await asyncio.sleep(POLL_INTERVAL)
        if self._engines.edition is not edition:
            edition.close()
        self._folder.unshared(edition.spec.options.edition).unlink(missing_ok=True)
        self._folder.failed_start.unlink(missing_ok=True)

    def _note_outcome(self, engine: str) -> None:
        result, new = self._result, self._lineages.get(engine)
        result.to = engine
        for failover in self._roster.history.recent:
            if failover.to == engine:
                result.source, result.cache = failover.source, failover.cache
        if new and (old := self._lineages.get(result.source or "")):
            result.weights = "shared" if new.weights == old.weights else "new"
            result.answers = "continued" if continues(new, old) else "finished"

    async def _arm(self, stage: Stage, text: str) -> str | None:
        """Wait for a shadow. Returns why there is none; the supervisor tries on regardless."""
        engines = self._engines
        self._step(stage, f"{text}; arming a shadow")
        while not self._is_armed:
            if engines.is_stopping:
                return "the worker is stopping"
            if engines.failures >= TRIES_TO_ARM:
                return engines.last_error or "see the worker's log"
            await asyncio.sleep(POLL_INTERVAL)
        return None

    @property
    def _active(self) -> State | None:
        return next(iter(self._roster.with_role("active")), None)

    @property
    def _is_armed(self) -> bool:
        return bool(self._active and self._roster.with_role("shadow"))

    async def _until(self, condition: Callable[[], bool], to_the_end: bool = False) -> None:
        while True:
            self._lineages |= {s.id: s.term.lineage for s in self._roster.engines.values()}
            if condition():
                return
            if self._engines.is_stopping and not to_the_end:
                raise ShadowError("the worker is stopping")
            if self._client.is_readable() and not to_the_end:  # it says nothing more, so it left
                raise ShadowError("it was called off")
            await asyncio.sleep(POLL_INTERVAL)

    async def _attend(
        self, work: Coroutine[Any, Any, T], unless: Callable[[], bool] = lambda: False
    ) -> asyncio.Task[T]:
        """Returns its task: done, or else just cancelled because it is no longer needed."""
        task = asyncio.create_task(work)
        try:
            await self._until(lambda: task.done() or unless())
        finally:
            task.cancel()
        return task

    def _step(self, stage: Stage, text: str) -> None:
        if (step := Step(stage, text, self._is_armed)) != self._last:
            if self._last is None or stage != self._last.stage:
                log.info("reload: %s", text)
            self._last, self._result.stage = step, stage
            self._tell(step)

    def _tell(self, news: ReloadNews) -> None:
        with suppress(OSError):
            self._client.send(news)
