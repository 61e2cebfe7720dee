"""A successor is the same server as the engine before it, and no one request can end it."""

import json
import re
import shutil

import pytest

from tests.cuts import ask_directly
from tests.harness import Stream, request, wait_for
from tests.plugins import setups, tiny_model
from tests.plugins.kinds import COMMON, STORY
from tests.plugins.setups import KEY, PATIENCE

pytestmark = pytest.mark.engine
NAME = "as it was started"
QUARTERS = {
    "type": "array",
    "items": {"type": "number", "multipleOf": 0.25, "minimum": 0, "maximum": 9},
    "minItems": 12,
}


def directly(worker, engine, route, body=None, notes=b""):
    return ask_directly(worker, engine, route, body, KEY, notes)


def counted(metrics):
    """The series that count requests or tokens, and are not zero."""
    samples = [line.rsplit(" ", 1) for line in metrics.splitlines() if line[:1] not in "#"]
    counts = [s for s in samples if s[0].partition("{")[0].endswith(("_total", "_count"))]
    counts = [s for s in counts if re.search("request|token", s[0].partition("{")[0])]
    engines = [s for s in counts if not s[0].startswith("shadow_") and "/metrics" not in s[0]]
    assert engines and len({name for name, _ in samples}) == len(samples)
    return {name: float(value) for name, value in engines if float(value)}


@pytest.mark.vllm
def test_checks_and_standbys_count_as_no_tokens(shared):
    shared.armed()
    counts = counted(directly(shared, shared.engine("shadow"), "/metrics").body.decode())
    assert [name for name in counts if name.startswith("vllm:")] == []


def test_a_request_that_cannot_be_continued_fails_alone(shared, engine):
    active, body = shared.armed(), COMMON | {"prompt": STORY, "stream": True}
    whole = directly(shared, active, "/v1/completions", body)
    notes = [part.notes for part in whole.parts[: len(whole.parts) // 2] if part.notes]

    def continued(**fields):
        return directly(shared, active, "/v1/completions", body | fields, b",".join(notes)).body

    rest = continued(**engine.regex("🦊+"), frequency_penalty=1)
    events = [json.loads(line[6:]) for line in rest.splitlines() if line.startswith(b"data: {")]
    assert [[*event] for event in events] == [["error"]], rest
    rest = continued()
    assert b'"error"' not in rest and b"[DONE]" in rest
    assert shared.engine("active")["id"] == active["id"]


def on_a_hub(home):
    """A hub's cache with two commits of the tiny model, and the file that names the newest."""
    tiny_model.write()
    repository = home / "models--tests--tiny"
    for commit in ("a" * 40, "b" * 40):
        shutil.copytree(tiny_model.PATH, repository / "snapshots" / commit)
    (repository / "snapshots" / commit / "config.json").write_text("{}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    return repository / "refs/main"


def text_of(worker, prompt, **fields):
    reply = worker.complete(prompt, 4, model=NAME, temperature=0, **fields)
    return reply["choices"][0]["text"]


@pytest.mark.extended
@pytest.mark.parametrize("engine", [setups.Vllm(), setups.Sglang()], ids=lambda engine: engine.name)
def test_a_worker_stays_the_server_that_was_started(engine, serve, tmp_path):
    """One worker for all of this, since each engine's start is slow."""
    config, template, drift = (tmp_path / name for name in ("c.yaml", "t.jinja", "drift"))
    own = {"vllm": "max-num-queued-tokens: 100", "sglang": "max-queued-requests: 2"}[engine.name]
    own += "\nenable-metrics: true" * (engine.name == "sglang")
    config.write_text(f"served-model-name: {NAME}\nchat-template: {template}\n{own}\n")
    template.write_text("{{ messages[0].content }}" + " the" * 50)
    drift.write_text("")
    newest = on_a_hub(tmp_path / "hub")
    (tmp_path / "metrics").mkdir()
    env = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1", "DRIFT": str(drift)}
    env["PROMETHEUS_MULTIPROC_DIR"] = str(tmp_path / "metrics")
    command = getattr(setups, engine.name)("tests/tiny")
    worker = serve(*command, "--config", config, env=env, plugins=["drift"])

    # The engines are still importing, and have read none of these.
    wait_for(lambda: worker.check_alive() or worker.status()["engines"], timeout=PATIENCE)
    config.write_text("served-model-name: edited\n")
    template.unlink()
    newest.write_text("b" * 40)
    worker.armed()
    assert counted(request(f"{worker.url}/metrics").read().decode()) == {}
    chat = {"model": NAME, "messages": [{"role": "user", "content": "the"}], "max_tokens": 1}
    assert worker.json("/v1/chat/completions", chat)["usage"]["prompt_tokens"] == 51

    # More than the cache holds, so that some of it has been evicted at the kill.
    prompts = [[n + 300, *range(1000, 1900)] for n in range(setups.KV_TOKENS // 900 + 4)]
    calm = [text_of(worker, prompt) for prompt in prompts]
    plain = {"model": NAME, "temperature": 0, "max_tokens": 80}
    bodies = [plain | {"prompt": f"{n} {STORY * 8}"} for n in range(8)]
    if engine.name == "vllm":  # this chooses a grammar backend that the schema alone would not
        text_of(worker, STORY, **engine.regex("a+"))
        bodies[-1] |= {"structured_outputs": {"json": QUARTERS}}
    whole = [Stream(worker.url, body).finished().text() for body in bodies]
    drift.write_text("layout")
    with worker.slowed():
        streams = [Stream(worker.url, body).after(1) for body in bodies]
        streams[-1].after(12)
        worker.kill()
    assert [(s.finished().text(), s.error) for s in streams] == [(text, None) for text in whole]
    assert worker.last_failover()["cache"] == "kept"
    assert [text_of(worker, prompt) for prompt in reversed(prompts)] == calm[::-1]
    assert worker.json("/v1/chat/completions", chat)["usage"]["prompt_tokens"] == 51
    served = counted(request(f"{worker.url}/metrics").read().decode())
    tokens = sum(value for name, value in served.items() if ":prompt_tokens_total" in name)
    assert 0 < tokens - 901 * len(prompts) < 2000  # this engine's, without the dead one's

    def is_not_armed_because(reason):
        wait_for(lambda: reason in worker.log or worker.engine("shadow"), reason, PATIENCE)
        return not worker.engine("shadow") and worker.status()["failovers"] == 1

    def has_drifted():
        return any(
            engine["device_pids"]
            for engine in worker.status()["engines"]
            if engine["role"] == "starting"
        )

    wait_for(has_drifted, "the next engine", PATIENCE)
    drift.write_text("bypass")
    assert is_not_armed_because("this engine's KV layout is")
    said = {"vllm": "get_new_blocks never fired", "sglang": "took KV pages in a way"}[engine.name]
    assert is_not_armed_because(said)
