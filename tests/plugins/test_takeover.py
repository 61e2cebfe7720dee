"""One suite for every real engine: its answers through takeovers against the stock engine's."""

import asyncio
import json
import os
import signal

import openai
import pytest

from shadow_core.base.folder import Folder
from shadow_core.protocol import engine_http, stream_notes
from tests.harness import answers, cli, is_alive, request, wait_for
from tests.plugins.kinds import (
    COMMON,
    PENALISED,
    REPETITIVE,
    SCHEMA,
    STORY,
    assemble,
    assert_same,
    kinds,
    route,
    streamed,
)
from tests.plugins.setups import AUTH, CHAT_MODEL, KEY, PATIENCE

pytestmark = pytest.mark.engine


async def ask(api, body, events):
    """Through the official client. `events` grows as they arrive."""
    body = dict(body)
    known = {key: body.pop(key) for key in ("model", "prompt", "messages", "stream") if key in body}
    create = api.chat.completions.create if "messages" in known else api.completions.create
    reply = await create(**known, extra_body=body)
    if known.get("stream"):
        async for event in reply:
            events.append(event.model_dump(warnings=False))
    else:
        events.append(reply.model_dump(warnings=False))


def ask_all(url, bodies, interrupt=None):
    """Send all at once. `interrupt` is called when most streams have begun.

    Not all: an engine may hold back a tool call, or text that may become a stop string.
    """

    async def run():
        api = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, timeout=PATIENCE)
        events = {key: [] for key in bodies}
        asked = asyncio.gather(*(ask(api, body, events[key]) for key, body in bodies.items()))
        if interrupt:
            streams = [seen for (_, stream), seen in events.items() if stream]
            while not asked.done() and (streams.count([]) > 3 or len(events["plain", True]) < 6):
                await asyncio.sleep(0.01)
            interrupt()
        await asked
        return events

    return asyncio.run(run())


@pytest.fixture(scope="session")
def bodies(engine):
    whole = {(name, False): body for name, body in kinds(engine).items()}
    return whole | {(name, True): streamed(body) for name, body in kinds(engine).items()}


@pytest.fixture(scope="session")
def expected(stock, bodies):
    return {key: assemble(events) for key, events in ask_all(stock.url, bodies).items()}


def cached_tokens(worker, prompt, **fields):
    usage = worker.json(
        "/v1/completions",
        {"model": CHAT_MODEL, "prompt": prompt, "max_tokens": 1, **fields},
        headers=AUTH,
    )["usage"]
    return (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)


def test_the_requests_exercise_what_they_are_named_for(engine, expected):
    def first(name):
        return expected[name, True]["choices"][0]

    assert (first("plain")["finish"], first("stop string")["finish"]) == ("length", "stop")
    if engine.name == "vllm":  # SGLang's minimum holds back only the end token
        assert first("least tokens")["finish"] == "stop"
        assert expected["least tokens", True]["usage"][1] >= 14
    assert first("split characters")["content"] == "🦊狐🌊 ünï 灯台🕯"
    assert json.loads(expected["schema", False]["choices"][0]["content"]).keys() == {
        *SCHEMA["required"]
    }
    assert first("reasoning")["reasoning"].endswith("Let me see now.")
    assert json.loads(first("tool call")["arguments"]) == {"city": "Oslo"}
    assert len(first("logprobs")["logprobs"]) == 24 and len(expected["n", True]["choices"]) == 2


async def cut_and_continued(worker, active, path, body, everywhere=False, alone=False):
    """A stream's events: first unbroken, then for each of several cuts.

    The gateway's part is played here, so that no cut has to wait for a new shadow.
    """

    turn = asyncio.Semaphore(1 if alone else 100)

    async def post(notes):
        headers = {"Content-Type": "application/json", stream_notes.NOTES_HEADER: str(len(notes))}
        data = notes + json.dumps(body).encode()
        async with (
            turn,
            session.post(engine_http.BASE + path, data=data, headers=headers) as response,
        ):
            return await response.read()

    def events(data):
        lines = data.splitlines()
        assert lines.count(b"data: [DONE]") == 1
        return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]

    async with engine_http.session(Folder(worker.folder), active, KEY) as session:
        whole = await post(b"")
        cuts = [n + 2 for n in range(len(whole)) if whole.startswith(b"\n\n", n)]
        heads = {
            tuple(notes): data for data, notes, _ in (stream_notes.split(whole[:n]) for n in cuts)
        }
        heads = [item for item in heads.items() if item[0] and stream_notes.END not in item[0]]
        heads = heads if everywhere else heads[:: -len(heads) // 4]
        rests = await asyncio.gather(*(post(b",".join(notes)) for notes, _ in heads))
    joined = (
        data + stream_notes.split(rest)[0] for (_, data), rest in zip(heads, rests, strict=True)
    )
    return [events(stream_notes.split(whole)[0]), *map(events, joined)]


def test_a_stream_cut_at_any_point_continues_to_the_same_answer(shared, engine, expected):
    active = shared.armed()["id"]

    async def check(name, body):
        everywhere = name in ("stop string", "split characters")
        runs = await cut_and_continued(shared, active, route(body), streamed(body), everywhere)
        for number, events in enumerate(runs):
            assert_same(assemble(events), expected[name, True], f"{name}, cut {number}")

    async def run():
        await asyncio.gather(*(check(name, body) for name, body in kinds(engine).items()))

    asyncio.run(run())
    assert shared.engine("active")["id"] == active


@pytest.mark.sglang
def test_the_detokeniser_is_spared_full_garbage_collections(shared):
    shared.armed()
    assert "freeze_gc failed" not in shared.log
    if "impl=RadixCache" in shared.log:  # 1.0 does not log it
        assert shared.log.count("Freezing GC in Detokenizer Manager") >= 2


def test_penalties_count_the_tokens_from_before_the_cut(shared):
    body, active = streamed(COMMON | PENALISED), shared.armed()["id"]
    whole, *runs = asyncio.run(cut_and_continued(shared, active, route(body), body, alone=True))
    for events in runs:
        assert assemble(events) == assemble(whole)
    plain = shared.json(route(body), COMMON | REPETITIVE, headers=AUTH)
    assert plain["choices"][0]["text"] != assemble(whole)["choices"][0]["content"]


@pytest.mark.sglang
def test_the_generate_route_is_continued_too(shared):
    body = {"text": STORY, "stream": True, "return_logprob": True}
    body["sampling_params"] = {"temperature": 0, "max_new_tokens": 12}
    whole, *runs = asyncio.run(
        cut_and_continued(shared, shared.armed()["id"], "/generate", body, everywhere=True)
    )
    assert len(runs) >= 4

    def gist(event):
        meta = event["meta_info"]
        scored = [token for _, token, _ in meta["output_token_logprobs"]]
        counts = meta["prompt_tokens"], meta["completion_tokens"]
        return meta["id"], event["text"], event["output_ids"], scored, counts, meta["finish_reason"]

    for events in runs:
        assert gist(events[-1]) == gist(whole[-1])
        lengths = [len(event["output_ids"]) for event in events]
        assert lengths == sorted(set(lengths))


@pytest.mark.kills
@pytest.mark.parametrize(
    "victim", ["device process", pytest.param("API server", marks=pytest.mark.extended)]
)
def test_every_kind_of_request_survives_a_kill(shared, bodies, expected, victim):
    old = shared.armed()
    prompt = f"{victim}: {STORY * 16}"
    for salt in ("a", "a"):
        hits = cached_tokens(shared, prompt, cache_salt=salt)
    first_tokens = {key: body | {"max_tokens": 1, "min_tokens": 0} for key, body in bodies.items()}
    ask_all(shared.url, first_tokens)  # compiles the grammars, so that all requests begin together
    continued = 'shadow_engine_requests_carried_total{how="continued"}'
    before = shared.metrics()[continued]
    pid = old["device_pids"][0] if victim == "device process" else old["pids"][1]

    with shared.slowed():
        results = ask_all(shared.url, bodies, lambda: os.kill(pid, signal.SIGKILL))

    for key, events in results.items():
        assert_same(assemble(events), expected[key], key)
        assert len({(event["id"]) for event in events}) <= len(expected[key]["choices"]), key
    assert len({(event["id"], event["created"]) for event in results["plain", True]}) == 1
    assert shared.metrics()[continued] - before >= len(bodies) // 2
    assert (shared.last_failover()["from"], shared.last_failover()["cache"]) == (old["id"], "kept")
    assert cached_tokens(shared, prompt, cache_salt="a") == hits > 100
    assert cached_tokens(shared, prompt, cache_salt="b") == 0
    wait_for(lambda: not any(map(is_alive, old["pids"])))


@pytest.mark.kills
def test_a_flushed_cache_stays_flushed_through_a_drill(shared, engine):
    shared.armed()
    assert answers(f"{shared.url}/health")
    assert request(f"{shared.url}/v1/models").status == 401
    assert [cached_tokens(shared, "flushed " + STORY * 6) > 0 for _ in range(2)] == [False, True]
    wait_for(lambda: request(shared.url + engine.flush, b"", AUTH).status == 200)
    result = cli("drill", "--dir", shared.folder, "--streams", 2)
    assert result.returncode == 0 and "Failed requests: 0 of 3" in result.stdout, result
    assert cached_tokens(shared, "flushed " + STORY * 6) == 0
