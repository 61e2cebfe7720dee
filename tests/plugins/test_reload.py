"""A real engine's flags and version change under open streams."""

import pytest

from tests.harness import Reload, Stream
from tests.plugins import setups
from tests.plugins.kinds import STORY
from tests.plugins.setups import PATIENCE

pytestmark = [pytest.mark.engine, pytest.mark.extended]
BODY = {"model": setups.CHAT_MODEL, "prompt": STORY * 4, "temperature": 0, "max_tokens": 120}


def reload_under_a_stream(worker, command):
    """Returns what the reload kept, once the stream is known to have crossed it unchanged."""
    whole = Stream(worker.url, BODY).finished().text()
    reloading = Reload(worker, command).reaches("checking its answers", PATIENCE)
    with worker.slowed():
        streams = [Stream(worker.url, BODY).after(1)]
        while "arming a shadow" not in reloading.log and reloading.process.poll() is None:
            streams[-1].join(1)
            if len(streams[-1].events) > 40:  # so that one is always open
                streams.append(Stream(worker.url, BODY))
    result = reloading.result(PATIENCE)
    assert (result["error"], result["armed"]) == (None, True)
    assert {(stream.finished().text(), stream.error) for stream in streams} == {(whole, None)}
    counts = worker.last_failover()["requests"]
    assert counts["continued"] and not counts["failed"]
    return result["weights"], result["cache"]


def test_vllm_goes_from_the_oldest_version_to_the_usual_one(serve):
    old, new = setups.vllm(venv="vllm-oldest"), setups.vllm()
    worker = serve(*old)
    worker.armed()
    assert reload_under_a_stream(worker, new + worker.command[len(old) :]) == ("shared", "cold")


@pytest.mark.parametrize(
    ("name", "ranks", "flag"),
    [("vllm", 2, "--max-num-seqs"), ("sglang", 1, "--max-running-requests")],
)
def test_a_new_flag_keeps_the_cache(serve, name, ranks, flag):
    worker = serve(*getattr(setups, name)(), "--tensor-parallel-size", ranks)
    worker.armed()
    assert reload_under_a_stream(worker, [*worker.command, flag, 24]) == ("shared", "kept")
