"""The order of an engine's life: start, check, park, wait for the lock, take over."""

import asyncio
import hashlib
import time
from collections.abc import Callable
from dataclasses import replace

from shadow_core.base.errors import ShadowError
from shadow_core.base.folder import Folder, read_json, write_json
from shadow_core.base.logs import log
from shadow_core.base.settings import Spec
from shadow_core.in_engine.streams import changes
from shadow_core.keeper.election import Lock, in_thread
from shadow_core.keeper.engine_processes import Ending, EngineProcesses
from shadow_core.keeper.fence import Fence, Term
from shadow_core.keeper.probe import Answer, Probe
from shadow_core.pages.backend import HOST
from shadow_core.protocol import engine_http
from shadow_core.protocol.transport import Message

CHECK_DEADLINE = 900.0
WAKE_DEADLINE = 60.0


class Lifecycle:
    """Every engine starts as a shadow. The first simply finds the lock free."""

    def __init__(self, folder: Folder, engine: str, spec: Spec) -> None:
        self._folder, self._engine, self._spec = folder, engine, spec
        self._session = engine_http.session(folder, engine, spec.api_key)
        self._probe = Probe(self._session, on_scratch=not spec.parks_early)
        self._lock = Lock(folder.engines)
        self.fence = Fence(folder, engine)
        self.term: Term | None = None
        self.kv = spec.options.kv
        self.memory: dict[str, int] = {}
        self._lineage = ""
        self._quarantined = False
        self._marks: dict[str, float] = {}

    async def park(self, processes: EngineProcesses, progress: Callable[[str], None]) -> None:
        await self._probe.wait_until_up()
        progress("checking its answers")
        async with asyncio.timeout(CHECK_DEADLINE):
            ranks = await self._describe(processes)
            answer = await self._probe.check(ranks[0]["probe"])
            on_gpu = ranks[0]["device"] != HOST
            for length in (2000, 1100, 600) if on_gpu else ():
                await self._probe.warm_up(length)
            await processes.order("trim")
            # What these allocate stays cached, so a takeover's first steps need no new memory.
            # In those a continued request computes at most one block, of 16 tokens.
            await self._probe.warm_up(*[16] * 16 if on_gpu else (8, 8))
            _check_hooks(await processes.order("audit"))
            while not all(await processes.order("halt", lineage=self._lineage)):
                await asyncio.sleep(0.01)
            await processes.order("checks_done")
            await self._park_memory(processes, answer)
            if self.kv == "shared":
                first = {key: ranks[0][key] for key in ("device", "fingerprint")}
                await processes.order("open_journal", **first)

    async def _describe(self, processes: EngineProcesses) -> list[Message]:
        ranks = sorted(await processes.order("describe"), key=lambda rank: rank["rank"])
        generations = "".join(rank["generation"] for rank in ranks)
        self._lineage = hashlib.sha256(generations.encode()).hexdigest()[:16]
        self.kv = "shared" if all(rank["shared"] for rank in ranks) else "deferred"
        return ranks

    async def _park_memory(self, processes: EngineProcesses, answer: Answer | None) -> None:
        held = await processes.order("park_memory", probe=answer)
        self.memory = {key: sum(rank[key] for rank in held) for key in held[0]}
        await self.fence.witness()

    def is_unopposed(self) -> bool:
        return self._lock.try_take()

    async def win(self) -> None:
        def wait() -> None:
            self._lock.take()
            self._marks["election"] = time.monotonic()
            self.fence.pass_near()
            self._marks["fence"] = time.monotonic()

        won = asyncio.ensure_future(in_thread(wait))
        witnessing = asyncio.create_task(self._keep_witnessing())
        try:
            await won
        finally:
            witnessing.cancel()

    async def _keep_witnessing(self) -> None:
        while True:
            await asyncio.sleep(1)
            await self.fence.witness()

    async def take_over(self, processes: EngineProcesses) -> Message | None:
        """Make the engine able to serve. Returns the failover's record, unless it is the first."""
        earlier = self.fence.terms
        self.term = Term(self._folder.engines / self._engine, time.monotonic(), bool(earlier))
        self.term.save()
        kept = await self._wake(processes)
        self._marks["kv"] = time.monotonic()
        await changes.replay(self._folder, self._lineage, self._session, self._spec.admin_key)
        await processes.order("serve", lineage=self._lineage)
        self._marks["state"] = time.monotonic()
        if not earlier:
            return None
        ending = earlier[-1].ending
        assert ending is not None
        began = min(ending.at, self._marks["election"])
        starts = [began, *self._marks.values()]
        return {
            "time": time.time(),
            "monotonic": began,
            "from": earlier[-1].home.name,
            "to": self._engine,
            "cause": ending.cause,
            "reason": ending.reason,
            "cache": "cold" if kept is None else "kept",
            "cached_tokens": kept or 0,
            "phases_ms": {
                phase: round(1000 * (end - start), 2)
                for (phase, end), start in zip(self._marks.items(), starts, strict=False)
            },
        }

    async def _wake(self, processes: EngineProcesses) -> int | None:
        """Give the engine its KV memory. Returns the tokens kept in it, or None if it is cold."""
        async with asyncio.timeout(WAKE_DEADLINE):
            if self.kv == "shared":
                if suspicion := self.fence.suspicion():
                    log.warning("dropping the KV cache: %s", suspicion)
                elif (kept := (await processes.order("resume"))[0]) is not None:
                    self._quarantined = True
                    return int(kept)
            await processes.order("discard")
            if self.kv == "shared":  # fresh pages need no fence, but these are the dead engine's
                await self.fence.pass_far()
            await processes.order("wipe")
            await processes.order("restart")
        return None

    async def settle(self, processes: EngineProcesses) -> None:
        """While serving: wait out the earlier engines, then use the units that they had in hand."""
        await self.fence.pass_far()
        if self._quarantined:
            await processes.order("release")
        self.fence.forget()

    def step_down(self, ending: Ending) -> None:
        """Safe on any thread. The engine has been sent SIGKILL."""
        try:
            if self.term is not None:
                replace(self.term, ending=ending).save()
        finally:
            self._lock.give_up()


class EarlyParkingLifecycle(Lifecycle):
    """For an engine that parks in the middle of its start, and is checked once it has finished."""

    async def park(self, processes: EngineProcesses, progress: Callable[[str], None]) -> None:
        while not processes.takers("unpark"):
            if processes.takers("serve"):  # its HTTP server is up, so it did not stop
                _check_hooks(await processes.order("audit"))
                raise ShadowError("the engine started without parking")
            await asyncio.sleep(0.1)
        await self._describe(processes)
        await self._park_memory(processes, None)

    async def _wake(self, processes: EngineProcesses) -> None:
        async with asyncio.timeout(CHECK_DEADLINE):
            await self.fence.pass_far()  # the engine sizes its pool by the memory that is free
            await processes.order("unpark")
            await self._probe.wait_until_up()
            _check_hooks(await processes.order("audit"))
            first = read_json(self._folder.first_answer) or {}
            answer = await self._probe.check(first.get(self._lineage))
            if self._lineage not in first:
                write_json(self._folder.first_answer, {self._lineage: answer})
            await processes.order("halt", lineage=self._lineage)
            await processes.order("checks_done")


def _check_hooks(audits: list[dict[str, str | None]]) -> None:
    for hook in dict.fromkeys(hook for audit in audits for hook in audit):
        problems = [audit[hook] or "" for audit in audits if hook in audit]
        if all(problems):
            raise ShadowError(min(problems))  # "...hook on" sorts first, and says more
