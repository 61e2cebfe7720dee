"""Adding to the worker's history, which only the active engine's keeper may do."""

from collections.abc import Callable

from shadow_core.base.folder import Folder
from shadow_core.monitoring.roster import Roster
from shadow_core.protocol import records
from shadow_core.protocol.control import Carried, KeeperDied
from shadow_core.protocol.engine import Chose, Dropped, SaveChange
from shadow_core.protocol.history import Failover, History


class HistoryWriter:
    def __init__(self, folder: Folder, roster: Roster, announce: Callable[[History], None]) -> None:
        self._folder, self._roster, self._announce = folder, roster, announce

    def of(self, family: str) -> History:
        """The history, without what belonged to another set of pages."""
        history = self._roster.history
        if history.family != family:
            history.family, history.first_answer = family, None
            history.changes, history.choices = {}, {}
        return history

    def promoted(self, failover: Failover | None) -> None:
        """The first promotion is no failover, but it shows that the worker has served."""
        if failover is not None:
            self._roster.history.add(failover)
        self._publish()

    def change(self, request: SaveChange) -> None:
        """One entry for each thing that exists, so they are bounded by what the engine holds."""
        changes = self._roster.history.changes
        changes.pop(request.name, None)
        if request.change is not None:
            changes[request.name] = request.change
        self._publish()

    def chose(self, news: Chose) -> None:
        self._roster.history.choices[news.name] = news.choice
        self._publish()

    def dropped(self, news: Dropped) -> None:
        self._roster.history.dropped_blocks += news.blocks
        self._publish()

    def amend(self, engine: str, news: Carried | KeeperDied) -> None:
        for failover in self._roster.history.recent:
            if isinstance(news, Carried) and failover.to == engine:
                failover.requests = failover.requests or news.requests
            elif isinstance(news, KeeperDied) and failover.source == news.engine:
                failover.reason = news.reason if failover.cause == "killed" else failover.reason
        self._publish()

    def _publish(self) -> None:
        self._roster.history.revision += 1
        self._announce(self._roster.history)
        records.save(self._folder.history, self._roster.history)
