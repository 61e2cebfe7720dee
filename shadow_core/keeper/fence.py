"""Knowing when the engines that served before us can do no more harm.

The lock proves nothing: it is free while a dead engine's threads may run and its GPU writes.

- The *near* fence passes once their main threads are dead, in about a millisecond. After it the
  journal is still, and we may serve from every unit that it does not call hot.
- The *far* fence passes once their processes are wholly gone, and their GPU work with them.

A parked shadow learns all that this needs from the other keepers while they live, so it needs no
file. Files are for an engine that starts after a death.
"""

import asyncio
import time
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from shadow_core.base.errors import ShadowError
from shadow_core.base.folder import Folder, is_occupied, remove_home
from shadow_core.base.processes import readable
from shadow_core.monitoring.heartbeat import Heartbeat
from shadow_core.protocol import records, transport
from shadow_core.protocol.control import State, Witness
from shadow_core.protocol.history import Ending, Term

# For an engine whose pidfds we never got: how long we wait after its last descriptor closed.
STRANGER_GRACE = 1.0


class _Handles(NamedTuple):
    """These work across PID namespaces."""

    pidfds: list[int]
    heartbeats: list[Heartbeat]


class Fence:
    def __init__(self, folder: Folder, engine: str) -> None:
        self._folder, self._engine = folder, engine
        self._heard: dict[str, State] = {}  # the living, and the dead that may still matter
        self._handles: dict[str, _Handles] = {}
        self.terms: list[Term] = []  # the earlier ones, oldest first; each has its ending

    def hear(self, state: State) -> None:
        self._heard[state.id] = state
        for other in list(self._heard.values()):
            if other.ended and (other.term.since is None or _outdates(state.term, other.term)):
                self._drop(other.id)

    def _drop(self, engine: str) -> None:
        self._heard.pop(engine, None)
        if handles := self._handles.pop(engine, None):
            transport.close_all(handles.pidfds)

    async def witness(self) -> None:
        """Get hold of the other engines' processes while they live."""
        for state in list(self._heard.values()):
            if state.parked and not state.ended and state.id not in self._handles:
                with suppress(OSError, ShadowError):
                    path = self._folder.keeper_socket(state.id)
                    fds = (await transport.ask_with_descriptors(path, Witness()))[1]
                    self._handles[state.id] = _Handles(fds[::2], [*map(Heartbeat, fds[1::2])])
                    transport.close_all(fds[1::2])

    def _term_of(self, engine: str) -> Term:
        heard = self._heard.get(engine)
        if heard is not None and heard.term.ending is not None:
            return heard.term
        saved = records.load(self._folder.term_record(engine), Term)
        if saved is not None and (saved.since or 0) > time.monotonic():
            saved = None  # from before the host restarted
        if saved is not None and (heard is None or saved.since is not None):
            return saved
        if heard is not None:
            return heard.term
        return Term(engine, since=0, ending=Ending("error", "an unknown cause", suspect=True))

    async def pass_near(self) -> None:
        """Call with the lock held, having heard all that the other keepers have said."""
        others = {*self._folder.engine_ids(), *self._heard} - {self._engine}
        served = [term for term in map(self._term_of, others) if term.since is not None]
        served.sort(key=lambda term: term.since or 0)
        # One whose record is lost may have been the last.
        known = [t for t in served if not (t.since and any(_outdates(s, t) for s in served))]
        unsaid = Ending("killed", "its top process died")
        self.terms = [replace(term, ending=term.ending or unsaid) for term in known]
        for term in self.terms:
            while not self._is_still(term.engine):
                await asyncio.sleep(0.001)

    def _is_still(self, engine: str) -> bool:
        if handles := self._handles.get(engine):
            return all(heartbeat.is_dead(wait=0.005) for heartbeat in handles.heartbeats)
        return not is_occupied(self._folder.engines / engine)

    @property
    def after_fault(self) -> bool:
        """Whether an earlier engine's device may have written where it should not."""
        return any(term.ending and term.ending.suspect for term in self.terms)

    async def pass_faulty(self) -> None:
        """Wait until no device that may write anywhere can write at all."""
        for term in self.terms:
            assert term.ending is not None
            if term.ending.suspect and not term.ending.is_quiet:
                await self._outwait(term)

    async def pass_far(self) -> None:
        for term in self.terms:
            await self._outwait(term)

    async def _outwait(self, term: Term) -> None:
        assert term.ending is not None
        if handles := self._handles.get(term.engine):
            for pidfd in handles.pidfds:
                await readable(pidfd)
        else:
            await asyncio.sleep(min(term.ending.at - time.monotonic(), 0) + STRANGER_GRACE)

    def forget(self) -> None:
        """Call after the far fence, once what the earlier engines left has been dealt with."""
        for term in self.terms:
            remove_home(self._folder.engines / term.engine)
            self._drop(term.engine)


def _outdates(later: Term, earlier: Term) -> bool:
    return later.settled and (later.since or 0) > (earlier.since or 0)
