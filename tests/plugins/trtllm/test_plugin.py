"""The TensorRT-LLM plugin. To check it against the real engine, where that is installed:

pytest tests/plugins/trtllm -k real
"""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from shadow_core.base.errors import ShadowError
from shadow_core.base.settings import Options
from shadow_plugins.trtllm.command import read_options
from tests.harness import Stream, View, answers, free_port, is_alive, program, wait_for

STANDIN = Path(__file__).parent / "standin"
MODEL = os.environ.get("SHADOW_TEST_MODEL", "TinyLlama/TinyLlama-1.1B-Chat-v1.0")


def with_torch():
    return sys.executable if importlib.util.find_spec("torch") else program("vllm", "python")


def standin_env(package=STANDIN):
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(package), os.environ.get("PYTHONPATH")]))
    }


class Served(View):
    patience = 900

    def __init__(self, spawn, home, config, real=False, package=STANDIN, flags=()):
        super().__init__(home / "worker", free_port())
        (home / "c.yaml").write_bytes(config.format(dir=self.folder).encode())
        command = (
            [shutil.which("trtllm-serve")] if real else [with_torch(), package / "trtllm-serve"]
        )
        command += [MODEL, "--config", home / "c.yaml", "--host", "127.0.0.1", "--port", self.port]
        self.server = spawn(*command, *flags, env={} if real else standin_env(package))

    def check_alive(self):
        assert self.server.process.poll() is None, self.server.log[-6000:]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["standin", "real"])
def test_a_takeover(spawn, tmp_path, engine):
    if engine == "real" and not shutil.which("trtllm-serve"):
        pytest.skip("TensorRT-LLM is not installed")
    config = "\ufeffshadow-engine:\r\n  dir: {dir}\r\n  hold-timeout: 900\r\n"
    worker = Served(spawn, tmp_path, config, real=engine == "real")
    worker.armed()
    assert "experimental, and has never run against TensorRT-LLM itself" in worker.server.log
    (tmp_path / "c.yaml").write_text("misspelt: 1")  # later shadows start all the same
    greedy = {"model": MODEL, "temperature": 0}
    before = worker.complete("The capital of France is", **greedy)["choices"][0]["text"]
    for count, victim in enumerate(("device_pids", "pids"), 1):
        old = worker.armed()
        if engine == "standin":  # a parked shadow has made no real pool
            pools = re.findall(r"real KV pool of (\d+)", worker.server.log)
            assert len(pools) == count and len(set(pools)) == 1
            assert "serial loading: None" not in worker.server.log
        assert worker.status()["gms"][0]["bytes"] == old["memory"]["weights"] > 0
        body = {"prompt": "Once", "max_tokens": 1500, "ignore_eos": True, **greedy}
        stream = Stream(worker.url, body).after(3)
        os.kill(old[victim][0], 9)
        assert "cannot be continued" in stream.finished().error["message"]
        assert worker.complete("The capital of France is", **greedy)["choices"][0]["text"] == before
        assert worker.status()["failovers"] == count
        wait_for(lambda old=old: not any(map(is_alive, old["pids"])))
    print(worker.status())


@pytest.mark.slow
@pytest.mark.parametrize("config", ["", "shadow_engine: no"])
def test_without_the_key_nothing_changes(spawn, tmp_path, config):
    worker = Served(spawn, tmp_path, config)
    wait_for(lambda: answers(f"{worker.url}/health"), timeout=120)
    assert "shadow" not in worker.server.log and "serial loading: None" in worker.server.log
    for pid in worker.server.family()[1:]:
        os.kill(pid, 9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "said"),
    [
        ("tensor_parallel_size: 2", "tensor_parallel_size above 1 cannot be used"),
        ("skip_estimation: true", "_cal_max_memory never fired"),
        pytest.param(
            "encoder: true",
            "_cal_max_memory never fired in tensorrt_llm 0+standin",
            marks=pytest.mark.extended,
        ),
        ("misspelt: 1", "unknown arguments: {'misspelt'}"),
    ],
)
def test_what_cannot_work_is_refused(spawn, tmp_path, config, said):
    worker = Served(spawn, tmp_path, "shadow_engine:\n  dir: {dir}\n" + config)
    assert worker.server.process.wait(120) == 2 and said in worker.server.log


@pytest.mark.slow
def test_grpc_is_refused_by_name(spawn, tmp_path):
    worker = Served(spawn, tmp_path, "shadow_engine: true", flags=["--grpc"])
    assert worker.server.process.wait(120) == 2 and "--grpc cannot be used" in worker.server.log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("def build_managers", "def build", "KvCacheCreator.build_managers is missing from"),
        ("fraction, allocated_bytes)", "fraction)", "_cal_max_memory takes (self, peak_memory,"),
        ("_kv_cache_config", "_kv", "KvCacheCreator._kv_cache_config is missing from"),
    ],
)
def test_a_changed_hook_or_attribute_is_named_at_start_and_by_doctor(
    spawn, tmp_path, old, new, said
):
    package = shutil.copytree(STANDIN, tmp_path / "changed")
    source = package / "tensorrt_llm/_torch/pyexecutor/_util.py"
    source.write_text(source.read_text().replace(old, new))
    worker = Served(spawn, tmp_path, "shadow_engine: True", package=package)
    check = "-m", "shadow_core.in_engine.check", "shadow_plugins.trtllm"  # what doctor runs
    doctor = spawn(with_torch(), *check, env=standin_env(package))
    for process in (worker.server, doctor):
        assert process.process.wait(120) != 0
        assert said in process.log and "tensorrt_llm 0+standin" in process.log


def test_other_programs_import_only_the_watcher():
    code = "import sys, json; print(json.dumps([m for m in sys.modules if m.startswith('shadow')]))"
    loaded = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert sorted(loaded) == ["shadow_plugins", "shadow_plugins.trtllm"]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("yes", Options(kv="deferred")),
        ("{}", Options(kv="deferred")),
        ("Off", None),
        ("{shadow-dir: /w, join: on}", Options("/w", "deferred", True)),
        (
            "{router: 'a:1', hang-timeout: 5}",
            Options(None, "deferred", False, ["http://a:1"], None, 5, quick_hangs=False),
        ),
    ],
)
def test_the_yaml_as_people_write_it(text, options):
    assert read_options(yaml.safe_load(text)) == options


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("maybe", "must be true, false or a mapping"),
        ("", "a mapping, not empty"),
        ("{directory: /w}", "no key 'directory'"),
        ("{dir: 5}", "dir must be str"),
        ("{join: 1}", "join must be bool"),
        ("{router: [1]}", "router must be"),
        ("{hang_timeout: soon}", "hang_timeout: 'soon' is not a number"),
        ("{hold_timeout: 1, hold-timeout: 2}", "repeats the key"),
        ("{kv: shared}", "shared cannot be used"),
    ],
)
def test_a_bad_key_is_refused_by_name(text, said):
    with pytest.raises(ShadowError, match=said):
        read_options(yaml.safe_load(text))
