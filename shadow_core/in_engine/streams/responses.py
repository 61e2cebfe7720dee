"""An engine's Responses server, with its store and its background responses made to outlive it.

vLLM and SGLang have the same class for this, and a plugin's `Stored` says where its own differs.
"""

import asyncio
import contextvars
import dataclasses
import json
import os
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from pathlib import Path
from typing import Any

from shadow_core.base.errors import error_body
from shadow_core.base.logs import log
from shadow_core.in_engine import plugin
from shadow_core.in_engine.hooks import Hook, Original
from shadow_core.in_engine.streams import shelf, transcript
from shadow_core.in_engine.streams.job import Job, Order
from shadow_core.in_engine.streams.routes import Stored
from shadow_core.in_engine.streams.store import RESPONSES, Draft, Entry, Store, Table, draft, unpack
from shadow_core.in_engine.streams.transcript import Step

SETTLE = 1.0  # after a takeover, clients that are waiting go first
_LAST_EVENTS = tuple(b"event: response.%b\n" % s for s in (b"completed", b"incomplete", b"failed"))


class _Event:
    """One that is already spelt out, with what the engine's route asks of an event."""

    def __init__(self, text: bytes) -> None:
        self.type, _, self._data = text.decode().removeprefix("event: ").partition("\ndata: ")

    def model_dump_json(self, **_: Any) -> str:
        return self._data


def _last_event(entry: Entry | None) -> bytes:
    """For a stream that has none of the engine's. The engine would leave its reader waiting."""
    message = "this response is no longer stored"
    if entry is not None:
        response = entry.values[RESPONSES]
        error = getattr(response, "error", None)
        message = error["message"] if error else f"this response is {response.status}"
    return b"event: error\ndata: %b" % error_body(502, message)


class Responses:
    def __init__(self, server: Any, stored: Stored, folder: Path) -> None:
        self._server, self._events = server, stored.events
        self._store = Store(folder)
        self.lineage = ""
        self._jobs: dict[str, Job] = {}
        self._resuming: dict[Path, asyncio.Task[None]] = {}
        self._create = server.create_responses
        server.response_store_lock = self._store
        for name in (RESPONSES, *stored.tables):
            setattr(server, name, Table(self._store, name))
        for hook in self.hooks(stored):
            plugin.hooks().attach(server, hook.wrapper, self)

    @classmethod
    def hooks(cls, stored: Stored) -> list[Hook]:
        wrappers: dict[str, Original] = {
            "create_responses": cls._create_for_client,
            "retrieve_responses": cls._retrieve,
            "cancel_responses": cls._cancel,
        }
        if stored.events is not None:
            wrappers |= {stored.events.reader: cls._read, stored.events.writer: cls._write}
        return [
            Hook(f"{stored.server}.{name}", wrapper, fires=False, one_object=True)
            for name, wrapper in wrappers.items()
        ]

    def open(self) -> None:
        self._store.serving = True

    async def inherit(self) -> None:
        """Take on what earlier engines left. Whatever a client asks for is found without this."""
        await asyncio.sleep(SETTLE)
        for path in shelf.files_in(self._store.jobs_folder):
            await self._resumed(path)
        self._store.shelf.adopt(await asyncio.to_thread(self._store.shelf.survey))

    async def _create_for_client(self, _: Original, request: Any, raw_request: Any = None) -> Any:
        if not request.background:
            return await self._create(request, raw_request)
        id, own, record = request.request_id, draft.get(), transcript.current.get()
        has_events = request.stream and self._events is not None
        if has_events and record is not None and record.continues:
            return self._read(None, id)  # it is the reading that goes on; the job has its own file
        body, earlier = await raw_request.body(), self._store.find(id) or Entry(id)
        events: list[bytes] | None = [] if has_events else None
        own.entries[id] = dataclasses.replace(earlier, values={**earlier.values}, events=events)
        order = Order(id, type(request), body, own.entries, record is None, self.lineage)
        job = Job(self._store, order)
        if record is not None:
            job.record.ids = record.ids
        result, has_started = await self._start(job, request, raw_request)
        if has_started:
            job.begin()
        return result

    async def _start(self, job: Job, request: Any, raw_request: Any) -> tuple[Any, bool]:
        """The engine's answer, and whether it has put the response in the background."""
        id, tasks, own = job.order.id, self._server.background_tasks, draft.get()
        earlier, own.in_background = tasks.get(id), True
        token = transcript.current.set(job.record)  # the engine's task inherits it
        try:
            result = await self._create(request, raw_request)
        finally:
            transcript.current.reset(token)
        if (task := tasks.get(id)) is earlier or task is None:
            own.in_background = False
            return result, False

        def end(_: object) -> None:
            if not task.cancelled() and (error := task.exception()):
                log.error("background response %r has failed: %r", id, error)
            job.end()
            if self._jobs.get(id) is job:
                del self._jobs[id]

        self._jobs[id] = job
        task.add_done_callback(end)
        return result, True

    async def _retrieve(self, original: Original, id: str, *args: Any, **kwargs: Any) -> Any:
        await self._catch_up(id)
        return await original(id, *args, **kwargs)

    async def _cancel(self, original: Original, id: str) -> Any:
        await self._catch_up(id)
        return await original(id)

    async def _catch_up(self, id: str) -> None:
        path = self._store.job_file(id)
        is_left = self._store.serving and id not in self._store.running and os.path.exists(path)
        if is_left or path in self._resuming:
            await self._resumed(path)

    async def _resumed(self, path: Path) -> None:
        if path not in self._resuming:
            task = asyncio.create_task(self._resume(path), context=contextvars.Context())
            task.add_done_callback(lambda _: self._resuming.pop(path))
            self._resuming[path] = task
        await asyncio.shield(self._resuming[path])

    async def _resume(self, path: Path) -> None:
        order, past = unpack(shelf.read(path))
        if order is not None and order.id in self._store.running:
            return None
        if order is None or self._store.shelf.get(order.id):  # the engine died as it finished
            return shelf.remove(path)
        try:
            job = Job(self._store, order, past)
        except ValueError:  # or the file would end every engine in turn
            return Job(self._store, order).end("the engine died, and its notes are damaged")
        if failure := job.count_death(self.lineage):
            log.warning("background response %r has failed: %s", order.id, failure)
            return job.end(failure)
        job.record.continues = True
        job.record.created_at = job.entry.values[RESPONSES].created_at
        job.begin()  # first, so that this try is counted even if it ends the engine at once
        draft.set(Draft(order.entries))
        try:
            request = order.kind.model_validate(json.loads(order.body) | {"request_id": order.id})
            result, has_started = await self._start(job, request, None)
        except Exception as error:
            result, has_started = error, False
        if not has_started:
            said = getattr(result, "body", result)
            job.end(f"the engine died, and the next one refused to continue: {said!r}")
        return None

    async def _write(self, _: Original, request: Any, *args: Any, **kwargs: Any) -> None:
        """A streamed background response's task."""
        assert self._events is not None
        job = self._jobs[request.request_id]
        async for event in getattr(self._server, self._events.source)(request, *args, **kwargs):
            text = f"event: {event.type}\ndata: {event.model_dump_json(by_alias=True)}\n\n"
            job.record.add_event(text.encode())
        job.end()

    def _read(self, original: Original | None, id: str, after: int | None = None) -> Any:
        if original is not None and (entry := self._store.drafted(id)) and entry.events is None:
            return original(id, after)  # which refuses
        return self._relay(id, 0 if after is None else max(after + 1, 0))

    async def _relay(self, id: str, first: int) -> AsyncIterator[_Event]:
        """A reader is continued like any stream, with events' numbers in the place of tokens."""
        if (record := transcript.current.get()) is None:
            async for event, _ in self._follow(id, first):
                yield event
            return
        call = record.new_call()
        async for steps in record.replay(call, merge=True):
            first = steps[-1]["tokens"][-1] + 1
        async with aclosing(record.relay(call, self._follow(id, first), parsed=True)) as events:
            async for event in events:
                yield event

    async def _follow(
        self, id: str, number: int
    ) -> AsyncGenerator[tuple[_Event, list[Step] | None], None]:
        await self._catch_up(id)
        job = self._jobs.get(id)
        entry = job.entry if job else self._store.find(id)
        events = [] if entry is None or entry.events is None else entry.events
        while number < len(events) or (job and not job.is_over):
            if number < len(events):
                yield _Event(events[number]), [{"index": 0, "tokens": [number]}]
                number += 1
            elif job:
                await job.news.wait()
        if not (events and events[-1].startswith(_LAST_EVENTS)):
            yield _Event(_last_event(entry)), [{"index": 0, "tokens": [number - 1]}]
