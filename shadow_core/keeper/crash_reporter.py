"""Writing crash reports: an engine's keeper says how it died, and its successor's what followed."""

import asyncio
import itertools
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from shadow_core.base.folder import Folder
from shadow_core.base.logs import log
from shadow_core.base.processes import Line
from shadow_core.base.settings import Spec
from shadow_core.monitoring import crashes
from shadow_core.monitoring.crashes import Clients, Crash, Takeover
from shadow_core.protocol.control import Carried, KeeperDied
from shadow_core.protocol.history import Ending, Failover, Term

WRITE_WITHIN = 5.0
PRINTED_WITHIN = 1.0  # before the end; an earlier traceback is of something that it survived
_BEGINNINGS = ("Traceback (most recent call last)", "Fatal Python error")


def _traceback(ending: Ending, errors: Iterable[Line]) -> str | None:
    if not ending.from_within or ending.cause == "hang":
        return None
    last = [line.text for line in errors if line.at > ending.at - PRINTED_WITHIN]
    lines = itertools.dropwhile(lambda text: not any(b in text for b in _BEGINNINGS), last)
    return "\n".join(lines) or None


class CrashReporter:
    def __init__(self, folder: Folder, spec: Spec) -> None:
        self._worker = spec.listen.url()
        self._folders = [folder.crashes, *map(Path, filter(None, [spec.options.crash_dir]))]
        self._writer = ThreadPoolExecutor(1)  # a slow disk must not hold up the engine
        self._predecessors: list[Term] = []

    async def ended(self, term: Term, errors: Iterable[Line], stacks: dict[str, str]) -> None:
        assert term.ending is not None
        self._report(term, traceback=_traceback(term.ending, errors), stacks=stacks)
        written = asyncio.wrap_future(self._writer.submit(lambda: None))
        await asyncio.wait([written], timeout=WRITE_WITHIN)

    def took_over(self, terms: list[Term], failover: Failover) -> None:
        """An engine whose keeper was killed has no report until now."""
        self._predecessors = [term for term in terms if term.since]
        milliseconds = round(sum(failover.phases_ms.values()), 2)
        for term in self._predecessors:
            self._report(term, takeover=Takeover(failover.to, failover.cache, milliseconds))

    def amend(self, news: Carried | KeeperDied) -> None:
        for term in self._predecessors:
            was_killed = term.ending is not None and term.ending.cause == "killed"
            if isinstance(news, Carried) and term is self._predecessors[-1]:
                counts = news.requests
                told = counts.continued, counts.resent, counts.failed, counts.suspected
                self._report(term, clients=Clients(*told, news.suspects, news.failures))
            elif isinstance(news, KeeperDied) and term.engine == news.engine and was_killed:
                self._report(term, reason=news.reason)

    def _report(self, term: Term, **news: Any) -> None:
        if (ending := term.ending) is not None and not ending.planned:
            crash = Crash(
                time=time.time() - (time.monotonic() - ending.at),
                worker=self._worker,
                engine=term.engine,
                role="shadow" if term.since is None else "active",
                cause=ending.cause,
                reason=ending.reason,
            )
            self._writer.submit(self._write, term.id, crash, news)

    def _write(self, id: str, crash: Crash, news: dict[str, Any]) -> None:
        for folder in self._folders:
            try:
                crashes.write(folder, id, crash, news)
            except OSError as error:
                log.warning("cannot write a crash report in %s: %s", folder, error)
