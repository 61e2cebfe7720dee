"""What a subscriber makes of the KV events, against what the engine has cached."""

import json
import os
import signal

import pytest

from tests.harness import ROOT, refusal
from tests.keeper.test_joined import Pod
from tests.plugins import setups
from tests.plugins import test_sglang_layouts as sglang
from tests.plugins.test_families import hits, prompt_of
from tests.plugins.test_vllm_layouts import ANSWER, BLOCK, answer
from tests.relay.subscriber import TOPIC, Subscriber

pytestmark = [pytest.mark.engine, pytest.mark.extended]


def flags(subscriber, **more):
    config = {"enable_kv_cache_events": True, "topic": TOPIC}
    config["endpoint"] = f"tcp://*:{subscriber.port}"
    config["replay_endpoint"] = f"tcp://127.0.0.1:{subscriber.replay_port}"
    return "--kv-events-config", json.dumps(config | more)


def compare(worker, subscriber, prompts):
    """Asking the engine caches the prompts, so this returns what it had of each before."""
    said = [subscriber.listen().cached(prompt, BLOCK) for prompt in prompts]
    assert said == [hits(worker, prompt) for prompt in prompts]
    subscriber.until(lambda s: all(s.cached(p, BLOCK) > len(p) - BLOCK for p in prompts))
    return said


def test_events_say_what_is_cached_through_a_kill_and_damage(serve, tmp_path):
    subscriber, fault = Subscriber(), tmp_path / "fault"
    fault.write_text("fill")
    options = {"env": {"FAULTS": str(fault)}, "plugins": [ROOT / "benchmarks" / "faults"]}
    worker = serve(*setups.vllm(), *flags(subscriber), **options)
    worker.armed()
    assert subscriber.listen().kinds.keys() <= {"AllBlocksCleared"}
    prompts = [prompt_of(n, n * BLOCK + 5) for n in (1, 2, 3)]
    assert compare(worker, subscriber, prompts) == [0, 0, 0]

    with worker.slowed():
        cut = answer(worker, prompt_of(0, 2 * BLOCK - 4)).after(6)
        worker.kill()
    assert cut.finished().done
    subscriber.until(lambda s: len(s.blocks) == 6 + (2 * BLOCK - 5 + ANSWER) // BLOCK)
    assert compare(worker, subscriber, prompts) == [BLOCK, 2 * BLOCK, 3 * BLOCK]

    os.kill(worker.armed()["device_pids"][0], signal.SIGUSR2)
    worker.complete([500] * 2, 1)  # its step writes over every block
    worker.kill()
    subscriber.until(lambda s: not s.blocks, "the damaged blocks' removal")
    assert compare(worker, subscriber, prompts) == [0, 0, 0]
    assert subscriber.kinds["AllBlocksCleared"] <= 1 and worker.last_failover()["cache"] == "kept"
    assert subscriber.replayed(0) == subscriber.batches


def test_a_joined_worker_has_one_sequence_through_a_kill(spawn, tmp_path):
    subscriber, prompts = Subscriber(), [prompt_of(n, n * BLOCK + 5) for n in (1, 2)]
    pod = Pod(spawn, tmp_path / "pod")
    pod.patience = setups.PATIENCE
    for part in ("gms", "gateway", "relay"):
        pod.start(part)
    joined = "--shadow-join", "--shadow-dir", pod.folder, "--port", pod.port
    for _ in range(2):
        spawn(*setups.vllm(), *flags(subscriber), *joined, env=setups.ENV | setups.QUICK_START)
    pod.armed()
    assert compare(pod, subscriber, prompts[:1]) == [0]
    pod.kill(lambda engine: engine["pid"])
    assert compare(pod, subscriber, prompts) == [BLOCK, 0]
    assert subscriber.kinds["AllBlocksCleared"] <= 1
    assert subscriber.replayed(0) == subscriber.batches


@pytest.mark.parametrize("venv", ["vllm-oldest"])
def test_a_cold_takeover_is_a_clearing(serve, venv):
    subscriber, prompts = Subscriber(), [prompt_of(0, BLOCK + 5)]
    worker = serve(*setups.vllm(venv=venv), *flags(subscriber), "--shadow-kv", "deferred")
    worker.armed()
    assert compare(worker, subscriber, prompts) == [0]
    worker.kill()
    subscriber.until(lambda s: not s.blocks, "the clearing")
    assert compare(worker, subscriber, prompts) == [0] and not subscriber.kinds["BlockRemoved"]


@pytest.mark.parametrize("venv", ["sglang", "sglang-newest"])
def test_sglangs_events_lose_the_damaged_pages_and_gain_an_unfinished_answer(serve, venv):
    subscriber, page = Subscriber(), sglang.PAGE
    command = *setups.sglang(venv=venv), "--page-size", page, *flags(subscriber, publisher="zmq")
    worker = serve(*command, plugins=["sglang_cpu"])
    (rank,) = worker.armed()["device_pids"]
    assert subscriber.listen().kinds.keys() <= {"AllBlocksCleared"}
    prompts = [sglang.prompt_of(length) for length in sglang.LENGTHS]
    assert [sglang.ask(worker, prompt)[0] for prompt in prompts] == [0, 0, 0]
    subscriber.until(lambda s: [s.cached(prompt, page) for prompt in prompts] == [96, 192, 288])

    with worker.slowed():
        cut = sglang.answer(worker, prompt := sglang.prompt_of(30), return_token_ids=True).after(40)
        worker.damage(rank, 3 * page)
        worker.kill()
    assert cut.finished().done
    whole = prompt + [id for event in cut.events for id in event["choices"][0]["token_ids"]]
    subscriber.until(lambda s: s.cached(whole, page) == 96)
    said = [subscriber.cached(prompt, page) for prompt in prompts]
    assert said == [sglang.ask(worker, prompt)[0] for prompt in prompts] == [2 * page, 192, 288]
    assert subscriber.kinds["AllBlocksCleared"] <= 1 and not subscriber.orphans
    assert subscriber.batches.items() <= subscriber.replayed(0, with_topic=False).items()


def test_a_port_that_would_change_is_refused(serve):
    worker = serve(*setups.vllm(), *flags(Subscriber(), endpoint="tcp://*:0"))
    assert "--kv-events-config with port 0" in refusal(worker, setups.PATIENCE)
