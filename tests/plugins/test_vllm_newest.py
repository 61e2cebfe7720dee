"""The newest vLLM, which has no build for CPUs: scripts/install-engine improvises one.

Its Triton kernels are interpreted, which is too slow for the cases that other versions run.
"""

import os
import subprocess

import pytest

from tests.harness import program
from tests.plugins.clients import assert_a_kill_changes_no_answer
from tests.plugins.kinds import both_ways
from tests.plugins.setups import ENV, PATIENCE, Vllm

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
