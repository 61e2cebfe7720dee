"""When a response is saved, and which unfinished ones a later engine gives up."""

import asyncio
from types import SimpleNamespace

import pytest

from shadow_core.in_engine import plugin
from shadow_core.in_engine.hooks import Hooks
from shadow_core.in_engine.streams import marks, transcript
from shadow_core.in_engine.streams.job import MAX_DEATHS, Job, Order
from shadow_core.in_engine.streams.readmission import Readmission
from shadow_core.in_engine.streams.responses import Responses
from shadow_core.in_engine.streams.routes import Answers, Stored
from shadow_core.in_engine.streams.store import RESPONSES, Draft, Entry, Store, Table, draft, unpack
from shadow_core.in_engine.streams.transcript import Transcript


@pytest.mark.parametrize("promoted", [False, True])
def test_a_standby_that_has_finished_stores_only_if_it_is_promoted(tmp_path, promoted):
    async def run():
        store, record = Store(tmp_path), Transcript({}, Answers(), b"1", Readmission(), True)
        store.serving = True
        draft.set(Draft())
        transcript.current.set(record)
        async with store:
            Table(store, "messages")["id"] = [{"content": iter(["lazily validated"])}]
            Table(store, RESPONSES)["id"] = SimpleNamespace(status="completed")
        record.follow(b"2", promoted=False)
        assert store.find("id") is None
        record.follow(b"", promoted=True) if promoted else record.abandon()

    asyncio.run(run())
    found = Store(tmp_path).find("id")
    assert bool(found) == promoted
    assert not found or found.values["messages"] == [{"content": ["lazily validated"]}]


def begin(folder):
    entry = Entry("id", {RESPONSES: SimpleNamespace(status="queued", created_at=1)}, events=[])
    job = Job(Store(folder), Order("id", None, b"{}", {"id": entry}, once=False, lineage=""))
    job.begin()
    return job


def inherit(folder):
    store = Store(folder)
    return Job(store, *unpack(store.job_file("id").read_bytes()))


async def step(job, number):
    await job.record.send(b"data: %d\n\n" % number + marks.mark(b"%d" % number))


def test_events_and_notes_stay_in_step_through_torn_writes_until_too_many_deaths(tmp_path):
    async def run():
        job = begin(tmp_path)
        for death in range(1, MAX_DEATHS + 1):
            await step(job, death)
            with Store(tmp_path).job_file("id").open("ab") as file:
                file.write(b"data: torn\n\n\n:shadow 9")
            job, numbers = inherit(tmp_path), [*range(1, death + 1)]
            assert job.entry.events == [b"data: %d" % number for number in numbers]
            assert job.record.past.take(0, merge=True) == [[{"index": 0, "tokens": numbers}]]
            assert (job.count_death("") is None) == (death < MAX_DEATHS)
            job.begin()

    asyncio.run(run())


@pytest.mark.parametrize("why", ["may have caused", "loaded anew", "be continued", "damaged"])
def test_a_response_that_must_not_go_on_fails_and_says_why(tmp_path, why, monkeypatch):
    stored = Stored("engine:Server", tables=())
    monkeypatch.setattr(plugin, "hooks", lambda: Hooks("engine", [], Responses.hooks(stored)))

    async def retrieve(id):
        return Store(tmp_path).find(id).values[RESPONSES]

    async def run():
        await step(job := begin(tmp_path), 1)
        if why == "may have caused":
            job = inherit(tmp_path)
            assert job.count_death("") is None
            job.begin()
        elif why != "loaded anew":
            await job.record.send(marks.mark(b"{" if why == "damaged" else marks.LOST))
        server = SimpleNamespace(
            create_responses=None, retrieve_responses=retrieve, cancel_responses=retrieve
        )
        responses = Responses(server, stored, tmp_path)
        responses.lineage = "other" * (why == "loaded anew")
        responses.open()
        return await server.retrieve_responses("id")

    response = asyncio.run(run())
    assert response.status == "failed" and why in response.error["message"]
    assert not Store(tmp_path).job_file("id").exists()
