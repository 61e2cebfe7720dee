"""vLLM's cache through a kill, for models with recurrent state, windows or several block sizes."""

import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.harness import ROOT, Stream, program, wait_for
from tests.plugins import families, setups, tiny_model
from tests.plugins.clients import CONTINUED

pytestmark = [pytest.mark.engine, pytest.mark.extended]

BLOCK = 128  # a multiple of each family's block sizes, and half of DeepSeek V4's
TOKEN, ANSWER = 500, BLOCK + 12
BEFORE_THE_BOUNDARY = 4  # tokens of the answer that fill its prompt's last block


def command_of(family, venv="vllm"):
    flags = ["--enable-prefix-caching", "--kv-cache-memory-bytes", 64 << 20]
    if family == "recurrent":
        flags += ["--block-size", BLOCK]
        flags += ["--dtype", "bfloat16", "--mamba-ssm-cache-dtype", "float32"]  # all a CPU takes
    if family == "compressed":
        if "avx512_bf16" not in Path("/proc/cpuinfo").read_text():
            pytest.skip("this CPU cannot run DeepSeek V4's kernels")
        flags += ["--dtype", "bfloat16", "--kv-cache-dtype", "fp8", "--tokenizer-mode", "hf"]
        flags += ["--kv-cache-memory-bytes", 256 << 20]
    return *setups.vllm(families.written(family), venv), *flags


def prompt_of(seed, length):
    return np.random.default_rng(seed).integers(300, 9000, length).tolist()


def hits(worker, prompt, **fields):
    usage = worker.complete(prompt, 1, **fields)["usage"]
    return (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)


def answer(worker, prompt, **fields):
    """Its tokens are dictated, since in bfloat16 another batch can change the likeliest."""
    body = {"prompt": prompt, "max_tokens": ANSWER, "temperature": 0, "logprobs": 0}
    return Stream(worker.url, body | {"allowed_token_ids": [TOKEN]} | fields)


def logprobs(stream):
    assert stream.finished().done and stream.error is None
    choices = (choice for event in stream.events for choice in event["choices"])
    return np.array([value for choice in choices for value in choice["logprobs"]["token_logprobs"]])


def as_a_prompt(worker, prompt):
    reply = worker.complete(prompt + [TOKEN] * ANSWER, 1, echo=True, logprobs=0, cache_salt="echo")
    return np.array(reply["choices"][0]["logprobs"]["token_logprobs"][len(prompt) : -1])


@pytest.mark.parametrize(
    ("family", "venv", "plugins"),
    [
        ("recurrent", "vllm", ["overlap"]),
        ("recurrent", "vllm-oldest", []),
        ("mixed", "vllm", []),
        ("sliding", "vllm", ["overlap"]),
        ("compressed", "vllm", ["compressed", "overlap"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value) or "in-step",
)
def test_a_kill_keeps_the_cache_and_the_answer_so_far(serve, family, venv, plugins):
    worker = serve(*command_of(family, venv), plugins=plugins)
    worker.armed()
    ends = [n * BLOCK * (1 + (family == "compressed")) for n in (1, 2, 3)]
    earlier = [prompt_of(end, end + 20) for end in ends]
    assert [hits(worker, prompt) for prompt in earlier * 2] == [0] * 3 + ends
    prompt = prompt_of(0, ends[-1] - BEFORE_THE_BOUNDARY)
    whole = logprobs(answer(worker, prompt, cache_salt="whole"))
    rounding = np.abs(as_a_prompt(worker, prompt) - whole).mean()

    with worker.slowed():
        cut = answer(worker, prompt).after(BEFORE_THE_BOUNDARY + 6)
        worker.kill()
    difference = np.abs(logprobs(cut) - whole).mean()
    print(f"{family}: {difference=:.2g}, {rounding=:.2g}, spread={whole.std():.2g}")
    assert difference <= max(rounding, 1e-5) < whole.std()
    assert worker.metrics()[CONTINUED] == 1 and worker.last_failover()["cache"] == "kept"
    assert [hits(worker, prompt) for prompt in earlier] == ends
    # The dead engine cached this, so the stream did not go back to its prompt.
    assert hits(worker, prompt + [TOKEN] * (BEFORE_THE_BOUNDARY + 1)) == ends[-1]
    assert worker.status()["dropped_blocks"] == 0


def test_a_damaged_state_is_computed_again(serve, tmp_path):
    (fault := tmp_path / "fault").write_text("fill")
    options = {"env": {"FAULTS": str(fault)}, "plugins": [ROOT / "benchmarks" / "faults"]}
    worker = serve(*command_of("recurrent"), **options)
    active, prompt = worker.armed(), prompt_of(0, 2 * BLOCK + 20)
    calm = logprobs(answer(worker, prompt, max_tokens=8))
    os.kill(active["device_pids"][0], signal.SIGUSR2)
    worker.complete([TOKEN] * 2, 1)  # its step writes over every block
    worker.kill()
    worker.wait_for_role("active", other_than=active["id"])
    assert logprobs(answer(worker, prompt, max_tokens=8)) == pytest.approx(calm, abs=1e-4)
    assert worker.last_failover()["cache"] == "kept"
    wait_for(lambda: worker.status()["dropped_blocks"], "a dropped block")


def test_without_a_prefix_cache_a_recurrent_stream_is_computed_again(serve):
    worker = serve(*command_of("recurrent"), "--no-enable-prefix-caching")
    worker.armed()
    whole = logprobs(answer(worker, prompt := prompt_of(0, 2 * BLOCK)))
    rounding = np.abs(as_a_prompt(worker, prompt) - whole).mean()
    with worker.slowed():
        cut = answer(worker, prompt).after(6)
        worker.kill()
    difference = np.abs(logprobs(cut) - whole).mean()
    print(f"{difference=:.2g}, {rounding=:.2g}")
    assert difference <= rounding
    assert worker.metrics()[CONTINUED] == 1 and "--shadow-kv deferred" not in worker.log


@pytest.mark.parametrize("venv", ["vllm-oldest", "vllm", "vllm-newest"])
def test_the_journal_is_true_at_every_step_of_vllms_scheduler(venv):
    tiny_model.write()
    command = [program(venv, "python"), "-m", "tests.plugins.scheduled_blocks", tiny_model.PATH]
    subprocess.run(command, cwd=ROOT, env=os.environ | setups.ENV, check=True)
