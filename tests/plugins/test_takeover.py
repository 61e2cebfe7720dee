"""One suite for every real engine: its answers through takeovers against the stock engine's."""

import asyncio
import itertools
import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import psutil
import pytest

from shadow_core.base import ports
from shadow_core.protocol.notes import decode
from tests.cuts import ask_directly, notes_of
from tests.harness import answers, cli, is_alive, request, wait_for
from tests.plugins.clients import (
    CONTINUED,
    ask_all,
    ask_all_through_a_kill,
    cached_tokens,
    complete,
    cut_and_continued,
)
from tests.plugins.kinds import (
    COMMON,
    COUNT,
    PENALISED,
    REPETITIVE,
    SCHEMA,
    STORY,
    THOUGHT,
    assemble,
    assert_same,
    both_ways,
    kinds,
    route,
    streamed,
)
from tests.plugins.setups import AUTH, CHAT_MODEL, KEY, KV_TOKENS, ROOT_PATH

pytestmark = pytest.mark.engine
SALTED = f"salted: {STORY * 16}"
SCORED = {"max_tokens": 3, "logprobs": 1}
LONG = COMMON | {"prompt": STORY, "max_tokens": 200}
RESPONSE = {"model": CHAT_MODEL, "input": STORY, "temperature": 0, "max_output_tokens": 8}
BACKGROUND = RESPONSE | {"max_output_tokens": 120, "background": True}


@pytest.fixture(scope="session")
def expected(engine, stock):
    bodies = both_ways(engine)
    return {key: assemble(events) for key, events in ask_all(stock.url, bodies).items()}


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
    assert first("reasoning")["reasoning"].endswith(THOUGHT)
    assert json.loads(first("tool call")["arguments"]) == {"city": "Oslo"}
    assert len(first("logprobs")["logprobs"]) == 24 and len(expected["n", True]["choices"]) == 2


@pytest.mark.parametrize("pace", ["on time", pytest.param("behind", marks=pytest.mark.extended)])
def test_a_stream_cut_at_any_point_continues_to_the_same_answer(shared, engine, expected, pace):
    active = shared.engine("active")["id"]

    async def check(name, body):
        everywhere = name in ("stop string", "split characters")
        runs = await cut_and_continued(shared, active, route(body), streamed(body), everywhere)
        for number, events in enumerate(runs):
            assert_same(assemble(events), expected[name, True], f"{name}, cut {number}")

    async def run():
        await asyncio.gather(*(check(name, body) for name, body in kinds(engine).items()))

    with shared.behind() if pace == "behind" else nullcontext():
        asyncio.run(run())
    assert shared.engine("active")["id"] == active


@pytest.mark.sglang
@pytest.mark.parametrize(
    ("text", "tokens", "times"), [([STORY, COUNT] * 2, 150, 1), (STORY, 4, 200)], ids=["4", "1"]
)
def test_a_server_that_is_behind_notes_tokens_with_their_text(shared, text, tokens, times):
    body = {"text": text, "stream": True, "return_logprob": True}
    body["sampling_params"] = {"temperature": 0, "max_new_tokens": tokens}
    body |= {"return_text_in_logprobs": True, "top_logprobs_num": 1}
    active = shared.engine("active")

    def notes(_):
        return decode(notes_of(ask_directly(shared, active, "/generate", body, KEY).parts))

    with shared.behind(), ThreadPoolExecutor(12) as clients:
        noted = itertools.chain(*clients.map(notes, range(times)))
    steps = [step for note in noted for step in getattr(note, "steps", ())]
    assert sum(len(step["tokens"]) for step in steps) >= tokens * times
    assert any(len(step["tokens"]) > 1 for step in steps), "the server never fell behind"
    for step in steps:
        scored, best = (step["meta"][f"output_{kind}_logprobs"] for kind in ("token", "top"))
        assert [token for _, token, _ in scored] == step["tokens"] and len(best) == len(scored)
        assert "".join(text for *_, text in scored) == step["text"]


@pytest.mark.sglang
def test_an_answer_that_only_mentions_a_marker_is_continued(shared, engine):
    """The parser takes ` </` for text, and so never sees the marker that the pieces make."""
    if engine.version == "newest":
        pytest.skip("its parser waits for the rest of a marker")
    text = "Write </think> at the end of it"
    body = streamed(kinds(engine)["reasoning"] | engine.regex(f"<think>{text}"))
    active = shared.engine("active")["id"]

    def answers_once_it_is_missed():
        runs = asyncio.run(cut_and_continued(shared, active, route(body), body, everywhere=True))
        parts = [assemble(events)["choices"][0] for events in runs]
        return parts[0]["reasoning"] == text and parts  # a server that is behind joins the pieces

    for parts in wait_for(answers_once_it_is_missed, "the marker in pieces", 120):
        assert "</think>".join(filter(None, map(parts.get, ("reasoning", "content")))) == text


@pytest.mark.sglang
def test_the_detokeniser_is_spared_full_garbage_collections(shared):
    shared.armed()
    assert "freeze_gc failed" not in shared.log
    if "impl=RadixCache" in shared.log:  # 1.0 does not log it
        assert shared.log.count("Freezing GC in Detokenizer Manager") >= 2


def test_ranks_meet_on_a_port_that_no_connection_can_take_while_a_spare_waits(shared):
    listening = [
        each.laddr.port
        for pid in shared.armed()["device_pids"]
        for each in psutil.Process(pid).net_connections("tcp")
        if each.status == psutil.CONN_LISTEN
    ]
    if "distributed_init_method=file://" in shared.log:
        pytest.skip("on one host, this vLLM's ranks meet in a file")
    assert any(port in ports.RANGE for port in listening), listening


def test_penalties_count_the_tokens_from_before_the_cut(shared):
    body, active = streamed(COMMON | PENALISED), shared.engine("active")["id"]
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
        cut_and_continued(shared, shared.engine("active")["id"], "/generate", body, everywhere=True)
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


@pytest.mark.sglang
def test_long_reasoning_is_counted_once_and_its_text_is_whole(shared):
    body = {"text": STORY, "stream": True, "require_reasoning": True}
    body["sampling_params"] = {"temperature": 0, "max_new_tokens": 100}
    runs = asyncio.run(cut_and_continued(shared, shared.engine("active")["id"], "/generate", body))
    ends = {(run[-1]["text"], run[-1]["meta_info"]["reasoning_tokens"]) for run in runs}
    assert [count for _, count in ends] == [100]


def respond(server, body):
    with request(f"{server.url}/v1/responses", body, AUTH) as response:
        return json.load(response)


def retrieve(server, id):
    """Once it is finished."""

    def finished():
        with request(f"{server.url}/v1/responses/{id}", headers=AUTH) as response:
            found = json.load(response)
        return found.get("status") not in ("queued", "in_progress") and found

    return wait_for(finished, f"{id} to finish", 120)


@pytest.fixture(scope="session")
def takeover(engine, running, stock):
    """One kill, with a full cache and every kind of request in flight: what the clients saw."""
    worker, seen = running, SimpleNamespace(old=running.armed())

    chance = random.Random(0)
    seen.fillers = [chance.choices(range(300, 10_000), k=500) for _ in range(2 * KV_TOKENS // 500)]
    for prompt in seen.fillers:
        complete(worker, prompt)
    seen.hits = [cached_tokens(complete(worker, SALTED, cache_salt="a")) for _ in range(2)][-1]

    before = worker.metrics()[CONTINUED]
    pid = seen.old["pids"][1] if engine.kill_the_api_server else seen.old["device_pids"][0]
    seen.stored = respond(worker, RESPONSE)
    with worker.slowed():
        seen.background = respond(worker, BACKGROUND)
        url = f"{worker.url}{engine.prefix}/v1/completions"
        under_the_root = request(url, streamed(LONG), AUTH)
        begun = under_the_root.readline()
        seen.events = ask_all_through_a_kill(worker, both_ways(engine), pid)
    seen.under_the_root = begun + under_the_root.read()
    seen.continued, seen.failover = worker.metrics()[CONTINUED] - before, worker.last_failover()

    seen.hits_after = {s: cached_tokens(complete(worker, SALTED, cache_salt=s)) for s in "ab"}
    # The latest first: a miss evicts, and would remove a stale block before it could be hit.
    seen.refills = [complete(worker, prompt, **SCORED) for prompt in seen.fillers[::-1]][::-1]
    return seen


@pytest.mark.kills
def test_every_kind_of_request_survives_a_kill(shared, expected, takeover):
    for key, events in takeover.events.items():
        assert_same(assemble(events), expected[key], key)
        assert len({(event["id"]) for event in events}) <= len(expected[key]["choices"]), key
    assert len({(event["id"], event["created"]) for event in takeover.events["plain", True]}) == 1
    assert takeover.continued >= len(expected) // 2
    wait_for(lambda: not any(map(is_alive, takeover.old["pids"])))


@pytest.mark.kills
def test_a_stream_under_the_root_path_survives_a_kill(shared, stock, takeover):
    *events, last = takeover.under_the_root.strip().split(b"\n\n")
    assert last == b"data: [DONE]"
    answer = assemble(json.loads(event.removeprefix(b"data: ")) for event in events)
    assert_same(answer, assemble([complete(stock, **LONG)]), ROOT_PATH)


@pytest.mark.kills
def test_stored_and_background_responses_survive_a_kill(shared, stock, takeover):
    def words(response):
        return [part["text"] for item in response["output"] for part in item["content"]]

    if "id" not in (queued := respond(stock, BACKGROUND)):
        pytest.skip("the stock engine stores no responses with these options")
    ours, theirs = retrieve(shared, takeover.background["id"]), retrieve(stock, queued["id"])
    assert (ours["status"], words(ours)) == (theirs["status"], words(theirs))
    assert retrieve(shared, takeover.stored["id"]) == takeover.stored
    ours = respond(shared, RESPONSE | {"previous_response_id": takeover.stored["id"]})
    theirs = respond(stock, RESPONSE | {"previous_response_id": respond(stock, RESPONSE)["id"]})
    assert words(ours) == words(theirs)


@pytest.mark.kills
def test_the_new_engine_does_not_count_standbys_that_came_and_went(shared, takeover):
    counts = [item for item in shared.metrics().items() if "_created" not in item[0]]
    assert not any(count for name, count in counts if "/v1/messages" in name)


@pytest.mark.kills
def test_the_cache_is_kept_and_its_salts_are_kept_apart(shared, takeover):
    assert (takeover.failover["from"], takeover.failover["cache"]) == (takeover.old["id"], "kept")
    assert takeover.hits > 100 and takeover.hits_after == {"a": takeover.hits, "b": 0}


@pytest.mark.kills
def test_a_cache_that_has_been_evicting_gives_the_stock_answers(shared, stock, takeover):
    for number, (prompt, reply) in enumerate(zip(takeover.fillers, takeover.refills, strict=True)):
        assert_same(assemble([reply]), assemble([complete(stock, prompt, **SCORED)]), number)
    hits = [cached_tokens(reply) for reply in takeover.refills]
    # A shadow that has read all the fillers at once evicts the end of each.
    assert hits[-1] > 250 and hits[0] < 32, hits


@pytest.mark.kills
def test_a_flushed_cache_stays_flushed_through_a_drill(shared, engine):
    def hits():
        return cached_tokens(complete(shared, "flushed " + STORY * 6))

    shared.armed()
    assert answers(f"{shared.url}/health", AUTH)
    assert request(f"{shared.url}/v1/models").status == 401
    assert [hits() > 0 for _ in range(2)] == [False, True]
    wait_for(lambda: request(shared.url + engine.flush, b"", AUTH).status == 200)
    with shared.slowed():
        result = cli("drill", "--dir", shared.folder, "--streams", 2)
    assert result.returncode == 0 and "Failed requests: 0 of 3" in result.stdout, result
    assert hits() == 0
