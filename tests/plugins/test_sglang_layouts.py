"""SGLang through a death: with pages, several ranks, windows, an index or states."""

import json
import os
import signal
import subprocess

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from shadow_plugins.sglang.checkpoints import EVERY
from tests.harness import ROOT, Stream, program, wait_for
from tests.plugins import families, setups, tiny_model
from tests.plugins.clients import CONTINUED, cached_tokens

pytestmark = [pytest.mark.engine, pytest.mark.extended]

PAGE, ANSWER = 16, 80
LENGTHS = (100, 200, 300)


def prompt_of(length):
    return np.random.default_rng(length).integers(300, 9000, length).tolist()


def ask(worker, prompt):
    """The tokens that were cached, and the log-probabilities of the first that follow."""
    reply = worker.complete(prompt, 3, temperature=0, logprobs=1, ignore_eos=True)
    return cached_tokens(reply), reply["choices"][0]["logprobs"]["token_logprobs"]


def answer(worker, prompt, **fields):
    body = {"prompt": prompt, "max_tokens": ANSWER, "temperature": 0, "logprobs": 1}
    return Stream(worker.url, body | {"ignore_eos": True} | fields)


def logprobs(stream):
    assert stream.finished().done and stream.error is None
    choices = [choice for event in stream.events for choice in event["choices"]]
    parts = filter(None, (choice["logprobs"] for choice in choices))  # an event may have no token
    return [value for part in parts for value in part["token_logprobs"]]


def rank(engine, number):
    """Its process, by the title that SGLang gives it."""
    return sorted(engine["device_pids"], key=lambda pid: psutil.Process(pid).cmdline())[number]


def start(serve, venv, family, *flags, **env):
    command = setups.sglang(families.written(family), venv)
    env |= {"SGLANG_MAMBA_CONV_DTYPE": "float32"} | setups.sglang_ranks(flags)
    if "--pp-size" in flags and venv == "sglang":  # 0.5 counts only a stage's ranks
        del env["SGLANG_CPU_OMP_THREADS_BIND"]
    return serve(*command, *flags, env=env, plugins=["sglang_cpu"])


def through_a_death(worker, page, die):
    """Returns the hits that earlier prompts have lost. `page` is None where they need have none."""
    active = worker.armed()
    earlier = [prompt_of(length) for length in LENGTHS]
    calm = [ask(worker, prompt)[1] for prompt in earlier]
    hits = [ask(worker, prompt)[0] for prompt in earlier]
    assert not page or hits == [(length - 1) // page * page for length in LENGTHS]
    whole = answer(worker, prompt := prompt_of(150), cache_salt="whole").finished()
    with worker.slowed():
        cut = answer(worker, prompt).after(4)
        die(active)
        worker.wait_for_role("active", other_than=active["id"])
    assert logprobs(cut) == pytest.approx(logprobs(whole), abs=1e-3)
    assert cut.text() == whole.text() and worker.metrics()[CONTINUED] == 1
    after = [ask(worker, prompt) for prompt in earlier]
    assert np.allclose([values for _, values in after], calm, atol=1e-3)
    return [was - now for was, (now, _) in zip(hits, after, strict=True)]


def kill(number):
    return lambda engine: os.kill(rank(engine, number), signal.SIGKILL)


def run_script(venv, name, *arguments):
    command = [program(venv, "python"), "-m", f"tests.plugins.{name}", *arguments]
    subprocess.run(command, cwd=ROOT, env=os.environ | setups.ENV, check=True)


@pytest.mark.parametrize("venv", ["sglang"])
def test_experts_on_two_ranks_when_the_second_is_damaged_and_hangs(serve, venv):
    flags = "--tp-size", 2, "--ep-size", 2, "--page-size", PAGE, "--shadow-hang-timeout", 20
    worker = start(serve, venv, "experts", *flags)

    def damage_and_hang(engine):
        """The first prompt is at the pool's start, so this is its third page."""
        worker.damage(rank(engine, 1), 3 * PAGE)
        (worker.brakes / f"hang-{rank(engine, 1)}").touch()

    assert through_a_death(worker, PAGE, damage_and_hang) == [4 * PAGE, 0, 0]
    assert wait_for(lambda: worker.status()["dropped_blocks"]) == 1
    assert worker.last_failover()["cause"] == "hang"


@pytest.mark.parametrize(("venv", "stage"), [("sglang", 1), ("sglang-newest", 0)])
def test_a_pipeline_through_the_kill_of_a_stage(serve, venv, stage):
    worker = start(serve, venv, "experts", "--pp-size", 2, "--page-size", PAGE)
    assert through_a_death(worker, PAGE, kill(stage)) == [0, 0, 0]
    assert worker.status()["dropped_blocks"] == 0


@pytest.mark.parametrize("venv", ["sglang-newest"])
def test_sliding_windows_on_two_ranks_through_a_kill(serve, venv):
    flags = "--tp-size", 2, "--page-size", PAGE
    worker = start(serve, venv, "sliding", *flags)
    assert through_a_death(worker, PAGE, kill(1)) == [0, 0, 0]
    assert "hybrid_swa=True" in worker.log and worker.status()["dropped_blocks"] == 0


@pytest.mark.parametrize("venv", ["sglang", "sglang-newest"])
@pytest.mark.parametrize(("pool", "family"), [("deepseek", "latent"), ("minimax", "experts")])
def test_sparse_attentions_index_is_kept_and_checked_with_its_page(serve, venv, pool, family):
    page = 64
    worker = start(serve, venv, family, "--page-size", page, POOL=pool)

    def damage_and_kill(engine):
        worker.damage(rank(engine, 0), page)  # the first prompt's only whole page
        kill(0)(engine)

    assert through_a_death(worker, page, damage_and_kill) == [page, 0, 0]
    assert wait_for(lambda: worker.status()["dropped_blocks"]) == 1


@pytest.mark.parametrize("venv", ["sglang", "sglang-newest"])
def test_no_kind_of_pool_is_held_twice(venv):
    run_script(venv, "sglang_pools")


@pytest.mark.parametrize("venv", ["sglang", "sglang-newest"])
def test_recurrent_state_is_kept_with_the_answer_so_far(serve, venv):
    flags = "--mamba-radix-cache-strategy", "no_buffer", "--disable-overlap-schedule"
    worker = start(serve, venv, "convolving", *flags, "--max-mamba-cache-size", 64)
    worker.armed()
    earlier = [prompt_of(length) for length in LENGTHS]
    for prompt in earlier:
        worker.complete(prompt, 1)  # 1.0 keeps only the state at an answer's end
    hits, calm = zip(*(ask(worker, [*prompt, 500]) for prompt in earlier), strict=True)
    assert hits == LENGTHS
    whole = answer(worker, prompt := prompt_of(EVERY - 4), cache_salt="whole").finished()
    with worker.slowed():
        cut = answer(worker, prompt, return_token_ids=True).after(10)
        worker.kill()
    assert logprobs(cut) == pytest.approx(logprobs(whole), abs=1e-3) and cut.text() == whole.text()
    after = [ask(worker, [*each, 500]) for each in earlier]
    assert [kept for kept, _ in after] == [*hits] and worker.metrics()[CONTINUED] == 1
    assert np.allclose([values for _, values in after], calm, atol=1e-3)
    # The dead engine copied this state, so the stream did not go back to its prompt.
    tokens = [id for event in cut.events for id in event["choices"][0]["token_ids"]]
    assert ask(worker, prompt + tokens[:5])[0] == EVERY
    assert (worker.last_failover()["cache"], worker.status()["dropped_blocks"]) == ("kept", 0)


@pytest.mark.parametrize(
    ("venv", "flags"),
    [("sglang", ["--tp-size", 2, "--enable-dp-attention"]), ("sglang-newest", [])],
    ids=["sglang-coupled", "sglang-newest-apart"],
)
def test_each_stream_goes_back_to_the_replica_with_its_cache(serve, venv, flags):
    worker = start(serve, venv, "experts", "--dp-size", 2, *flags)
    active, prompts = worker.armed(), [prompt_of(length) for length in LENGTHS[:2]]
    whole = [logprobs(answer(worker, prompt, cache_salt="whole")) for prompt in prompts]

    def hits(prompt):
        replies = (worker.complete(prompt, 1, routed_dp_rank=replica) for replica in (0, 1))
        return [cached_tokens(reply) for reply in replies]

    with worker.slowed():
        # Replicas take turns. After the death the shorter comes first, and would get the other.
        cuts = [answer(worker, prompt).after(2) for prompt in reversed(prompts)]
        worker.kill(lambda engine: rank(engine, 1))
    for cut, unbroken in zip(cuts, whole[::-1], strict=True):
        assert logprobs(cut) == pytest.approx(unbroken, abs=1e-3)
    assert len(active["device_pids"]) == worker.metrics()[CONTINUED] == 2
    assert (worker.last_failover()["cache"], worker.status()["dropped_blocks"]) == ("kept", 0)
    assert [*map(hits, prompts)] in ([[0, 99], [199, 0]], [[99, 0], [0, 199]])


def eagle_in(folder):
    """The tiny model's first layer, as a drafter for it."""
    prefix, weights = "model.layers.0.", load_file(tiny_model.PATH / "model.safetensors")
    layer = {name[len("model.") :]: w for name, w in weights.items() if name.startswith(prefix)}
    size = tiny_model.HIDDEN
    joint = {"fc.weight": np.eye(size, 2 * size, dtype="f"), "fc.bias": np.zeros(size, "f")}
    folder.mkdir()
    save_file(layer | joint, folder / "model.safetensors", {"format": "pt"})
    config = {"architectures": ["LlamaForCausalLMEagle"], "num_hidden_layers": 1}
    config["tie_word_embeddings"] = False  # it is given both of the model's
    (folder / "config.json").write_text(json.dumps(tiny_model.CONFIG | config))
    return folder


@pytest.mark.parametrize("venv", ["sglang"])
def test_a_drafter_through_a_kill(serve, venv, tmp_path):
    command, model = setups.sglang(venv=venv), eagle_in(tmp_path / "eagle")
    flags = f"""--speculative-algorithm EAGLE --speculative-draft-model-path {model}
        --speculative-num-steps 2 --speculative-eagle-topk 1 --speculative-num-draft-tokens 3
        --attention-backend triton --cuda-graph-backend-decode disabled --page-size {PAGE}"""
    worker = serve(*command, *flags.split(), env={"TRITON_INTERPRET": "1"}, plugins=["sglang_cpu"])
    assert through_a_death(worker, PAGE, kill(0)) == [0, 0, 0]
    assert worker.status()["dropped_blocks"] == 0


@pytest.mark.parametrize("venv", ["sglang", "sglang-newest"])
def test_a_full_engine_takes_all_of_its_streams_back_and_admits_as_before(serve, venv):
    """It also starts with NaN in its scratch, as a model with recurrent state may."""
    env = {"SGLANG_NEW_TOKEN_RATIO_DECAY_STEPS": "100", "NAN_ON_SCRATCH": "1"}
    worker = serve(*setups.sglang(venv=venv), env=env, plugins=["sglang_cpu"])
    worker.armed()
    body = {"max_tokens": 900, "temperature": 0}
    streams = [Stream(worker.url, body | {"prompt": "0."}).after(110)]  # now it asks least room
    with worker.slowed():
        streams += [Stream(worker.url, body | {"prompt": f"{n}."}).after(1) for n in range(1, 36)]
        assert all(stream.is_alive() for stream in streams)
        worker.kill()
    assert 900 * len(streams) > 3 * setups.KV_TOKENS
    had = [len(stream.events) for stream in streams]

    def gains():
        return [len(stream.events) - count for stream, count in zip(streams, had, strict=True)]

    wait_for(lambda: max(gains()) > 30, "one stream's next tokens", 120)
    assert min(gains()) > 5, gains()
    with worker.slowed():
        sent = max(gains())
        assert Stream(worker.url, {"prompt": "new", "max_tokens": 1}).finished().done
        assert max(gains()) - sent < 60, "a new request waited for room"


@pytest.mark.parametrize("venv", ["sglang", "sglang-newest"])
def test_every_hit_is_true_on_sglangs_trees_and_allocators(venv):
    run_script(venv, "sglang_pages", "1")


@pytest.mark.parametrize("venv", ["sglang", "sglang-newest"])
def test_a_shadow_has_room_for_its_pool_of_images(venv):
    run_script(venv, "sglang_room")


@pytest.mark.parametrize("venv", ["sglang"])
def test_every_hit_has_its_own_recurrent_state(venv):
    run_script(venv, "sglang_states", "3")
