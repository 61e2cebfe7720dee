"""Which of a model's bytes are shared. These run in an environment that has torch."""

import subprocess
import sys

import pytest

from shadow_core.base.folder import Folder
from tests.harness import ROOT, program

META = """
import torch
from shadow_core.in_engine.memory.host_weights import HostWeights

model = torch.nn.Linear(2, 2)
model.register_buffer("scale", torch.ones(2, device="meta"))
HostWeights(None, None, "weights", None).layout(model)
"""


@pytest.mark.slow
def test_a_tensor_left_on_the_meta_device_is_named():
    result = subprocess.run(
        [program("vllm", "python"), "-c", META], capture_output=True, text=True, timeout=600
    )
    assert "ShadowError: the loader left scale on the meta device" in result.stderr


@pytest.mark.slow
def test_only_what_is_never_written_is_shared(spawn, tmp_path):
    folder = Folder.create(tmp_path / "worker").path
    spawn(sys.executable, "-m", "shadow_core.gms.main", folder, "host")
    command = [program("vllm", "python"), "-m", "tests.in_engine.two_loaders", folder]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
