"""The CUDA core on a plain torch model."""

import json
import os
import signal
import subprocess
import sys

import pytest

from shadow_core.pages.cuda import visible_gpus
from tests.harness import Stream, wait_for
from tests.keeper.test_faults import through
from tests.standin.model import expected

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
GIB = 1 << 30
PROMPT = "a prompt that fills several blocks"


def used():
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output([*query, "-i", visible_gpus()[0]])) << 20


def test_one_copy_survives_engines_and_gms(standin):
    before = used()
    worker = standin("--cuda", patience=120, env={"CUDA_VISIBLE_DEVICES": visible_gpus()[0]})
    worker.armed()
    print("two engines hold", (used() - before) / GIB, "GiB", worker.status())
    assert used() - before < (2.1 + 4 + 2 * 1.1) * GIB  # weights, KV, two engines' own
    assert "the checkpoint is not read" in worker.log
    assert worker.complete(PROMPT)["choices"][0]["text"] == expected(PROMPT, 8)

    (gms,) = worker.status()["gms"]
    assert gms["device"] == visible_gpus()[0]
    os.kill(gms["pid"], signal.SIGKILL)
    wait_for(lambda: [g for g in worker.status()["gms"] if g["bytes"] == gms["bytes"] and g != gms])
    worker.kill()
    reply = worker.complete(PROMPT)
    assert reply["choices"][0]["text"] == expected(PROMPT, 8)
    assert reply["usage"]["cached_tokens"] == 32

    worker.stop(signal.SIGKILL)
    wait_for(lambda: used() - before < 0.1 * GIB, "the memory to come back")


def test_what_a_model_writes_is_each_engines_own(standin):
    worker = standin("--cuda", "--pointers", patience=120)
    worker.armed()
    for failovers in (0, 1):
        assert worker.complete("!rarely")["choices"][0]["text"] == expected("!rarely", 8)
        assert worker.status()["failovers"] == failovers
        if not failovers:
            worker.kill()


@pytest.mark.parametrize("weight", ["embed", "left", "packed"])
def test_the_weights_cannot_be_written(standin, weight):
    worker = standin("--cuda", patience=120)
    worker.armed()
    prompt = f"!write-{weight} once"
    assert worker.complete(prompt)["choices"][0]["text"] == expected(prompt, 8)
    assert (worker.last_failover()["cause"], worker.last_failover()["cache"]) == ("error", "kept")


@pytest.mark.parametrize(
    ("fault", "hits"),
    [("!assert", 32), ("!spin", 32), ("!flip 3,!assert", 12), ("!fill,!assert", 0)],
)
def test_a_fault_on_the_gpu_costs_only_damaged_blocks(standin, tmp_path, fault, hits):
    worker = standin("--cuda", patience=120)
    worker.armed()
    worker.complete(PROMPT)
    through(worker, tmp_path, fault)
    reply = worker.complete(PROMPT)
    print(worker.last_failover())
    assert reply["choices"][0]["text"] == expected(PROMPT, 8)
    assert reply["usage"]["cached_tokens"] == hits
    assert (worker.status()["dropped_blocks"] > 0) == (hits < 32)


def test_deferred_kv_appears_at_the_graphs_addresses(standin):
    worker = standin("--cuda", "--shadow-kv", "deferred", patience=120)
    worker.armed()
    stream = Stream(worker.url, {"prompt": PROMPT, "max_tokens": 200}).after(10)
    worker.kill()
    print(worker.last_failover())
    assert stream.finished().text() == expected(PROMPT, 200)
    reply = worker.complete(PROMPT)
    assert reply["choices"][0]["text"] == expected(PROMPT, 8)
    assert reply["usage"]["cached_tokens"] == 32


@pytest.mark.parametrize("victim", ["device_pids", "pids"])
def test_no_write_of_a_dead_engine_reaches_a_block_in_use(standin, tmp_path, victim):
    worker = standin("--cuda", patience=120)
    worker.armed()
    stream = Stream(worker.url, {"prompt": "!scribble", "max_tokens": 10**6}).after(20)
    (tmp_path / "quirk!scribble").touch()  # the next engine does not scribble
    old = worker.engine("active")["id"]
    worker.kill(lambda engine: engine[victim][0])
    assert worker.last_failover()["cache"] == "kept"
    wait_for(lambda: not (worker.folder / "engines" / old).exists(), "the fence")
    worker.complete("!canaries")
    report = json.loads((tmp_path / "canaries.json").read_text())
    print(worker.last_failover(), report)
    assert stream.error is None
    assert report["usable"] > 3000 and report["released"] >= 1024
    assert report["damaged"] == 0
    assert report["control_hit"] == 1, "the dead engine had stopped writing, so nothing was shown"


def test_an_allowance_bounds_a_process_until_it_is_lifted():
    script = """
import torch
from shadow_core.in_engine.memory.allowance import Allowance

def fits(mib):
    try:
        return torch.empty(mib << 20, dtype=torch.uint8, device="cuda") is not None
    except torch.OutOfMemoryError:
        return False

allowance = Allowance(64 << 20)
assert not allowance.impose() and not torch.cuda.is_initialized()
assert fits(32) and allowance.impose()
assert fits(90) and allowance.impose() and not allowance.shortages()
assert not fits(128) and allowance.shortages() == 1
allowance.lift()
assert fits(128)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
