"""vLLM's real KV connectors through kills: NIXL between two workers, and a store of files."""

import json
import os
import signal

import pytest

from tests.harness import ROOT, Stream, free_port, program, refusal, wait_for
from tests.plugins import setups
from tests.plugins.clients import CONTINUED
from tests.plugins.test_families import hits, prompt_of
from tests.plugins.test_vllm_layouts import BLOCK, answer
from tests.router import Router

pytestmark = [pytest.mark.engine, pytest.mark.extended]

PULLED, RESENT = (
    "vllm:nixl_bytes_transferred_sum",
    'shadow_engine_requests_carried_total{how="resent"}',
)


def connector(name, **extra):
    return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}


def connected(name, **extra):
    config = connector(name, **extra) | {"engine_id": f"worker-{free_port()}"}
    return "--kv-transfer-config", json.dumps(config)


def total(worker, metric):
    return sum(value for name, value in worker.metrics().items() if name.startswith(metric))


def pair(serve, venv):
    """Over TCP a transfer needs both processes, so stopping one holds it in its middle."""
    program("nixl", "python")
    env = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo", "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1"}
    offloading = connector("OffloadingConnector", cpu_bytes_to_use=64 << 20, eviction_policy="arc")
    both = [connector("NixlConnector", kv_lease_duration=12), offloading]
    prefill = connected("MultiConnector", connectors=both)
    workers = [
        serve(
            *(*setups.vllm(venv=venv), *flags, "--shadow-hang-timeout", 120),
            env=env | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())},
            plugins=[ROOT / ".venvs" / "nixl" / "site", "offloading"],
        )
        for flags in (prefill, connected("NixlConnector", kv_lease_duration=12))
    ]
    return [worker for worker in workers if worker.armed()]


def prefilled(prefill, prompt):
    """What a router passes on to the decode worker."""
    reply = prefill.complete(prompt, 1, kv_transfer_params={"do_remote_decode": True})
    return {"kv_transfer_params": reply["kv_transfer_params"]}


def whole(worker, prompt):
    return answer(worker, prompt, cache_salt="whole").finished().text()


def is_pulled(prefill, decode, seed):
    prompt, before = prompt_of(seed, 3 * BLOCK + 5), total(decode, PULLED)
    text = answer(decode, prompt, **prefilled(prefill, prompt)).finished().text()
    return text == whole(decode, prompt) and total(decode, PULLED) > before


def stall(prefill, decode, prompt):
    """Returns a stream whose transfer has begun, and cannot end."""
    fields = prefilled(prefill, prompt)
    os.kill(rank := prefill.engine("active")["device_pids"][0], signal.SIGSTOP)
    before = total(decode, "vllm:external_prefix_cache_queries_total")
    stream = answer(decode, prompt, **fields)
    wait_for(
        lambda: (
            total(decode, "vllm:kv_cache_usage_perc")
            or total(decode, "vllm:external_prefix_cache_queries_total") > before
        )
    )
    assert not stream.events
    return stream, rank


@pytest.mark.parametrize("venv", ["vllm", "vllm-oldest"])
def test_nixl_when_either_engine_is_killed_around_a_transfer(serve, spawn, venv):
    prefill, decode = pair(serve, venv)
    prompts = [prompt_of(100 + n, 3 * BLOCK + 5) for n in range(6)]
    wholes = [whole(decode, prompt) for prompt in prompts]
    assert is_pulled(prefill, decode, 0)

    # The prefill engine dies after one transfer, before a second and during a third.
    with decode.slowed():
        after = answer(decode, prompts[0], **prefilled(prefill, prompts[0])).after(2)
        fields = prefilled(prefill, prompts[1])
        during, _ = stall(prefill, decode, prompts[2])
        prefill.kill()
    before = answer(decode, prompts[1], **fields)
    assert [stream.finished().text() for stream in (after, before, during)] == wholes[:3]
    assert is_pulled(prefill, decode, 1) and hits(prefill, prompts[0]) == 3 * BLOCK

    # So does the decode engine. Its successor pulls nothing that may have been freed.
    with decode.slowed():
        after = answer(decode, prompts[3], **prefilled(prefill, prompts[3])).after(2)
        fields = prefilled(prefill, prompts[4])
        during, stopped = stall(prefill, decode, prompts[5])
        decode.kill()
    assert [stream.finished().text() for stream in (after, during)] == wholes[3::2]
    assert (decode.metrics()[CONTINUED], decode.metrics()[RESENT]) == (1, 1)
    os.kill(stopped, signal.SIGCONT)
    assert total(decode, PULLED) == 0
    assert answer(decode, prompts[4], **fields).finished().text() == wholes[4]
    assert is_pulled(prefill, decode, 2)
    wait_for(lambda: not total(prefill, "vllm:kv_cache_usage_perc"), "no pinned block", 90)

    router, before = Router(spawn, "vllm"), total(decode, PULLED)
    router.start("--vllm-pd-disaggregation", "--prefill", prefill.url, "--decode", decode.url)
    router.lists(prefill.url, decode.url)
    body = {"model": setups.CHAT_MODEL, "prompt": "Once upon a time " * 20, "temperature": 0}
    routed = Stream(router.url, body).finished()
    assert routed.text() == Stream(decode.url, body | {"cache_salt": "whole"}).finished().text()
    assert total(decode, PULLED) > before


def test_a_store_gets_nothing_of_ours_and_nothing_unfinished(serve, tmp_path):
    store = tmp_path / "store"
    flags = connected("ExampleConnector", shared_storage_path=str(store))
    worker = serve(*setups.vllm(), *flags, "--shadow-hang-timeout", 120, plugins=["saving"])
    worker.armed()
    assert not [*store.glob("*")]
    prompts = [prompt_of(n, 2 * BLOCK + 5) for n in range(2)]
    with worker.slowed():
        cut = answer(worker, prompts[0]).after(BLOCK + 4)
        (worker.brakes / "die-in-a-save").touch()
        saving = answer(worker, prompts[1]).finished()
    assert worker.last_failover()["cache"] == "kept" and worker.metrics()[CONTINUED] == 1
    assert len({len([*folder.iterdir()]) for folder in store.glob("[!.]*")}) == 1
    # With a salt the engine's own cache has nothing, so these come from the store.
    assert [hits(worker, prompt, cache_salt="a") for prompt in prompts] == [2 * BLOCK] * 2
    assert [stream.finished().text() for stream in (cut, saving)] == [
        whole(worker, p) for p in prompts
    ]
    assert worker.status()["failovers"] == 1


def test_a_connector_that_we_do_not_know_is_refused_by_name(serve):
    tiered = connector("OffloadingConnector", spec_name="TieringOffloadingSpec")
    flags = connected("MultiConnector", connectors=[connector("MooncakeConnector"), tiered])
    said = refusal(serve(*setups.vllm(), *flags), setups.PATIENCE)
    assert "the KV connector MooncakeConnector" in said and "spec TieringOffloadingSpec" in said
