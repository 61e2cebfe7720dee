"""vLLM on several ranks: replicas, with and without shared experts, and a pipeline."""

import re
import signal

import pytest

from tests.harness import Stream, is_alive, wait_for
from tests.plugins import families, setups
from tests.plugins.clients import CONTINUED
from tests.plugins.test_families import TOKEN, logprobs, prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.extended]

BLOCK, ANSWER = 32, 70
REPLICAS = ["--data-parallel-size", 2]
ONE_SERVER = ["--api-server-count", 1]
ONE_NUMA_NODE = {"VLLM_CPU_SIM_MULTI_NUMA": "0"}  # with any value, 0.35's replicas may share one


def on(replica):
    return {} if replica is None else {"X-data-parallel-rank": str(replica)}


def hits(worker, prompt, replica=None):
    body = {"prompt": prompt, "max_tokens": 1}
    usage = worker.json("/v1/completions", body, headers=on(replica))["usage"]
    return (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)


def answer(worker, prompt, replica=None, **fields):
    body = {"prompt": prompt, "max_tokens": ANSWER, "temperature": 0, "ignore_eos": True}
    return Stream(worker.url, body | fields, headers=on(replica))


def lose(worker, rank, number=signal.SIGKILL):
    old = worker.engine("active")
    worker.kill(lambda engine: sorted(engine["device_pids"])[rank], number)
    wait_for(lambda: not any(map(is_alive, old["pids"])), timeout=120)
    assert worker.last_failover()["cache"] == "kept"


def finished_on(worker):
    """How many requests each replica of the active engine has finished."""
    counts = worker.metrics().items()
    finished = [(name, n) for name, n in counts if name.startswith("vllm:request_success_total")]
    return [sum(n for name, n in finished if f'engine="{r}"' in name) for r in range(2)]


def test_each_stream_goes_back_to_the_replica_with_its_cache(serve):
    worker = serve(*setups.vllm(), *REPLICAS, "--enable-log-requests")
    assert len(worker.armed()["device_pids"]) == 2  # and, as with stock, as many API servers
    checks = len(worker.log)
    earlier = [prompt_of(n, 2 * BLOCK + 5) for n in range(2)]
    assert [hits(worker, earlier[replica], replica) for replica in range(2)] == [0, 0]
    prompts = [prompt_of(10 + n, 3 * BLOCK + 5) for n in range(4)]
    wholes = [answer(worker, prompt, cache_salt="whole") for prompt in prompts]
    wholes = [whole.finished().text() for whole in wholes]

    with worker.slowed():
        # With a replica kept busy, vLLM puts the others where it would not put them again.
        busy = [answer(worker, prompts[0], 0, cache_salt=str(n)).after(1) for n in range(3)]
        cuts = [answer(worker, prompt).after(1) for prompt in prompts[:2]]
        cuts += [answer(worker, prompts[2 + replica], replica).after(1) for replica in range(2)]
        wait_for(lambda: worker.metrics()["shadow_engine_standbys"] == 7)
        lose(worker, 1)
    assert [cut.finished().text() for cut in cuts] == wholes
    assert all(stream.finished().text() == wholes[0] for stream in busy)
    assert worker.metrics()[CONTINUED] == 7
    assert finished_on(worker) == [4, 3]
    servers = re.findall(r"engine-1.*ApiServer_(\d).*Received request", worker.log[checks:])
    assert {*servers} == {"0", "1"}
    # Had a stream gone on elsewhere, both replicas would have its prompt.
    for prompt in (*earlier, *prompts):
        assert sorted(bool(hits(worker, prompt, r)) for r in range(2)) == [False, True]


@pytest.mark.parametrize("venv", ["vllm-oldest"])
def test_one_lost_journal_makes_every_replica_cold(serve, venv):
    worker, prompt = (
        serve(*setups.vllm(venv=venv), *REPLICAS, *ONE_SERVER),
        prompt_of(0, 2 * BLOCK + 5),
    )
    worker.armed()
    assert [hits(worker, prompt, replica) for replica in (0, 1, 0, 1)] == [0, 0, 64, 64]
    whole = answer(worker, prompt, cache_salt="whole").finished().text()
    with worker.slowed():
        cuts = [answer(worker, prompt, n, cache_salt="cut").after(2) for n in range(2)]
        assert worker.corrupt_a_journal() == 2
        worker.kill()
    assert [cut.finished().text() for cut in cuts] == [whole] * 2 and finished_on(worker) == [1, 1]
    assert worker.last_failover()["cache"] == "cold"
    assert [hits(worker, prompt, replica) for replica in (0, 1, 0, 1)] == [0, 0, 64, 64]


@pytest.mark.parametrize("venv", ["vllm", "vllm-newest"])
def test_coupled_replicas_go_on_together(serve, venv):
    command = setups.vllm(families.written("experts"), venv)
    flags = [*REPLICAS, *ONE_SERVER, "--dtype", "bfloat16"]  # each has a slice of every expert
    flags += ["--shadow-hang-timeout", 300] * (venv == "vllm-newest")  # its kernels are interpreted
    worker = serve(*command, *flags, env=ONE_NUMA_NODE, plugins=["collectives"])
    worker.armed()
    prompt, dictated = prompt_of(0, 3 * BLOCK + 5), {"allowed_token_ids": [TOKEN], "logprobs": 0}
    whole = logprobs(answer(worker, prompt, 1, cache_salt="whole", **dictated))
    # The shadow follows this one too, and it ends: that must leave no replica waiting for another.
    with worker.slowed():
        answer(worker, prompt_of(1, 5), 0, max_tokens=4).finished()
        cut = answer(worker, prompt, 1, **dictated).after(3)
        lose(worker, 0)
    assert abs(logprobs(cut) - whole).mean() < whole.std() / 5
    assert worker.metrics()[CONTINUED] == 1 and finished_on(worker) == [0, 1]
    assert [hits(worker, prompt, replica) for replica in range(2)] == [0, 3 * BLOCK]
    assert worker.status()["failovers"] == 1


def test_a_pipeline_outlives_a_death_at_one_end_and_a_hang_at_the_other(serve):
    stages = ["--pipeline-parallel-size", 2, "--no-enforce-eager", "-cc.backend=eager"]
    worker = serve(*setups.vllm(), *stages, env={"TORCH_COMPILE_DISABLE": "0"})
    worker.armed()
    earlier, prompt = prompt_of(0, 2 * BLOCK + 5), prompt_of(1, 3 * BLOCK + 5)
    assert hits(worker, earlier) == 0
    whole = answer(worker, prompt, cache_salt="whole").finished().text()
    for rank, number in enumerate((signal.SIGKILL, signal.SIGSTOP)):
        worker.armed()
        with worker.slowed():
            cut = answer(worker, prompt).after(3)
            lose(worker, rank, number)
        assert cut.finished().text() == whole and hits(worker, earlier) == 2 * BLOCK
    assert worker.metrics()[CONTINUED] == 2 and worker.status()["dropped_blocks"] == 0


@pytest.mark.parametrize("venv", ["vllm-newest"])
def test_standbys_reach_each_replica(serve, venv):
    flags = *REPLICAS, *ONE_SERVER, "--shadow-hang-timeout", 300
    worker = serve(*setups.vllm(venv=venv), *flags, env=ONE_NUMA_NODE)
    worker.armed()
    prompt = prompt_of(0, BLOCK + 8)
    whole = answer(worker, prompt, cache_salt="whole", max_tokens=24).finished().text()
    with worker.slowed():
        cuts = [answer(worker, prompt, replica, max_tokens=24) for replica in range(2)]
        wait_for(lambda: worker.metrics()["shadow_engine_standbys"] == 2)
        cuts = [cut.after(4) for cut in cuts]
        lose(worker, 0)
    assert [cut.finished().text() for cut in cuts] == [whole] * 2
    assert worker.metrics()[CONTINUED] == 2 and finished_on(worker) == [1, 1]
