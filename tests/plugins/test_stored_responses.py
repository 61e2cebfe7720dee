"""Stored and background responses through two takeovers, the second with no shadow armed."""

import os
import shutil
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest

from shadow_core.base.folder import Folder
from tests.harness import wait_for
from tests.plugins.setups import CHAT_MODEL, KEY, PATIENCE, RealWorker, Stock

pytestmark = [pytest.mark.engine, pytest.mark.extended]
SHORT = {"model": CHAT_MODEL, "temperature": 0, "max_output_tokens": 16}
LONG = SHORT | {"max_output_tokens": 160}
BACKGROUND = LONG | {"input": "Take your time.", "background": True}
# The engine would run this itself.
TOOLS = [{"type": "code_interpreter", "container": {"type": "auto"}}]


def client(server):
    url = f"{server.url}/v1"
    return openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=PATIENCE).responses


def text(response):
    parts = [part.text for item in response.output for part in item.content]
    assert parts and all(parts), response
    return parts


def plain(value):
    return value.model_dump(warnings=False)


def finished(api, id):
    def found():
        response = api.retrieve(id)
        return response.status not in ("queued", "in_progress") and response

    return wait_for(found, f"{id} to finish", 120)


def read(stream, events):
    for event in stream:
        events.append(event)


def converse(api):
    first = api.create(**SHORT, input="Hello.")
    *_, second = api.create(**SHORT, input="And?", previous_response_id=first.id, stream=True)
    return first, second.response


def follow(api, previous, **fields):
    return api.create(**LONG, input="Go on.", previous_response_id=previous.id, **fields)


@pytest.fixture(scope="module")
def setup(engine):
    command = [*engine.command(), "--tool-server", "demo"]
    if engine.venv == "sglang-newest":
        command.append("--enable-response-store")
    return command, {**engine.env, "VLLM_ENABLE_RESPONSES_API_STORE": "1"}


@pytest.fixture(scope="module")
def expected(setup, tmp_path_factory):
    stock = Stock(setup[0], tmp_path_factory.mktemp("s"), setup[1])
    try:
        api = client(stock.up())
        *_, last = follow(api, converse(api)[1], stream=True)
        third = last.response
        return SimpleNamespace(
            third=text(third),
            fourth=text(follow(api, third)),
            background=text(finished(api, api.create(**BACKGROUND).id)),
        )
    finally:
        stock.stop()


@pytest.fixture(scope="module")
def worker(setup, expected, tmp_path_factory):
    worker = RealWorker(setup[0], tmp_path_factory.mktemp("w"), setup[1])
    yield worker
    print(worker.log[-30000:])
    assert worker.stop(signal.SIGTERM) == 0
    assert not (worker.folder / "stored-responses").exists()


@pytest.fixture(scope="module")
def seen(engine, worker):
    """What clients had and saw."""
    worker.wait_for_role("active")
    api, seen = client(worker), SimpleNamespace(stream=[], posted=[], fetched=[])
    seen.folder = Folder(worker.folder).responses
    seen.first, seen.second = converse(api)
    seen.before = {response.id: plain(api.retrieve(response.id)) for response in converse(api)}
    seen.unstored = api.create(**SHORT, input="Hush.", store=False)
    worker.armed()
    for role in ("active", "shadow"):
        for pid in worker.engine(role)["device_pids"]:
            (worker.brakes / str(pid)).touch()

    def progress(count):
        goal = len(seen.stream) + count
        wait_for(lambda: len(seen.stream) >= goal, "more of the stream", 60)

    with ThreadPoolExecutor() as pool:
        reading = [pool.submit(read, follow(api, seen.second, stream=True), seen.stream)]
        seen.polled, seen.unwatched, seen.cancelled, seen.cancelled_later = (
            api.create(**BACKGROUND) for _ in range(4)
        )
        seen.following = follow(api, seen.second, background=True)
        seen.with_tools = api.create(**BACKGROUND, tools=TOOLS)
        if engine.name == "vllm":
            reading.append(pool.submit(read, api.create(**BACKGROUND, stream=True), seen.posted))
            wait_for(lambda: len(seen.posted) > 3, "background events")
            again = api.retrieve(seen.posted[0].response.id, stream=True, starting_after=2)
            reading.append(pool.submit(read, again, seen.fetched))
        assert api.cancel(seen.cancelled.id).status == "cancelled"
        progress(8)
        wait_for(lambda: worker.metrics()["shadow_engine_standbys"] == len(reading), "standbys")
        worker.kill()
        assert api.cancel(seen.cancelled_later.id).status == "cancelled"
        assert api.retrieve(seen.polled.id).status in ("queued", "in_progress")
        progress(20)
        assert worker.engine("shadow") is None
        assert api.retrieve(seen.polled.id).status in ("queued", "in_progress")
        worker.kill()
        for reader in reading:
            reader.result()
    wait_for(lambda: not os.listdir(seen.folder / "unfinished"), "background responses", 120)
    return seen


@pytest.fixture
def api(worker):
    return client(worker)


def test_a_standby_starts_no_background_response(worker, seen):
    assert "never retrieved" not in worker.log


def test_what_was_stored_is_still_there(api, seen):
    assert {id: plain(api.retrieve(id)) for id in seen.before} == seen.before
    for id in (seen.unstored.id, "resp_unknown", "resp_..", "resp_" + "x" * 5000):
        with pytest.raises(openai.NotFoundError):
            api.retrieve(id)


def test_a_stream_that_follows_a_stored_response_is_continued_and_stored(api, seen, expected):
    assert [event.sequence_number for event in seen.stream] == list(range(len(seen.stream)))
    opened, closed = seen.stream[0].response, seen.stream[-1].response
    stored = api.retrieve(opened.id)
    assert text(closed) == text(stored) == expected.third
    assert stored.created_at == opened.created_at
    assert text(follow(api, stored)) == expected.fourth


def test_background_responses_finish_under_their_ids(api, seen, expected):
    wanted = [expected.background, expected.background, expected.third]
    for queued, words in zip([seen.polled, seen.unwatched, seen.following], wanted, strict=True):
        response = api.retrieve(queued.id)
        assert response.status in ("completed", "incomplete")
        assert (text(response), response.created_at) == (words, queued.created_at)


def test_a_cancelled_response_stays_cancelled(api, seen):
    for response in (seen.cancelled, seen.cancelled_later):
        assert api.retrieve(response.id).status == "cancelled"


def test_a_response_whose_tools_the_engine_runs_fails(api, seen):
    response = api.retrieve(seen.with_tools.id)
    assert response.status == "failed" and "never run twice" in response.error.message


def test_a_background_streams_events_are_the_same_for_every_reader(api, engine, seen, expected):
    if engine.name == "sglang":
        pytest.skip("stock SGLang keeps no events")
    events, id = list(map(plain, seen.posted)), seen.posted[0].response.id
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert list(map(plain, seen.fetched)) == events[3:]
    assert list(map(plain, api.retrieve(id, stream=True))) == events
    assert text(seen.posted[-1].response) == text(api.retrieve(id)) == expected.background
    deltas = [event["delta"] for event in events if event["type"].endswith("text.delta")]
    assert "".join(deltas) == "".join(expected.background)

    with api.create(**BACKGROUND | {"max_output_tokens": 900}, stream=True) as stream:
        api.cancel(next(stream).response.id)
        with pytest.raises(openai.APIError, match="is cancelled"):
            list(stream)


def test_the_files_are_private_and_a_folder_that_takes_none_fails_no_request(api, seen, expected):
    for path in seen.folder.iterdir():
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
    shutil.rmtree(seen.folder)
    seen.folder.touch()
    kept = follow(api, converse(api)[1])
    assert text(api.retrieve(kept.id)) == expected.third
    assert text(finished(api, api.create(**BACKGROUND).id)) == expected.background
    seen.folder.unlink()
    api.create(**SHORT, input="Hello.")
    assert len(os.listdir(seen.folder)) == 5
