"""Responses and Messages, cut at many tokens, as the official clients put them together."""

import asyncio
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import anthropic
import openai
import pytest

from tests.cuts import cut_everywhere
from tests.plugins.kinds import CITY
from tests.plugins.setups import CHAT_MODEL, KEY

pytestmark = pytest.mark.engine
ASKED = [{"role": "user", "content": "Weather?"}]
# Otherwise all that this model writes is reasoning. vLLM looks for its end in the prompt too.
DIRECTLY = [{"role": "user", "content": "Weather? </think> "}]
COMMON = {"model": CHAT_MODEL, "temperature": 0}
SMALL = CITY | {"properties": {"city": {"enum": ["Oslo", "Lima"]}}, "additionalProperties": False}
ANSWERING = {"input": DIRECTLY, "reasoning": {"effort": "none"}}
RESPONSES = {
    "reasoning": {},
    "tool call": ANSWERING
    | {
        "tools": [{"type": "function", "name": "weather", "parameters": SMALL, "strict": True}],
        "tool_choice": "required",
    },
    "schema": ANSWERING
    | {"text": {"format": {"type": "json_schema", "name": "place", "schema": SMALL}}},
}
MESSAGES = {
    "reasoning": {},
    "tool call": {
        "messages": DIRECTLY,
        "thinking": {"type": "disabled"},
        "tools": [{"name": "weather", "input_schema": SMALL}],
        "tool_choice": {"type": "tool", "name": "weather"},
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


def skip_unless_dictated(engine, kind):
    if engine.name == "sglang" and kind != "reasoning":
        pytest.skip("on these routes SGLang's grammar waits for this model to end its reasoning")


def check_cuts(worker, route, body, accumulate):
    active = worker.engine("active")["id"]
    cutting = cut_everywhere(worker, active, route, body | {"stream": True}, KEY, alone=True)
    whole, *runs = asyncio.run(cutting)
    assert len(runs) >= 4 and b'"error":{' not in whole, whole

    def final(data):
        with serving(data) as url:
            answer = accumulate(url)
        return answer | {"usage": answer["usage"]["output_tokens"]}

    unbroken = final(whole)
    for data in runs:
        assert outline(data) == outline(whole)
        assert final(data) == unbroken
    return unbroken


@pytest.mark.parametrize("kind", RESPONSES)
def test_a_response_is_continued_with_its_ids_and_numbers(shared, engine, kind):
    skip_unless_dictated(engine, kind)
    body = COMMON | {"input": ASKED, "max_output_tokens": 60} | RESPONSES[kind]
    answer = check_cuts(shared, "/v1/responses", body, through_openai)
    wanted = {"reasoning": "reasoning", "tool call": "function_call", "schema": "message"}[kind]
    if engine.version == "oldest":  # with these options its unbroken response is plain text too
        wanted = "message"
    assert wanted in [item["type"] for item in answer["output"]], answer["output"]


@pytest.mark.parametrize("kind", MESSAGES)
def test_a_message_is_continued_with_its_blocks(shared, engine, kind):
    skip_unless_dictated(engine, kind)
    body = COMMON | {"messages": ASKED, "max_tokens": 60} | MESSAGES[kind]
    answer = check_cuts(shared, "/v1/messages", body, through_anthropic)
    wanted = {"reasoning": "thinking", "tool call": "tool_use"}[kind]
    assert wanted in [block["type"] for block in answer["content"]], answer["content"]
