"""The newest vLLM, which has no build for CPUs: scripts/install-engine improvises one.

Its Triton kernels are interpreted, which is too slow for the cases that other versions run.
"""

import os
import subprocess

import pytest

from tests.harness import program, wait_for
from tests.plugins.clients import CONTINUED, assert_a_kill_changes_no_answer
from tests.plugins.kinds import both_ways
from tests.plugins.setups import ENV, PATIENCE, Vllm, vllm
from tests.plugins.test_families import prompt_of
from tests.plugins.test_vllm_layouts import answer, finished_on, lose

pytestmark = [
    pytest.mark.engine,
    pytest.mark.extended,
    pytest.mark.parametrize("newest", [Vllm("newest")], ids=lambda engine: engine.venv),
]


def test_doctor_finds_every_hook(newest):
    command = [program(newest.venv, "shadow-engine"), "doctor"]
    result = subprocess.run(
        command, env=os.environ | ENV, capture_output=True, text=True, timeout=PATIENCE
    )
    assert result.returncode == 0 and "has every hook and attribute" in result.stdout, result


def test_every_kind_of_stream_survives_a_kill(serve, newest):
    worker = serve(*newest.command(), "--shadow-hang-timeout", 300)
    streams = {key: body for key, body in both_ways(newest).items() if body.get("stream")}
    assert_a_kill_changes_no_answer(worker, streams, lambda active: active["device_pids"][0])


def test_standbys_reach_each_replica(serve, newest):
    flags = "--data-parallel-size", 2, "--api-server-count", 1, "--shadow-hang-timeout", 300
    env = {"VLLM_CPU_SIM_MULTI_NUMA": "0"}  # with any value, replicas may share a NUMA node
    worker = serve(*vllm(venv=newest.venv), *flags, env=env)
    worker.armed()
    prompt = prompt_of(0, 40)
    whole = answer(worker, prompt, cache_salt="whole", max_tokens=24).finished().text()
    with worker.slowed():
        cuts = [answer(worker, prompt, replica, max_tokens=24) for replica in range(2)]
        wait_for(lambda: worker.metrics()["shadow_engine_standbys"] == 2)
        assert all(cut.after(4) for cut in cuts)
        lose(worker, 0)
    assert [cut.finished().text() for cut in cuts] == [whole] * 2
    assert worker.metrics()[CONTINUED] == 2 and finished_on(worker) == [1, 1]
