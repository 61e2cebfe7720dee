"""Knowing when the engines that served before us can do no more harm.

The lock proves nothing: it is free while a dead engine's threads may run and its GPU writes.

- The *near* fence passes once their main threads are dead, in about a millisecond. After it the
  journal is still, and we may serve from every unit that it does not call hot.
- The *far* fence passes once their processes are wholly gone, and their GPU work with them.
"""

import asyncio
import shutil
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from shadow_core.base.folder import Folder, is_locked, read_json, write_json
from shadow_core.keeper.engine_processes import Ending
from shadow_core.monitoring.heartbeat import Heartbeat
from shadow_core.protocol import transport
from shadow_core.protocol.transport import Channel

# An engine that dies this soon after it took over may have been killed by the cache it kept.
SUSPICION_WINDOW = 10.0
# For an engine whose pidfds we never got: how long we wait after its last descriptor closed.
STRANGER_GRACE = 1.0


@dataclass
class Term:
    """An engine's time as the active one, recorded in its folder before it touches anything."""

    home: Path
    since: float
    took_over: bool
    url: str | None = None  # what it told routers
    ending: Ending | None = None

    def save(self) -> None:
        fields = {key: value for key, value in asdict(self).items() if key != "home"}
        write_json(self.home / "term.json", fields)

    @classmethod
    def load(cls, home: Path) -> "Term | None":
        if (fields := read_json(home / "term.json")) is None:
            return None
        ending = fields.pop("ending")
        return cls(home, **fields, ending=Ending(**ending) if ending else None)


class Fence:
    def __init__(self, folder: Folder, engine: str) -> None:
        self._folder, self._engine = folder, engine
        self._pidfds: dict[str, list[int]] = {}
        self.terms: list[Term] = []  # the earlier ones, oldest first

    async def witness(self) -> None:
        """Get pidfds of the other engines while they live. These work across PID namespaces."""
        others = set(self._folder.engine_ids()) - {self._engine}
        for engine in self._pidfds.keys() - others:
            transport.close_all(self._pidfds.pop(engine))
        for engine in others - self._pidfds.keys():
            with suppress(OSError), Channel.connect(self._folder.keeper_socket(engine)) as channel:
                channel.send({"op": "witness"})
                _, pidfds = await asyncio.wait_for(channel.next(), 1)
                if pidfds:
                    self._pidfds[engine] = pidfds

    def pass_near(self) -> None:
        """Call with the lock held."""
        homes = (self._folder.engines / e for e in self._folder.engine_ids() if e != self._engine)
        self.terms = sorted(filter(None, map(Term.load, homes)), key=lambda term: term.since)
        for term in self.terms:
            for path in term.home.glob("*.heartbeat"):
                with suppress(FileNotFoundError):
                    Heartbeat(path).wait_for_death()
            term.ending = term.ending or Ending("killed", "its top process died")

    def suspicion(self) -> str | None:
        """Why the cache that the earlier engines left should be dropped, if it should."""
        for term in self.terms:
            assert term.ending is not None
            if term.ending.suspect:
                return f"{term.home.name} failed with {term.ending.reason}"
            brief = term.ending.at - term.since < SUSPICION_WINDOW
            if term.took_over and brief and not term.ending.planned:
                return f"{term.home.name} died soon after it took over"
        return None

    async def pass_far(self) -> None:
        for term in self.terms:
            pidfds = self._pidfds.get(term.home.name)
            for pidfd in pidfds or ():
                await transport.readable(pidfd)
            if not pidfds:
                while any(map(is_locked, term.home.glob("*.heartbeat"))):
                    await asyncio.sleep(0.01)
                assert term.ending is not None
                await asyncio.sleep(min(term.ending.at - time.monotonic(), 0) + STRANGER_GRACE)

    def forget(self) -> None:
        """Call after the far fence, once what the earlier engines left has been dealt with."""
        for term in self.terms:
            shutil.rmtree(term.home, ignore_errors=True)
            transport.close_all(self._pidfds.pop(term.home.name, ()))
