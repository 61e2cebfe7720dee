"""A request that kills a real engine."""

import pytest

from tests.harness import Stream, request, wait_for
from tests.plugins import setups
from tests.plugins.deadly import deadly

pytestmark = [pytest.mark.engine, pytest.mark.extended, pytest.mark.vllm]
GREEDY = {"model": setups.CHAT_MODEL, "temperature": 0}
STORY = GREEDY | {"prompt": "Once upon a time", "max_tokens": 60}


def test_a_deadly_token_costs_vllm_two_engines_and_others_only_pauses(serve):
    worker = serve(*setups.vllm(), plugins=["deadly"])
    worker.armed()
    right = Stream(worker.url, STORY).finished().text()
    body = GREEDY | {"prompt": f"Ring {deadly.TEXT}", "max_tokens": 5}
    with worker.slowed():
        bystander = Stream(worker.url, STORY).after(3)
        culprit = Stream(worker.url, body)
        assert bystander.finished().text() == right
    assert worker.status()["suspects"]["waiting"] == 1 and not worker.status()["armed"]
    assert culprit.finished(setups.PATIENCE).error["code"] == 422
    assert Stream(worker.url, body).finished().status == 422
    assert Stream(worker.url, STORY).finished().text() == right
    assert [failover["cause"] for failover in worker.status()["last_failovers"]] == ["error"] * 2

    worker.armed()
    later = STORY | {"structured_outputs": {"regex": f"[a-z]{{40}}{deadly.TEXT}[a-z]+"}}
    stream = Stream(worker.url, later).finished()
    assert stream.error["code"] == 422 and len(stream.text()) >= 30
    wait_for(lambda: worker.status()["suspects"]["refused_bodies"] == 2)
    with request(f"{worker.url}/v1/models", timeout=setups.PATIENCE) as health:
        assert health.status == 200
    assert worker.status()["failovers"] == 4


def test_an_engine_that_can_no_longer_read_requests_is_replaced(serve):
    worker = serve(*setups.vllm(), plugins=["deadly"])
    worker.armed()
    right = Stream(worker.url, STORY).finished().text()
    Stream(worker.url, STORY | {"cache_salt": deadly.SALT})
    wait_for(lambda: worker.status()["failovers"] == 1, "a takeover")
    assert worker.last_failover()["cause"] == "error" and "cannot be read" in worker.log
    assert Stream(worker.url, STORY).finished().text() == right
