"""The order of an engine's life: start, check, park, wait for the lock, take over."""

import asyncio
import time
from collections.abc import Callable

from shadow_core.base.errors import ShadowError
from shadow_core.base.folder import Folder
from shadow_core.base.logs import log
from shadow_core.base.settings import Spec
from shadow_core.keeper.ancestry import Ancestry
from shadow_core.keeper.crew import Crew, Member
from shadow_core.keeper.fence import Fence
from shadow_core.keeper.probe import Probe
from shadow_core.pages.backend import HOST
from shadow_core.protocol import engine as orders
from shadow_core.protocol import hosts
from shadow_core.protocol.engine import WAKE_DEADLINE
from shadow_core.protocol.engine_client import EngineClient, json_request
from shadow_core.protocol.history import Failover, History

CHECK_DEADLINE = 900.0
REPLAY_DEADLINE = 120.0


async def _exercise(probe: Probe, rank: orders.RankDescription) -> None:
    """Run each path that the model has. Every stream of several tokens runs its drafter."""
    for length in (300,) if rank.device == HOST else (9000, 2000, 1100, 600):
        await probe.warm_up(length)
    if rank.takes_images:
        await probe.show_image()


class Lifecycle:
    """Every engine starts as a shadow. The first simply finds the lock free."""

    def __init__(
        self,
        folder: Folder,
        engine: str,
        spec: Spec,
        crew: Crew,
        fence: Fence,
        progress: Callable[[str], None],
    ) -> None:
        self._folder, self._engine, self._spec = folder, engine, spec
        self._crew, self._fence, self._progress = crew, fence, progress
        self._order = crew.order
        self._clients = [EngineClient() for _ in range(spec.servers)]
        self._probe = Probe(self._clients[0], spec.api_key, on_scratch=not spec.parks_early)
        self.kv = spec.options.kv
        self.memory: dict[str, int] = {}
        self.ancestry = Ancestry(folder, spec, crew, self._probe)
        self._quarantined = self._had_fault_elsewhere = False
        self._inherited: dict[str, str] = {}
        self._phase_ends: dict[str, float] = {}

    async def park(self) -> None:
        await self._reach_server()
        self._progress("checking its answers")
        async with asyncio.timeout(CHECK_DEADLINE):
            first = (ranks := await self._describe())[0]
            probes = self._probe.of_replicas(ranks[-1].replica + 1)
            if first.probe is None:
                await asyncio.gather(*map(self.ancestry.check, probes))
                await asyncio.gather(*(_exercise(probe, first) for probe in probes))
                await self._check_hooks()
                await self._halt()
                await self._order(orders.Seal())
                await self._order(orders.Restart())
            answer, *_ = await asyncio.gather(*(probe.check(first.probe) for probe in probes))
            await asyncio.gather(*(_exercise(probe, first) for probe in probes))
            await self._order(orders.Trim())
            if first.device != HOST:
                has_experts = any(rank.has_experts for rank in ranks)
                await asyncio.gather(*(probe.try_small_steps(has_experts) for probe in probes))
            # What these allocate stays cached, so a takeover's first steps need no new memory.
            # The driver would give it only once the dead engine's is freed.
            lengths = [8, 8] if first.device == HOST else [2000] + [16] * 15
            await asyncio.gather(*(probe.warm_up(*lengths) for probe in probes))
            await asyncio.gather(*(self._probe.by(c).warm_up(8, 8) for c in self._clients[1:]))
            await self._check_hooks()
            await self._halt()
            await self._order(orders.ChecksDone())
            await self._park_memory(answer)
            if self.kv == "shared":
                await self._order(orders.OpenJournal(first.device, first.fingerprint))
                await self._crew.poll(orders.Connect())

    async def _halt(self) -> None:
        """The HTTP server stores answers, which a change of cache leaves good."""
        await self._hear_all_hosts()
        lineage, servers = self.ancestry.lineage, self._crew.takers(orders.Serve)

        def halt(process: Member) -> orders.Halt:
            return orders.Halt(lineage.answers if process in servers else lineage.cache)

        takers, ask = self._crew.takers(orders.Halt), self._crew.ask
        while not all(await asyncio.gather(*(ask(taker, halt(taker)) for taker in takers))):
            await asyncio.sleep(0.01)

    async def _hear_all_hosts(self) -> None:
        """Over a slow connection, a process's offers may still be on their way."""
        await self._crew.poll(hosts.GetPart())

    async def _reach_server(self) -> None:
        """The watchdog ends an engine that never gets this far."""
        while len(self._crew.takers(orders.Serve)) < len(self._clients):
            await asyncio.sleep(0.05)
        for server, client in enumerate(self._clients):
            await client.connect(self._folder, self._engine, [server])
        await self._probe.wait_until_up()

    async def _describe(self) -> list[orders.RankDescription]:
        await self._hear_all_hosts()
        ranks = sorted(await self._order(orders.Describe()), key=lambda rank: rank.rank)
        await self.ancestry.learn(replicas=ranks[-1].replica + 1)
        self.kv = "shared" if all(rank.shared for rank in ranks) else "deferred"
        return ranks

    async def _check_hooks(self) -> None:
        audits = await self._order(orders.Audit())
        for hook in dict.fromkeys(hook for audit in audits for hook in audit):
            problems = [audit[hook] or "" for audit in audits if hook in audit]
            if all(problems):
                raise ShadowError(min(problems))  # "...hook on" sorts first, and says more

    async def _park_memory(self, answer: orders.ProbeAnswer | None) -> None:
        held = await self._order(orders.ParkMemory(answer))
        self.memory = {key: sum(rank[key] for rank in held) for key in held[0]}

    async def inherit(self, history: History) -> None:
        if history.family == self.ancestry.lineage.family and history.choices != self._inherited:
            choices = dict(history.choices)
            await self._order(orders.Inherit(choices))
            self._inherited = choices

    async def pass_fence(self, elected: float) -> None:
        self._phase_ends["election"] = elected
        async with asyncio.timeout(WAKE_DEADLINE):
            await self._fence.pass_near()
            self._had_fault_elsewhere = any(await self._crew.poll(hosts.PassNear()))
        self._phase_ends["fence"] = time.monotonic()

    @property
    def _after_fault(self) -> bool:
        return self._fence.after_fault or self._had_fault_elsewhere

    async def _pass_faulty(self) -> None:
        """A fault's host is not the only one that it may have written to."""
        is_spread = self._after_fault and self._spec.peers is not None
        await (self._pass_far() if is_spread else self._fence.pass_faulty())

    async def _pass_far(self) -> None:
        await self._fence.pass_far()
        await self._crew.poll(hosts.PassFar())

    async def take_over(self, history: History) -> Failover | None:
        """Make the engine able to serve. Returns the failover's record, unless it is the first."""
        await self.inherit(history)
        kept = await self._wake(history)
        self._phase_ends["kv"] = time.monotonic()
        await self._replay(dict(history.changes))
        self._phase_ends["state"] = time.monotonic()
        if not self._fence.terms:
            return None
        last = self._fence.terms[-1]
        assert last.ending is not None
        began = min(last.ending.at, self._phase_ends["election"])
        starts = [began, *self._phase_ends.values()]
        return Failover(
            time=time.time(),
            monotonic=began,
            source=last.engine,
            to=self._engine,
            cause=last.ending.cause,
            reason=last.ending.reason,
            cache="cold" if kept is None else "kept",
            cached_tokens=kept or 0,
            phases_ms={
                phase: round(1000 * (end - start), 2)
                for (phase, end), start in zip(self._phase_ends.items(), starts, strict=False)
            },
        )

    async def _wake(self, history: History) -> int | None:
        """Returns the tokens kept in the cache, or None if it is cold."""
        return (await asyncio.gather(self._give_kv(), self._order(orders.Serve())))[0]

    async def _give_kv(self) -> int | None:
        own, earlier = self.ancestry.lineage, [term.lineage for term in self._fence.terms]
        is_ours = all(theirs and theirs.cache == own.cache for theirs in earlier)
        async with asyncio.timeout(WAKE_DEADLINE):
            if self.kv == "shared" and earlier and is_ours:
                await self._pass_faulty()
                kept = await self._order(orders.Resume(self._after_fault))
                if None not in kept:
                    self._quarantined = True
                    return sum(filter(None, kept))
            await self._order(orders.Discard())
            if self.kv == "deferred":  # it may need the memory of another edition's pages
                self.ancestry.retain()
            elif any(theirs is None or theirs.kv & own.kv for theirs in earlier):
                await self._pass_far()  # fresh pages need no fence, but these were in use
            await self._order(orders.Wipe())
            if self.kv == "deferred":
                await self._crew.poll(orders.Connect())
            await self._order(orders.Restart())
        return None

    async def _replay(self, changes: dict[str, orders.Change]) -> None:
        for name, change in changes.items():
            body = change.body.encode("latin-1")
            head = json_request(change.route, body, self._spec.admin_key or self._spec.api_key)
            async with asyncio.timeout(REPLAY_DEADLINE):
                response = await self._clients[0].fetch(head, body)
            if response.status >= 300:  # requests that need it will be refused by name
                log.error("%r is lost: %s now says %r", name, change.route, response.body[:500])

    async def settle(self) -> None:
        """While serving: wait out the earlier engines, then use the units that they had in hand."""
        await self._pass_far()
        if self._quarantined:
            await self._order(orders.Release())
        await self._crew.poll(orders.OpenToPeers(bool(self._fence.terms)))
        await self._crew.poll(orders.OpenHostTier(self._after_fault))
        await self._crew.poll(hosts.Settled())


class EarlyParkingLifecycle(Lifecycle):
    """For an engine that parks in the middle of its start, and is checked once it has finished."""

    async def park(self) -> None:
        while not self._crew.takers(orders.Unpark):
            if self._crew.takers(orders.Serve):  # it did not stop where it should
                await self._check_hooks()
                raise ShadowError("the engine started without parking")
            await asyncio.sleep(0.1)
        await self._describe()
        await self._park_memory(None)

    async def _wake(self, history: History) -> None:
        async with asyncio.timeout(CHECK_DEADLINE):
            await self._fence.pass_far()  # the engine sizes its pool by the memory that is free
            await self._order(orders.Unpark())
            await self._reach_server()
            await self._check_hooks()
            answer = await self._probe.check(history.first_answer)
            history.first_answer = history.first_answer or answer
            await self._halt()
            await self._order(orders.ChecksDone())
            await self._order(orders.Serve())
