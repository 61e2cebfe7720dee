"""vLLM's own offloading to host memory, with the tests' copies in place of CUDA's."""

import os
import re
import signal
from pathlib import Path

import pytest

from shadow_core.pages.backend import round_up
from tests.harness import ROOT, wait_for
from tests.plugins import setups, test_kv_events
from tests.plugins.test_connectors import total
from tests.plugins.test_families import hits, prompt_of
from tests.plugins.test_vllm_layouts import BLOCK, answer
from tests.relay.subscriber import Subscriber

pytestmark = [pytest.mark.engine, pytest.mark.extended]

SIZE = 1 / 16  # GiB
OFFLOADING = "--kv-offloading-size", SIZE, "--shadow-hang-timeout", 120
ENV = {"VLLM_SERVER_DEV_MODE": "1"}


def inherited(worker, engines):
    """How many chunks that engine of the worker's began with."""

    def counts():
        return re.findall(r"offloading begins, with (\d+)", worker.log)

    wait_for(lambda: len(counts()) >= engines, "offloading", 120)
    return int(counts()[engines - 1])


def reset(worker, query=""):
    """0.26 does not say whether it could, which it can once the last copies have ended."""
    worker.complete([500] * 2, 1)  # only a step updates the gauge
    wait_for(lambda: not total(worker, "vllm:kv_cache_usage_perc"))
    return (worker.json(f"/reset_prefix_cache{query}", {}) or {"success": True})["success"]


def from_the_host(worker, prompts):
    """Each prompt's hits once the device's cache is empty, and its answer."""
    wait_for(lambda: reset(worker))
    replies = [worker.complete(prompt, 8, temperature=0) for prompt in prompts]
    usages = [reply["usage"]["prompt_tokens_details"] or {} for reply in replies]
    texts = [reply["choices"][0]["text"] for reply in replies]
    return [usage.get("cached_tokens", 0) // BLOCK for usage in usages], texts


def tier_of(engine, size=int(SIZE * 2**30)):
    """The file that the engine's rank has mapped, by its size."""
    files = Path(f"/proc/{engine['device_pids'][0]}/fd").iterdir()
    ours = (file for file in files if file.exists() and "shadow-engine" in os.readlink(file))
    return next(file for file in ours if file.stat().st_size == (2 << 20) + round_up(size))


def test_offloaded_blocks_outlive_engines_unless_unfinished_or_damaged(serve, tmp_path):
    subscriber, fault = Subscriber(), tmp_path / "fault"
    worker = serve(
        *(*setups.vllm(), *OFFLOADING, *test_kv_events.flags(subscriber)),
        env=ENV | {"FAULTS": str(fault)},
        plugins=["offloading", ROOT / "benchmarks" / "faults"],
    )
    active = worker.armed()
    assert tier_of(active).samefile(tier_of(worker.engine("shadow")))
    assert inherited(worker, 1) == 0 and not any(tier_of(active).read_bytes()[2 << 20 :])
    prompts = [prompt_of(n, 2 * BLOCK + 5) for n in range(3)]
    found, texts = from_the_host(worker, prompts[:2])
    assert found == [0, 0] and from_the_host(worker, prompts[:2]) == ([2, 2], texts)

    (worker.brakes / "die-in-a-copy").touch()
    cut = answer(worker, prompts[2], max_tokens=8).finished().text()
    assert inherited(worker, 2) == 4 and worker.last_failover()["cache"] == "kept"
    found, again = from_the_host(worker, prompts)
    assert found == [2, 2, 0] and again == [*texts, cut]

    active = worker.armed()
    assert hits(worker, prompt_of(9, 3)) == 0
    with tier_of(active).open("r+b") as tier:  # one bit of the first chunk
        byte = os.pread(tier.fileno(), 1, 2 << 20)[0]
        os.pwrite(tier.fileno(), bytes([byte ^ 1]), 2 << 20)
    subscriber.until(lambda s: len(s.offloaded) == 6)
    fault.write_text("raise")
    os.kill(active["device_pids"][0], signal.SIGUSR2)
    worker.complete([500] * 2, 1)
    assert inherited(worker, 3) == 5
    subscriber.until(lambda s: len(s.offloaded) == 5, "the damaged chunk's removal")
    found, texts = from_the_host(worker, prompts)
    assert sum(found) in (4, 5) and texts == again

    worker.armed()
    wait_for(lambda: reset(worker, "?reset_external=true"))
    subscriber.until(lambda s: not s.offloaded, "the removal of all chunks")
    worker.kill()
    assert inherited(worker, 4) == 0


@pytest.mark.parametrize(("venv", "ranks"), [("vllm", 2), ("vllm-oldest", 1), ("vllm-newest", 1)])
def test_offloaded_blocks_outlive_a_kill(serve, venv, ranks):
    flags = *OFFLOADING, "--tensor-parallel-size", ranks
    env = ENV | {"VLLM_ENABLE_V1_MULTIPROCESSING": str(ranks - 1)}
    worker = serve(*setups.vllm(venv=venv), *flags, env=env, plugins=["offloading"])
    worker.armed()
    prompts = [prompt_of(n, 2 * BLOCK + 5) for n in range(2)]
    assert inherited(worker, 1) == 0
    found, texts = from_the_host(worker, prompts)
    with worker.slowed():
        cut = answer(worker, prompt_of(5, 3), max_tokens=8).after(3)
        worker.kill()
    assert cut.finished().done and inherited(worker, 2) == 4
    assert found == [0, 0] and from_the_host(worker, prompts) == ([2, 2], texts)
