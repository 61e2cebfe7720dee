"""One background response. No client's connection holds it, so a file plays the gateway's part.

The file has the request, and then the response's events and notes, marked as a stream's are.
"""

import asyncio
import os
from dataclasses import dataclass
from typing import Any

from shadow_core.base.logs import log
from shadow_core.in_engine.streams import marks, shelf
from shadow_core.in_engine.streams.readmission import Readmission
from shadow_core.in_engine.streams.routes import USUAL
from shadow_core.in_engine.streams.store import RESPONSES, Entry, Store, pack
from shadow_core.in_engine.streams.transcript import NOTE_INTERVAL, Transcript

MAX_DEATHS = 8


@dataclass
class Order:
    """What another engine needs to make the same request."""

    id: str
    kind: Any  # the engine's class for it
    body: bytes
    entries: dict[str, Entry]  # its own, and that of the response which it follows
    once: bool  # the engine may run tools for it
    lineage: str  # of the weights that began it
    deaths: int = 0
    progress_at_death: int = -1


class Job:
    def __init__(self, store: Store, order: Order, past: bytes = b"") -> None:
        self._store, self.order, self.entry = store, order, order.entries[order.id]
        events, notes, rest = marks.split(past)
        self._lost = marks.LOST in notes
        self._unwritten: bytes | None = b"" if self._lost else past.removesuffix(rest)
        self._progress = len(self._unwritten)
        noted = b"" if self._lost else b",".join(filter(None, notes))
        self.record = Transcript({}, USUAL["/v1/responses"], noted, Readmission())
        self.record.send = self._send
        self.news = asyncio.Event()  # replaced each time that it is set
        self.is_over = False
        self._publish(events)

    def count_death(self, lineage: str) -> str | None:
        """Returns why the response must not go on, if it must not."""
        order, stalled = self.order, self._progress == self.order.progress_at_death
        order.deaths, order.progress_at_death = order.deaths + 1, self._progress
        if order.once:
            return "the engine died, and may have run this response's tools, which never run twice"
        if lineage != order.lineage:
            return "the engine died, and the model has been loaded anew since this response began"
        if self._lost and self.entry.events:
            return "the engine died, and this response cannot be continued"
        if stalled or order.deaths == MAX_DEATHS:
            return f"this response was running at {order.deaths} takeovers and may have caused them"
        return None

    def begin(self) -> None:
        """From here on it outlives the engine."""
        id, past, self._unwritten = self.order.id, self._unwritten or b"", None
        self._store.running[id] = self.entry
        self._store.shelf.discard(id)
        events, self.entry.events = self.entry.events, self.entry.events and []  # `past` has them
        try:
            shelf.write(self._store.job_file(id), pack(self.order) + past)
        except Exception as error:
            log.warning("a takeover would lose background response %r: %r", id, error)
        self.entry.events = events
        self._note_progress()

    def _note_progress(self) -> None:
        if not self.is_over:
            if self.record.unstreamed:
                self._keep(self.record.take_marked())
            asyncio.get_running_loop().call_later(NOTE_INTERVAL, self._note_progress)

    async def _send(self, marked: bytes) -> None:
        self._keep(marked)

    def _keep(self, marked: bytes) -> None:
        if self._unwritten is not None:
            self._unwritten += marked
        elif marked and self._store.running.get(self.order.id) is self.entry:
            path = self._store.job_file(self.order.id)
            try:
                with open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb") as file:
                    file.write(marked)
            except OSError:  # from an earlier point, the next engine could write another text
                shelf.remove(path)
        self._publish(marks.split(marked)[0])

    def _publish(self, events: bytes) -> None:
        if self.entry.events is not None:
            self.entry.events += events.split(b"\n\n")[:-1]
        self.news.set()
        self.news = asyncio.Event()

    def end(self, failure: str = "the engine could not finish this response") -> None:
        """`failure` counts only if the engine has left the response unfinished."""
        if not self.is_over:
            self.is_over = True
            if not self.entry.is_finished:
                response = self.entry.values[RESPONSES]
                response.status = "failed"
                response.error = {"code": "server_error", "message": failure}
            self._publish(marks.split(self.record.take_marked(last=True))[0])
            self._store.save(self.entry)
