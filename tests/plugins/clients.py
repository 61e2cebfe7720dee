"""Ways to put requests to a real engine."""

import asyncio
import json
import os
import signal

import openai

from tests.cuts import cut_everywhere
from tests.harness import request, wait_for
from tests.plugins.kinds import assemble, assert_same
from tests.plugins.setups import AUTH, CHAT_MODEL, KEY, PATIENCE

CONTINUED = 'shadow_engine_requests_carried_total{how="continued"}'


def complete(server, prompt, **fields):
    """One greedy token, unless `fields` say otherwise, from a worker or a stock server."""
    body = {"model": CHAT_MODEL, "prompt": prompt, "max_tokens": 1, "temperature": 0, **fields}
    with request(f"{server.url}/v1/completions", body, AUTH) as response:
        assert response.status == 200, response.read()
        return json.load(response)


def cached_tokens(reply):
    return (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)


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
            await asyncio.to_thread(interrupt)
        await asked
        await api.close()
        return events

    return asyncio.run(run())


def ask_all_through_a_kill(worker, bodies, pid):
    first_tokens = {key: body | {"max_tokens": 1, "min_tokens": 0} for key, body in bodies.items()}
    ask_all(worker.url, first_tokens)  # compiles the grammars, so that all requests begin together

    def kill():
        wait_for(lambda: worker.metrics()["shadow_engine_standbys"] >= len(bodies) // 3)
        os.kill(pid, signal.SIGKILL)

    with worker.slowed():
        return ask_all(worker.url, bodies, kill)


def assert_a_kill_changes_no_answer(worker, bodies, victim):
    """For a worker with no stock server beside it. `victim` picks a process of an engine."""
    worker.wait_for_role("active")
    calm = ask_all(worker.url, bodies)
    cut = ask_all_through_a_kill(worker, bodies, victim(worker.armed()))
    for key in bodies:
        assert_same(assemble(cut[key]), assemble(calm[key]), key)
    assert worker.metrics()[CONTINUED] >= len(bodies) // 2
    assert worker.last_failover()["cache"] == "kept"


async def cut_and_continued(worker, active, path, body, everywhere=False, alone=False):
    """A stream's events: first unbroken, then for each of several cuts."""

    def events(data):
        lines = data.splitlines()
        assert lines.count(b"data: [DONE]") == 1
        return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]

    return [*map(events, await cut_everywhere(worker, active, path, body, KEY, everywhere, alone))]
