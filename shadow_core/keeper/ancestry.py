"""How this engine stands to the worker's other editions."""

import hashlib
from contextlib import suppress

from shadow_core.base.errors import ShadowError, TransientError
from shadow_core.base.folder import Folder
from shadow_core.base.processes import background
from shadow_core.base.settings import Spec
from shadow_core.keeper.crew import Crew
from shadow_core.keeper.probe import Disagreement, Probe
from shadow_core.protocol import gms, transport
from shadow_core.protocol.editions import Descent, GetDescent, Lineage


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


class Ancestry:
    lineage: Lineage  # once it is learnt

    def __init__(self, folder: Folder, spec: Spec, crew: Crew, probe: Probe) -> None:
        self._folder, self._spec, self._crew, self._probe = folder, spec, crew, probe
        self._ranks: list[Descent] = []
        self._replicas = 1

    async def learn(self, replicas: int) -> None:
        self._replicas, self._ranks = replicas, await self._crew.order(GetDescent())

        def of(thing: str) -> list[str]:
            return sorted(getattr(rank.origins, thing) for rank in self._ranks)

        # A request that one engine took must not be refused by the next, half way through.
        spec, (name, longest) = self._spec, self._probe.served
        server = self._ranks[0].server, name, spec.api_key, spec.listen.root_path
        self.lineage = Lineage(
            edition=spec.options.edition,
            family=_digest(of("family")),
            answers=_digest(of("model"), server),
            weights=_digest(of("weights")),
            cache=_digest(of("cache")),
            kv=frozenset(of("kv")),
            longest=longest,
        )

    async def check(self, replica: Probe) -> None:
        """For an edition's first engine: the same model must give the same answers."""
        try:
            await replica.check(self._ranks[0].reference)
        except Disagreement:
            if not any(rank.borrows for rank in self._ranks):
                raise
            self._folder.unshared(self.lineage.edition).touch()
            raise TransientError(
                "this engine answers otherwise on the shared weights, so it needs its own copy"
            ) from None

    def retain(self) -> None:
        """For the engine that serves: let GMS free what only other editions had."""
        journals = [gms.journal_name(self.lineage.cache, n) for n in range(self._replicas)]
        request = gms.Retain(self.lineage.edition, journals)

        async def tell(device: str) -> None:
            with suppress(OSError, ShadowError):
                await transport.ask(self._folder.socket(f"gms-{device}"), request)

        for device in self._folder.devices():
            background(tell(device))
