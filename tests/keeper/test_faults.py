"""Errors, crashes and hangs: what each costs the cache, and how a hang is told from slowness."""

import pytest

from tests.harness import Stream, cli, holding, wait_for
from tests.standin.model import BLOCK, expected

pytestmark = pytest.mark.slow
PROMPT = "a prompt that fills several blocks"
BLOCKS = len(PROMPT) // BLOCK
STUCK = "stood still"


def through(worker, tmp_path, fault):
    """A stream's engine does this in one of its steps. The stream's answer must still be right."""
    with holding() as held:
        stream = Stream(worker.url, {"prompt": "s", "max_tokens": 300} | held).after(20)
        (tmp_path / "fault").write_text(fault)
        (tmp_path / "fault").rename(tmp_path / "quirk.step")
        wait_for(lambda: not (tmp_path / "quirk.step").exists(), "the step")
    assert stream.finished().text() == expected("s", 300)


@pytest.mark.parametrize(
    ("fault", "hits", "dropped"),
    [
        ("!illegal", BLOCKS, 0),
        ("!flip 5,!illegal", 5, 1),
        ("!flip 2,!segfault", 2, 1),
        pytest.param("!flip 0,!crash", 0, 1, marks=pytest.mark.extended),
        ("!fill,!illegal", 0, None),
    ],
)
def test_damage_costs_the_damaged_blocks_and_no_token(worker, tmp_path, fault, hits, dropped):
    worker.complete(PROMPT)
    through(worker, tmp_path, fault)
    reply = worker.complete(PROMPT)
    assert reply["choices"][0]["text"] == expected(PROMPT, 8)
    assert reply["usage"]["cached_tokens"] == hits * BLOCK
    status = worker.status()
    assert (status["failovers"], status["last_failovers"][0]["cache"]) == (1, "kept")
    assert status["dropped_blocks"] in (range(BLOCKS, 100) if dropped is None else [dropped])
    assert worker.metrics()["shadow_engine_cache_blocks_dropped_total"] == status["dropped_blocks"]
    assert ("failed their check" in cli("status", "--dir", worker.folder).stdout) == (dropped != 0)


def test_a_step_that_stands_still_is_a_hang_only_while_a_false_alarm_is_cheap(worker, tmp_path):
    through(worker, tmp_path, "!under /site/torch/_inductor/output_code.py __call__")
    assert (worker.last_failover()["cause"], worker.last_failover()["cache"]) == ("hang", "kept")
    assert STUCK in worker.last_failover()["reason"]
    wait_for(lambda: "output_code.py:1 in __call__" in worker.log)

    worker.armed()  # the next engine is patient, or a step that is only slow would end them all
    through(worker, tmp_path, "!under model.py forward")
    assert worker.status()["failovers"] == 1


@pytest.mark.parametrize(
    "slowness",
    [
        "!python",
        "!under /site/nvidia_cutlass_dsl/cutlass/base_dsl/dsl.py generate_mlir",
        pytest.param("!compile", marks=pytest.mark.extended),
        pytest.param("!under /triton/compiler/compiler.py compile", marks=pytest.mark.extended),
        pytest.param("!under /vllm/lora/worker_manager.py _load", marks=pytest.mark.extended),
    ],
)
def test_a_slow_step_that_is_at_work_is_no_hang(worker, tmp_path, slowness):
    through(worker, tmp_path, slowness)
    assert worker.status()["failovers"] == 0


def test_a_hang_timeout_that_the_user_gives_keeps_its_meaning(standin, tmp_path):
    worker = standin("--shadow-hang-timeout", 10)
    worker.armed()
    through(worker, tmp_path, "!under model.py forward")
    assert worker.status()["failovers"] == 0


@pytest.mark.extended
def test_a_block_that_a_peer_may_read_is_kept_from_the_next_engine_alone(worker):
    """The stand-in forgets what it may not write to."""
    prompt = "a prompt that is lent"
    worker.complete(prompt)
    worker.complete("!lend", 1)
    for kept in (0, 20):
        worker.armed()
        worker.kill()
        assert worker.complete(prompt)["usage"]["cached_tokens"] == kept
