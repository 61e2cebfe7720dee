"""SGLang's hierarchical cache, with the tests' copies in place of CUDA's."""

import os

import pytest

from tests.harness import request, wait_for
from tests.plugins import setups, test_kv_events, tiny_model
from tests.plugins.test_offloading import inherited, tier_of
from tests.plugins.test_sglang_layouts import (
    PAGE,
    answer,
    ask,
    logprobs,
    prompt_of,
    rank,
)
from tests.relay.subscriber import Subscriber

pytestmark = [pytest.mark.engine, pytest.mark.extended]

ON_DEVICE, RATIO = 1024, 4
HIERARCHY = "--enable-hierarchical-cache", "--hicache-ratio", RATIO, "--page-size", PAGE
LENGTHS = (100, 200, 300)
PAGES = [(length - 1) // PAGE for length in LENGTHS]


def start(serve, venv, *flags):
    command = *setups.sglang(venv=venv), "--max-total-tokens", ON_DEVICE, *HIERARCHY, *flags
    env = setups.sglang_ranks(flags)
    return serve(*command, "--shadow-hang-timeout", 120, env=env, plugins=["sglang_cpu"])


def crowd_out(worker, seed):
    """All that the device had cached."""
    for length in (seed + 600, seed + 601):
        ask(worker, prompt_of(length))


def asked(worker, lengths=LENGTHS):
    """The pages of each prompt that were cached, and all log-probabilities."""
    hits, values = zip(*(ask(worker, prompt_of(length)) for length in lengths), strict=True)
    return [hit // PAGE for hit in hits], pytest.approx(
        [v for each in values for v in each], abs=1e-3
    )


@pytest.mark.parametrize("venv", ["sglang", "sglang-newest"])
def test_host_pages_outlive_engines_unless_unfinished_or_damaged(serve, venv):
    subscriber = Subscriber()
    worker = start(serve, venv, *test_kv_events.flags(subscriber, publisher="zmq"))
    active, size = worker.armed(), (ON_DEVICE * RATIO + PAGE) * tiny_model.KV_BYTES_PER_TOKEN
    assert tier_of(active, size).samefile(tier_of(worker.engine("shadow"), size))
    assert inherited(worker, 1) == 0 and not any(tier_of(active, size).read_bytes()[2 << 20 :])
    found, calm = asked(worker)
    crowd_out(worker, 0)
    assert found == [0, 0, 0] and asked(worker) == (PAGES, calm.expected)
    crowd_out(worker, 0)

    (worker.brakes / "die-in-a-copy").touch()
    cut = logprobs(answer(worker, prompt_of(150), max_tokens=3))
    assert inherited(worker, 2) == sum(PAGES) + 2 * (600 // PAGE)
    assert worker.last_failover()["cache"] == "kept"
    assert asked(worker) == (PAGES, calm.expected)
    subscriber.until(lambda s: len(s.offloaded) >= sum(PAGES))
    crowd_out(worker, 0)
    assert asked(worker, [150])[1] == cut

    active = worker.armed()
    crowd_out(worker, 0)
    with tier_of(active, size).open("r+b") as tier:  # one bit of the first prompt's first page
        byte = os.pread(tier.fileno(), 1, 2 << 20)[0]
        os.pwrite(tier.fileno(), bytes([byte ^ 1]), 2 << 20)
    worker.kill()
    inherited(worker, 3)
    subscriber.until(lambda s: not s.offloaded, "the removal of what is not in the tree")
    assert asked(worker) == ([0, *PAGES[1:]], calm.expected)
    for seed in range(2, 12, 2):  # more than the host has room for
        crowd_out(worker, seed)
    assert asked(worker) == ([0, 0, 0], calm.expected)

    worker.armed()
    wait_for(lambda: request(f"{worker.url}/flush_cache", {}, setups.AUTH).status == 200)
    worker.kill()
    assert inherited(worker, 4) == 0


@pytest.mark.parametrize(
    ("venv", "flags"),
    [
        ("sglang", "--tp-size 2 --hicache-write-policy write_back"),
        ("sglang-newest", "--hicache-write-policy write_back --hicache-mem-layout layer_first"),
        ("sglang", "--page-size 1"),
    ],
)
def test_host_pages_outlive_a_kill_in_mid_answer(serve, venv, flags):
    worker = start(serve, venv, *flags.split())
    active = worker.armed()
    assert inherited(worker, 1) == 0
    calm = asked(worker)[1]
    crowd_out(worker, 0)
    whole = logprobs(answer(worker, prompt_of(150), cache_salt="whole"))
    with worker.slowed():
        cut = answer(worker, prompt_of(150)).after(4)
        os.kill(rank(active, -1), 9)
    assert logprobs(cut) == pytest.approx(whole, abs=1e-3) and inherited(worker, 2)
    assert asked(worker) == (PAGES, calm.expected) and "without backup" not in worker.log
