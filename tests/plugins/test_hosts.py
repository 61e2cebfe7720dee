"""Real engines on two hosts, which are two commands with a folder each, on loopback."""

import os
import signal

import pytest

from tests.harness import answers, free_port, is_alive, wait_for
from tests.plugins import setups
from tests.plugins import test_sglang_layouts as sglang
from tests.plugins import test_vllm_layouts as vllm
from tests.plugins.clients import CONTINUED
from tests.plugins.test_families import prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.extended]

KEY = {"SHADOW_PEER_KEY": "the secret of these two hosts"}


def kill_the_followers_rank(engine):
    (part,) = engine["hosts"]
    os.kill(part["device_pids"][0], signal.SIGKILL)
    wait_for(lambda: not any(map(is_alive, engine["pids"] + part["pids"])), timeout=120)


def test_tensor_parallelism_when_each_rank_is_killed_in_turn(serve):
    layout = "--tensor-parallel-size", 2, "--nnodes", 2, "--master-port", free_port()
    env = KEY | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    serve(*setups.vllm(), *layout, "--node-rank", 1, "--headless", env=env)
    head = serve(*setups.vllm(), *layout, env=env)
    head.armed()
    earlier, prompt = prompt_of(0, 2 * vllm.BLOCK + 5), prompt_of(1, 3 * vllm.BLOCK + 5)
    assert vllm.hits(head, earlier) == 0
    whole = vllm.answer(head, prompt, cache_salt="whole").finished().text()
    for die in (kill_the_followers_rank, lambda _: head.kill()):
        active = head.armed()
        with head.slowed():
            cut = vllm.answer(head, prompt).after(3)
            die(active)
        assert cut.finished().text() == whole and vllm.hits(head, earlier) == 2 * vllm.BLOCK
    assert head.metrics()[CONTINUED] == 2 and head.status()["dropped_blocks"] == 0


def test_a_replica_on_each_host_keeps_its_cache_and_its_streams(serve):
    layout = (
        *vllm.REPLICAS,
        "--data-parallel-size-local",
        1,
        "--data-parallel-rpc-port",
        free_port(),
    )
    serve(*setups.vllm(), *layout, "--data-parallel-start-rank", 1, "--headless", env=KEY)
    head = serve(*setups.vllm(), *layout, *vllm.ONE_SERVER, env=KEY)
    active, prompt = head.armed(), prompt_of(0, 2 * vllm.BLOCK + 5)
    whole = vllm.answer(head, prompt, 1).finished().text()
    with head.slowed():
        cut = vllm.answer(head, prompt, 0, cache_salt="cut").after(3)
        kill_the_followers_rank(active)
    assert cut.finished().text() == whole and head.metrics()[CONTINUED] == 1
    assert [vllm.hits(head, prompt, replica) for replica in range(2)] == [0, 2 * vllm.BLOCK]


@pytest.mark.parametrize("venv", ["sglang", "sglang-newest"])
def test_sglang_keeps_its_cache_when_the_followers_rank_is_killed(serve, venv):
    layout = "--tp-size", 2, "--nnodes", 2, "--dist-init-addr", f"127.0.0.1:{free_port()}"
    command, env = (*setups.sglang(venv=venv), *layout), KEY | setups.sglang_ranks(layout)
    follower = serve(*command, "--node-rank", 1, env=env, plugins=["sglang_cpu"])
    head = serve(*command, env=env, plugins=["sglang_cpu"])
    assert sglang.through_a_death(head, 1, kill_the_followers_rank) == [0, 0, 0]
    assert answers(f"{follower.url}/health") and follower.status()["failovers"] == 1
