"""Weights that a loader leaves in odd states. These run in an environment that has torch."""

import subprocess

import pytest

from tests.harness import program

META = """
import torch
from shadow_core.in_engine.memory.weights import HostWeights

model = torch.nn.Linear(2, 2)
model.register_buffer("scale", torch.ones(2, device="meta"))
HostWeights(None, None, "weights").layout(model)
"""


@pytest.mark.slow
def test_a_tensor_left_on_the_meta_device_is_named():
    result = subprocess.run(
        [program("vllm", "python"), "-c", META], capture_output=True, text=True, timeout=120
    )
    assert "ShadowError: the loader left scale on the meta device" in result.stderr
