"""Stored responses, kept in the worker's folder in place of the engine's own dicts.

What a request writes goes to its *draft*, which no other request sees. Engines hold one lock
whenever they store a response or change its status, so a finished response is saved as that lock
is released, before any client can hear of it.
"""

import io
import pickle
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shadow_core.base.logs import log
from shadow_core.in_engine.streams import shelf, transcript

MAX_BYTES = 256 << 20
MAX_COUNT = 10_000
RESPONSES = "response_store"


@dataclass(eq=False)
class Entry:
    """All that is kept under one response's id."""

    id: str
    values: dict[str, Any] = field(default_factory=dict)  # by the name of the engine's dict
    events: list[bytes] | None = None  # of a streamed background response
    saved: bool = False

    @property
    def is_finished(self) -> bool:
        response = self.values.get(RESPONSES)
        return response is not None and response.status not in ("queued", "in_progress")


@dataclass
class Draft:
    """The entries that one request has read or written."""

    entries: dict[str, Entry] = field(default_factory=dict)
    in_background: bool = False  # then its job says when to save


draft: ContextVar[Draft] = ContextVar("draft")


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # Pydantic validates some of a message's lists lazily.
        return (list, (list(value),)) if isinstance(value, Iterator) else NotImplemented


def pack(value: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def unpack(data: bytes | None) -> tuple[Any, bytes]:
    """The value, or None if it is missing or damaged, and the bytes that follow it."""
    if data is not None:
        try:
            return pickle.load(file := io.BytesIO(data)), file.read()
        except Exception as error:
            log.warning("a stored response cannot be read: %s", type(error).__name__)
    return None, b""


class Store:
    """It stands in for the engine's lock too. Nothing suspends under that, so it excludes none."""

    def __init__(self, folder: Path) -> None:
        self.shelf = shelf.Shelf(folder, MAX_BYTES, MAX_COUNT)
        self.jobs_folder = folder / "unfinished"
        self.running: dict[str, Entry] = {}  # this engine's background responses
        self.serving = False

    def job_file(self, id: str) -> Path:
        return self.jobs_folder / shelf.name_of(id)

    def find(self, id: str) -> Entry | None:
        entry: Entry | None = self.running.get(id) or unpack(self.shelf.get(id))[0]
        if entry is None and (order := unpack(shelf.read(self.job_file(id)))[0]):
            return order.entries[id]  # type: ignore[no-any-return]
        return entry

    def drafted(self, id: str) -> Entry | None:
        """A request keeps what it has read, so an entry is not dropped between two of its reads."""
        entries = draft.get().entries
        if id not in entries and (entry := self.find(id)):
            entries[id] = entry
        return entries.get(id)

    def save(self, entry: Entry) -> None:
        entry.saved = True
        if self.running.get(entry.id, entry) is not entry:
            return  # a client has given its id to a later response
        try:
            self.shelf.put(entry.id, pack(entry))
        except Exception as error:
            log.error("response %r cannot be stored: %r", entry.id, error)
        self.running.pop(entry.id, None)
        shelf.remove(self.job_file(entry.id))

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, *_: object) -> None:
        own, record = draft.get(), transcript.current.get()
        new = [entry for entry in own.entries.values() if entry.is_finished and not entry.saved]

        def save() -> None:
            if record is None or not record.is_standby:
                for entry in new:
                    self.save(entry)

        if new and self.serving and not own.in_background:
            if record is not None:
                record.watch(save)  # a standby that has reached its end may yet be promoted
            save()


class Table:
    """In place of one of the engine's dicts, as far as engines use them."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, name

    def get(self, id: str | None, default: Any = None) -> Any:
        entry = None if id is None else self._store.drafted(id)
        return entry.values.get(self._name, default) if entry else default

    def __getitem__(self, id: str) -> Any:
        if (value := self.get(id)) is None:
            raise KeyError(id)
        return value

    def __setitem__(self, id: str, value: Any) -> None:
        entry = self._store.drafted(id) or draft.get().entries.setdefault(id, Entry(id))
        entry.values[self._name] = value
        if self._name == RESPONSES:
            entry.saved = False
            if (record := transcript.current.get()) and record.created_at is not None:
                value.created_at = record.created_at
