"""Real engines whose KV memory is written over, or whose step hangs."""

import os
import signal

import pytest

from tests.harness import ROOT, Stream, wait_for
from tests.plugins import setups
from tests.plugins.kinds import STORY

pytestmark = [pytest.mark.engine, pytest.mark.extended]
FAULTS = ROOT / "benchmarks" / "faults"


@pytest.mark.parametrize("engine", [setups.Vllm(), setups.Sglang()], ids=lambda engine: engine.name)
def test_damage_costs_blocks_and_never_a_token(engine, serve, tmp_path):
    """One worker for all of this. Each shadow but the first has been its spare."""
    env = {"FAULTS": str(tmp_path / "fault")}
    worker = serve(*getattr(setups, engine.name)(), env=env, plugins=[FAULTS], spare=True)
    prompts = [[n + 300, *range(1000, 1900)] for n in range(setups.KV_TOKENS // 900 - 2)]
    body = {"prompt": STORY, "temperature": 0, "max_tokens": 120, "ignore_eos": True}

    def ask_all():
        replies = [worker.complete(prompt, 4, temperature=0) for prompt in prompts]
        hits = [(reply["usage"]["prompt_tokens_details"] or {}) for reply in replies]
        texts = [reply["choices"][0]["text"] for reply in replies]
        return texts, sum(hit.get("cached_tokens", 0) for hit in hits)

    def through(fault, then_kill=False):
        """Returns the tokens that are still hits, and how many blocks were dropped."""
        active, before = worker.armed(), worker.status()["dropped_blocks"]
        (tmp_path / "fault").write_text(fault)
        with worker.slowed():
            stream = Stream(worker.url, body).after(6)
            os.kill(active["device_pids"][0], signal.SIGUSR2)
            if then_kill:
                stream.after(len(stream.events) + 3)
                worker.kill()
            worker.wait_for_role("active", other_than=active["id"])
        assert (stream.finished().text(), stream.error) == (whole, None)
        texts, hits = ask_all()
        assert texts == calm and worker.last_failover()["cache"] == "kept"
        wait_for(lambda: worker.status()["dropped_blocks"] > before, "a dropped block")
        return hits, worker.status()["dropped_blocks"] - before

    worker.armed()
    calm, _ = ask_all()
    whole, all_hits = Stream(worker.url, body).finished().text(), ask_all()[1]
    hits, dropped = through("flip", then_kill=True)
    assert dropped == 1 and all_hits - 901 < hits < all_hits
    hits, dropped = through("fill,raise")
    assert hits == 0 and dropped > 100
