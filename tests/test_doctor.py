"""`doctor -- COMMAND`: what it says of a command that it does not run."""

import json
import sys

import pytest

from shadow_core.cli.verdict import Reading, judge, lines
from shadow_plugins.sglang import preview as sglang
from shadow_plugins.vllm import preview as vllm
from tests.harness import cli, program

DENSE = {"model_type": "qwen2", "sliding_window": 4096, "use_sliding_window": False}
HYBRID = {"text_config": {"layer_types": ["linear_attention", "full_attention"]}}


@pytest.mark.parametrize(
    ("config", "on_vllm", "on_sglang"),
    [
        (DENSE, "kept", "kept"),
        ({"sliding_window": 128, "layer_types": ["sliding_attention"]}, "kept", "kept"),
        ({"kv_lora_rank": 512}, "kept", "kept"),
        (HYBRID, "kept", "kept"),
        ({"mamba_d_state": 128}, "kept", "kept"),
        ({"mamba_d_state": 128, "sliding_window": 128}, "kept", "cold"),
        ({"attn_type_list": [1, 1]}, "kept", "kept"),
        ({"text_config": {"attention_chunk_size": 8192}}, "kept", "kept"),
        ({"kv_lora_rank": 512, "index_topk": 2048}, "kept", "kept"),
        (HYBRID | {"sparse_attention_config": {"sparse_block_size": 128}}, "cold", "cold"),
        (HYBRID | {"index_topk": 2048}, "cold", "cold"),
        ({"head_dim": 256, "global_head_dim": 512, "sliding_window": 512}, "kept", "kept"),
        ({"per_layer_config": {"5": {"head_dim": 512}}}, "kept", "kept"),
        ({"compress_ratios": [0, 4, 128]}, "kept", "refused"),
        ({"compress_ratios": [0, 1, 2]}, "cold", "refused"),
        ({"compress_ratios": 4}, "kept", "refused"),
        ("it cannot be read", "unknown", "unknown"),
    ],
)
def test_a_model_is_judged_by_its_config(config, on_vllm, on_sglang):
    for preview, fate in ((vllm, on_vllm), (sglang, on_sglang)):
        verdict = judge(Reading("engine", None, [], config=config), preview.FAMILIES, preview.COST)
        assert (verdict["cache"] if verdict["accepted"] else "refused") == fate
        assert ("FAIL" in [mark for mark, *_ in lines(verdict)]) == (fate == "refused")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "said"),
    [
        (["no-such-program"], "was not found"),
        (["touch", "ran"], "only commands that begin"),
        ([sys.executable, "-m", "sglang.launch_server"], "have sglang and this shadow-engine?"),
    ],
)
def test_a_command_that_cannot_be_judged(command, said):
    result = cli("doctor", "--json", "--", *command)
    assert (result.returncode, result.stdout) == (2, "") and said in result.stderr


def doctor(*command):
    result = cli("doctor", "--json", "--", *command)
    verdict = json.loads(result.stdout or pytest.fail(result.stderr))
    assert result.returncode == (not verdict["accepted"])
    return verdict


def start(venv):
    return [program(venv, venv.partition("-")[0]), "serve"]


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DENSE))
    return tmp_path


@pytest.mark.engine
@pytest.mark.extended
@pytest.mark.parametrize("venv", ["vllm-oldest", "sglang-newest"])
def test_every_refusal_is_named_at_once(venv, model):
    (model / "options.yaml").write_text("cpu-offload-gb: 4")
    options = ["--config", model / "options.yaml", "--nnodes", 2, "--node-rank", 1]
    options += ["--shadow-engine", "--shadow-hang-timeout", 0.1, "--ssl-certfile", "missing.pem"]
    verdict = doctor("PYTORCH_ALLOC_CONF=expandable_segments:True", *start(venv), model, *options)
    names = ["--cpu-offload-gb", "-hang-timeout", "missing.pem", "expandable", "--nnodes"]
    for name, refusal in zip(names, verdict["refused"], strict=True):
        assert name in refusal
    assert verdict["cache"] == "kept"


@pytest.mark.engine
@pytest.mark.extended
@pytest.mark.parametrize("venv", ["vllm", "sglang"])
def test_a_sound_command_is_accepted_and_not_run(venv, model):
    folder = model / "worker"
    ours = ["--shadow-engine", "--shadow-dir", folder, "--shadow-kv=deferred", "--shadow-no-spare"]
    verdict = doctor(*start(venv), model, *ours)
    assert verdict["accepted"] and verdict["cache"] == "cold" and not folder.exists()
    assert verdict["cost"]["gpu_bytes"] and verdict["cost"]["spare_host_bytes"] == 0


@pytest.mark.engine
@pytest.mark.extended
def test_recurrent_state_is_kept_with_a_drafter_from_vllm_0_32(model):
    (model / "config.json").write_text(json.dumps(HYBRID))
    drafter = ["--speculative-config", '{"method": "mtp"}']
    assert doctor(*start("vllm"), model, *drafter)["cache"] == "kept"
    assert doctor(*start("vllm-oldest"), model, *drafter)["cache"] == "cold"


@pytest.mark.engine
@pytest.mark.extended
def test_sglangs_decode_engine_is_told_what_it_lacks(model):
    verdict = doctor(*start("sglang"), model, "--disaggregation-mode", "decode", "--pp-size", 2)
    assert verdict["cache"] == "off" and len(verdict["refused"]) == 2
    assert "--pp-size" in verdict["refused"][0] and "backend mooncake" in verdict["refused"][1]


@pytest.mark.engine
@pytest.mark.extended
def test_sglangs_cache_of_four_bits_is_cold(model):
    verdict = doctor(*start("sglang"), model, "--kv-cache-dtype", "nvfp4")
    assert verdict["accepted"] and verdict["cache"] == "cold" and "nvfp4" in verdict["cache_reason"]


@pytest.mark.engine
@pytest.mark.extended
def test_what_sglang_cannot_parse_is_refused(model):
    verdict = doctor(*start("sglang"), model, "--no-such-option")
    assert not verdict["parsed"] and "--no-such-option" in verdict["refused"][0]
