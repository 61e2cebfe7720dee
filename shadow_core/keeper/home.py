"""An engine's own folder, which holds its sockets and the record of its term."""

import asyncio
import os
import shutil
from contextlib import suppress

from shadow_core.base.errors import TransientError
from shadow_core.base.folder import Folder, is_occupied, occupy, remove_home, remove_shared_files
from shadow_core.protocol import records
from shadow_core.protocol.history import Term


class Home:
    def __init__(self, folder: Folder, term: Term) -> None:
        self._folder, self._term = folder, term
        self._path = folder.engines / term.engine
        try:
            self._remove_abandoned()
            self._lock = self._make()
        except OSError as error:
            raise TransientError(f"cannot write to {folder.path}: {error.strerror}") from None

    def _remove_abandoned(self) -> None:
        """Those of dead engines that never served. A successor removes the others."""
        for other in self._folder.engine_ids():
            term = records.load(self._folder.term_record(other), Term)
            if term and term.since is None and not is_occupied(self._folder.engines / other):
                remove_home(self._folder.engines / other)

    def _make(self) -> int:
        """It appears whole and occupied."""
        self._folder.engines.mkdir(exist_ok=True)
        draft = self._path.with_name(f".{self._path.name}")
        draft.mkdir(exist_ok=True)
        lock = occupy(draft)
        try:
            (draft / self._folder.term_record("").name).write_bytes(records.encode(self._term))
            draft.rename(self._path)
        except OSError:
            os.close(lock)
            remove_home(draft)
            raise
        return lock

    def save_term(self) -> None:
        """If this fails, an engine that starts later finds no record, and drops the cache."""
        records.save(self._folder.term_record(self._term.engine), self._term)

    async def keep(self) -> None:
        """Make it again if someone deletes it, and finish removals that failed half way."""
        while True:
            await asyncio.sleep(1)
            with suppress(OSError):
                if not self._path.exists() and not self._folder.is_deleted():
                    lost, self._lock = self._lock, self._make()
                    os.close(lost)
                for remains in self._folder.engines.glob(".*.*") if self._term.since else ():
                    shutil.rmtree(remains)

    def leave(self) -> None:
        """Call once the engine's processes are gone."""
        (remove_home if self._term.since is None else remove_shared_files)(self._path)
