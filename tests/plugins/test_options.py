"""The engines' own options and ways to start, beside a shadow."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.harness import (
    ROOT,
    Stream,
    free_port,
    is_alive,
    program,
    refusal,
    request,
    wait_for,
)
from tests.plugins import setups
from tests.plugins.clients import CONTINUED
from tests.plugins.kinds import STORY
from tests.plugins.setups import CHAT_MODEL, PATIENCE
from tests.plugins.tiny_model import HIDDEN, LAYERS

pytestmark = [pytest.mark.engine, pytest.mark.extended]


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        (setups.vllm, ["--cpu-offload-gb", 1]),
        (setups.sglang, ["--enable-memory-saver"]),
    ],
)
def test_an_option_that_cannot_work_is_refused_by_name(serve, command, flags):
    assert f"{flags[0]} cannot be used" in refusal(serve(*command(), *flags), PATIENCE)


def through_a_kill(worker, model, victim=0, count=40, number=signal.SIGKILL):
    """Checks that a stream that is cut equals one that is not, and returns its text."""
    old = worker.armed()
    body = {"model": model, "prompt": STORY * 8, "max_tokens": count, "temperature": 0}
    body["ignore_eos"] = True
    whole = Stream(worker.url, body).finished()
    with worker.slowed():
        cut = Stream(worker.url, body).after(3)
        worker.kill(lambda engine: engine["device_pids"][victim], number)
    assert cut.finished().text() == whole.text() != "" and cut.done
    assert worker.metrics()[CONTINUED] == 1
    wait_for(lambda: not any(map(is_alive, old["pids"])))
    return whole.text()


def lose_the_second_rank(worker, model, **how):
    assert len(worker.armed()["device_pids"]) == 2
    through_a_kill(worker, model, victim=1, **how)
    failover = worker.last_failover()
    assert (failover["cause"], failover["cache"]) == ("killed", "kept")
    assert failover["cached_tokens"] > 0


def test_vllm_on_two_ranks_from_a_config_file(serve, tmp_path):
    config = tmp_path / "c.yaml"
    config.write_text("\ufefftensor-parallel-size: 2\r\nshadow_hang_timeout: 60\r\n", newline="")
    worker = serve(*setups.vllm(), "--config", config)
    lose_the_second_rank(worker, CHAT_MODEL, number=signal.SIGTERM)


def test_vllm_with_speculative_decoding_on_two_ranks(serve):
    model = setups.downloaded("distilbert/distilgpt2")  # it repeats its prompt, so drafts are right
    drafting = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
    flags = ["--speculative-config", json.dumps(drafting), "--tensor-parallel-size", 2]
    worker = serve(*setups.vllm(model), *flags)
    lose_the_second_rank(worker, model, count=80)
    accepted = "vllm:spec_decode_num_accepted_tokens_total"
    assert sum(n for name, n in worker.metrics().items() if name.startswith(accepted)) > 0


def test_vllm_keeps_a_lora_adapter_while_scheduling_a_step_ahead(serve, tmp_path):
    shapes, chance = {"A": (8, HIDDEN), "B": (HIDDEN, 8)}, np.random.default_rng(0)
    layer = "base_model.model.model.layers.{}.self_attn.o_proj.lora_{}.weight"
    weights = {
        layer.format(n, side): chance.normal(0, 0.4, shape).astype(np.float32)
        for n in range(LAYERS)
        for side, shape in shapes.items()
    }
    save_file(weights, tmp_path / "adapter_model.safetensors")
    described = {"r": 8, "lora_alpha": 8, "target_modules": ["o_proj"], "peft_type": "LORA"}
    (tmp_path / "adapter_config.json").write_text(json.dumps(described))
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    worker = serve(*setups.vllm(), "--enable-lora", env=env, plugins=["overlap"])
    worker.armed()
    adapter = {"lora_name": "tuned", "lora_path": str(tmp_path)}
    assert request(f"{worker.url}/v1/load_lora_adapter", adapter).status == 200
    assert request(f"{worker.url}/adapters", {"name": "x", "src": str(tmp_path)}).status == 409
    base = worker.complete(STORY * 8, 120, model=CHAT_MODEL, temperature=0)["choices"][0]["text"]
    assert through_a_kill(worker, "tuned", count=120) != base
    again = worker.complete(STORY * 8, 120, model=CHAT_MODEL, temperature=0)
    assert again["choices"][0]["text"] == base
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    assert "scheduling a step ahead" in worker.log and worker.last_failover()["cache"] == "kept"


def test_vllm_sends_embeddings_again(serve):
    model = setups.downloaded("sentence-transformers/all-MiniLM-L6-v2")
    worker = serve(*setups.vllm(model), "--max-model-len", 256, "--shadow-hang-timeout", 15)
    body = {"model": model, "input": [STORY] * 4}
    pid = worker.armed()["device_pids"][0]
    before = worker.json("/v1/embeddings", body)["data"][0]["embedding"]
    os.kill(pid, signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        after = pool.submit(worker.json, "/v1/embeddings", body).result()["data"][0]["embedding"]
    assert after == pytest.approx(before, abs=1e-4)
    assert worker.last_failover()["cause"] == "hang"


def test_sglang_serve_with_deferred_kv_from_a_config_file(serve, tmp_path):
    config, router = tmp_path / "c.yaml", f"127.0.0.1:{free_port()}"
    config.write_text(f"shadow-engine: yes\nshadow-kv: deferred\nshadow-router: ['{router}']\n")
    worker = serve(program("sglang", "sglang"), "serve", *setups.sglang()[3:], "--config", config)
    through_a_kill(worker, CHAT_MODEL)
    assert worker.last_failover()["cache"] == "cold" and router in worker.log


@pytest.mark.parametrize("command", [setups.vllm, setups.sglang])
def test_a_model_that_does_not_exist_is_refused_by_name(serve, command):
    assert "/no/such-model" in refusal(serve(*command("/no/such-model")), PATIENCE)


def test_every_hook_is_there_and_is_named_if_it_is_not(engine):
    command = [program(engine.venv, "python"), "-m", "tests.plugins.remove_hooks", engine.name]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 0, result.stderr
