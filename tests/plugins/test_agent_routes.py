"""Responses and Messages, cut at many tokens, as the official clients put them together."""

import asyncio
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import anthropic
import openai
import pytest

from shadow_core.in_engine.streams.past import Past
from tests.cuts import ask_directly, cut_everywhere, notes_of
from tests.harness import lines_of, request, wait_for
from tests.plugins.clients import CONTINUED
from tests.plugins.kinds import CITY
from tests.plugins.setups import AUTH, CHAT_MODEL, KEY, sglang

pytestmark = pytest.mark.engine
ASKED = [{"role": "user", "content": "Weather?"}]
# Otherwise all that this model writes is reasoning. vLLM looks for its end in the prompt too.
DIRECTLY = [{"role": "user", "content": "Weather? </think> "}]
COMMON = {"model": CHAT_MODEL, "temperature": 0}
SMALL = CITY | {"properties": {"city": {"enum": ["Oslo", "Lima"]}}, "additionalProperties": False}
ANSWERING = {"input": DIRECTLY, "reasoning": {"effort": "none"}}
# SGLang's parser drops the text after a call, or does not, by how its outputs were batched.
CALLS_END = ["</"]
RESPONSES = {
    "reasoning": {},
    "tool call": ANSWERING
    | {
        "tools": [{"type": "function", "name": "weather", "parameters": SMALL, "strict": True}],
        "tool_choice": "required",
        "stop": CALLS_END,
    },
    "schema": ANSWERING
    | {"text": {"format": {"type": "json_schema", "name": "place", "schema": SMALL}}},
}
MESSAGES = {
    "reasoning": {},
    "tool call": {
        "messages": DIRECTLY,
        "thinking": {"type": "disabled"},
        "tools": [{"name": "weather", "input_schema": SMALL, "strict": True}],
        "tool_choice": {"type": "tool", "name": "weather"},
        "stop_sequences": CALLS_END,
    },
    "schema": {
        "messages": DIRECTLY,
        "thinking": {"type": "disabled"},
        "output_config": {"format": {"type": "json_schema", "schema": SMALL}},
    },
}


@contextmanager
def serving(data):
    """An address that answers with these bytes."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n" + data)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"


def through_openai(url):
    client = openai.OpenAI(base_url=url, api_key=KEY, max_retries=0)
    with client.responses.stream(model=CHAT_MODEL, input="") as stream:
        *_, last = stream
        assert last.type in ("response.completed", "response.incomplete")
        return last.response.model_dump(warnings=False)


def through_anthropic(url):
    client = anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0)
    with client.messages.stream(model=CHAT_MODEL, messages=ASKED, max_tokens=1) as stream:
        return stream.get_final_message().model_dump(warnings=False)


def outline(data):
    """All but the deltas, whose sizes vary, and the numbers that depend on those or the cache."""
    events = [json.loads(line[6:]) for line in data.splitlines() if line.startswith(b"data: {")]
    numbers = [event.pop("sequence_number") for event in events if "sequence_number" in event]
    assert numbers == list(range(len(numbers)))
    kept = [event for event in events if not event["type"].endswith(("delta", "ping"))]
    return re.sub(r'("\w*cache\w*"|"input_tokens"): \d+', "", json.dumps(kept))


def skip_what_stock_lacks(engine, kind, lacks):
    if engine.venv == "sglang" and kind == "schema":
        pytest.skip("stock SGLang 0.5 ignores a schema on this route")
    if engine.venv == "sglang" and kind == "tool call":
        pytest.skip(f"stock SGLang 0.5 {lacks}; the kill inside a tool call has options that work")


def without_ids(text):
    return re.sub(r'"(id|call_id|created_at|completed_at)": [^,}]*', "", text)


def final(data, accumulate):
    with serving(data) as url:
        answer = accumulate(url)
    return json.dumps(answer | {"usage": answer["usage"]["output_tokens"]})


def check_cuts(worker, route, body, accumulate):
    active = worker.engine("active")["id"]
    cutting = cut_everywhere(worker, active, route, body | {"stream": True}, KEY, alone=True)
    whole, *runs = asyncio.run(cutting)
    assert len(runs) >= 4 and b'"error":{' not in whole, whole

    unbroken = final(whole, accumulate)
    # SGLang opens a message only once it has content, so after an early cut all the ids are new.
    opening = whole.partition(b"\n\n")[0]
    assert sum(data.startswith(opening) for data in runs) >= 4
    for data in runs:
        view = str if data.startswith(opening) else without_ids
        assert view(outline(data)) == view(outline(whole))
        assert view(final(data, accumulate)) == view(unbroken)
    return json.loads(unbroken)


@pytest.mark.parametrize("kind", RESPONSES)
def test_a_response_is_continued_with_its_ids_and_numbers(shared, engine, kind):
    skip_what_stock_lacks(engine, kind, "cannot stream a response with its reasoning turned off")
    body = COMMON | {"input": ASKED, "max_output_tokens": 60} | RESPONSES[kind]
    answer = check_cuts(shared, "/v1/responses", body, through_openai)
    wanted = {"reasoning": "reasoning", "tool call": "function_call", "schema": "message"}[kind]
    if engine.version == "oldest" and kind == "reasoning":  # its unbroken one is plain text too
        wanted = "message"
    assert wanted in [item["type"] for item in answer["output"]], answer["output"]
    if kind == "schema":
        assert json.loads(answer["output"][-1]["content"][0]["text"]).keys() == {"city"}


@pytest.mark.parametrize("kind", MESSAGES)
def test_a_message_is_continued_with_its_blocks(shared, engine, kind):
    skip_what_stock_lacks(engine, kind, "ignores a tool's `strict` on this route")
    body = COMMON | {"messages": ASKED, "max_tokens": 60} | MESSAGES[kind]
    answer = check_cuts(shared, "/v1/messages", body, through_anthropic)
    wanted = {"reasoning": "thinking", "tool call": "tool_use", "schema": "text"}[kind]
    assert wanted in [block["type"] for block in answer["content"]], answer["content"]
    if kind == "schema":
        assert json.loads(answer["content"][-1]["text"]).keys() == {"city"}


@pytest.mark.parametrize("messages", [ASKED, DIRECTLY], ids=["reasoning", "answer"])
@pytest.mark.parametrize("route", ["chat/completions", "responses", "messages"])
def test_an_answers_prose_is_replayed_in_few_outputs(shared, engine, route, messages):
    body = {"messages": messages, "max_tokens": 100}
    if route == "responses":
        body = {"input": messages, "max_output_tokens": 100}
    path, active = f"/v1/{route}", shared.engine("active")
    parts = ask_directly(shared, active, path, COMMON | body | {"stream": True}, KEY).parts
    past = Past()
    past.add(notes_of(parts))
    assert len(past.take(0, merge=False)) < len(parts) / 3, b"".join(part.data for part in parts)


@pytest.mark.sglang
@pytest.mark.extended
def test_a_kill_inside_a_tool_calls_arguments_changes_nothing(serve, engine):
    """With no reasoning parser, and every tool held to its schema, as SGLang 0.5 needs."""
    command = [*sglang(venv=engine.venv), "--tool-call-parser", "qwen", "--api-key", KEY]
    worker = serve(*command, env={"SGLANG_TOOL_STRICT_LEVEL": "2"})
    words = {"enum": ["the old mill by the river, past the second bridge on the left"]}
    schema = SMALL | {"properties": {"city": words}}
    response = {"input": ASKED, "max_output_tokens": 200, "tool_choice": "required"}
    response["tools"] = [{"type": "function", "name": "weather", "parameters": schema}]
    message = {"messages": ASKED, "max_tokens": 200, "tool_choice": {"type": "any"}}
    message["tools"] = [{"name": "weather", "input_schema": schema}]
    response["stop"] = message["stop_sequences"] = CALLS_END
    cases = {
        "/v1/responses": (COMMON | response, through_openai, b"function_call_arguments.delta"),
        "/v1/messages": (COMMON | message, through_anthropic, b"input_json_delta"),
    }
    worker.wait_for_role("active")
    unbroken = {route: check_cuts(worker, route, *case[:2]) for route, case in cases.items()}
    lines = {route: [] for route in cases}

    def read(route):
        with request(worker.url + route, cases[route][0] | {"stream": True}, AUTH) as reply:
            for line in lines_of(reply):
                lines[route].append(line)

    def pieces(route):
        return sum(line.startswith(b"data") and cases[route][2] in line for line in lines[route])

    worker.armed()
    with worker.slowed(), ThreadPoolExecutor() as pool:
        reading = pool.map(read, cases)
        wait_for(lambda: min(map(pieces, cases)) >= 2, "both calls' arguments", 120)
        at_the_kill = {route: pieces(route) for route in cases}
        worker.kill()
        list(reading)
    assert worker.metrics()[CONTINUED] == 2
    for route, (_, accumulate, _) in cases.items():
        data = b"\n".join(lines[route])
        outline(data)
        assert pieces(route) > at_the_kill[route] + 2
        assert without_ids(final(data, accumulate)) == without_ids(json.dumps(unbroken[route]))
    assert unbroken["/v1/messages"]["content"][0]["input"] == {"city": words["enum"][0]}
