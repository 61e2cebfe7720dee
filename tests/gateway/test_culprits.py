"""Requests that kill engines, and what the others see of them."""

import json
import os
import re
import signal
import socket
from contextlib import contextmanager

import pytest

from tests.harness import Stream, answers, cli, holding, request, wait_for
from tests.keeper.test_joined import Pod
from tests.standin.model import expected

pytestmark = pytest.mark.slow
extended = pytest.mark.extended
CULPRIT = {"prompt": "!illegal", "max_tokens": 5, "user": "a secret"}


def suspects(worker):
    return worker.status()["suspects"]


def waiting(worker, count):
    wait_for(lambda: suspects(worker)["waiting"] == count, f"{count} suspects to wait")


def in_mid_answer(place, prompt="m", fault="!illegal"):
    return {"prompt": prompt, "max_tokens": 10**6, "fault": fault, "fault_at": place}


@contextmanager
def no_new_shadow(tmp_path):
    (tmp_path / "quirk").write_text("fail")
    yield
    (tmp_path / "quirk").unlink()


def in_one_step(worker, *bodies):
    """Streams that the scheduler first sees together."""
    scheduler, before = worker.engine("active")["device_pids"][0], worker.json("/state")["running"]
    os.kill(scheduler, signal.SIGSTOP)
    streams = []
    for body in bodies:
        streams.append(Stream(worker.url, body, headers={"X-Request-Id": f"r{len(streams)}"}))
        wait_for(lambda: worker.json("/state")["running"] == before + len(streams))
    os.kill(scheduler, signal.SIGCONT)
    return streams


def test_a_culprit_costs_two_engines_and_never_the_last(standin, tmp_path):
    worker = standin("--shadow-hold-timeout", 1)
    worker.armed()
    bystander = Stream(worker.url, {"prompt": "s", "max_tokens": 1200}).after(30)
    with no_new_shadow(tmp_path):
        *culprits, innocent = in_one_step(
            worker, CULPRIT, CULPRIT, {"prompt": "i", "max_tokens": 9}
        )
        waiting(worker, 3)
        culprits.append(Stream(worker.url, CULPRIT))
        waiting(worker, 4)
        bystander.after(len(bystander.events) + 300)  # for longer than the hold timeout
        assert worker.complete("new")["choices"][0]["text"] == expected("new", 8)
        assert answers(f"{worker.url}/health") and not innocent.events
        assert wait_for(lambda: worker.last_failover()["requests"])["suspected"] == 3
        assert worker.metrics()["shadow_engine_suspects_waiting"] == 4
    assert innocent.finished().text() == expected("i", 9)
    assert [culprit.finished().error["code"] for culprit in culprits] == [422] * 3
    assert Stream(worker.url, CULPRIT).finished().status == 422
    assert bystander.finished().text() == expected("s", 1200)
    assert worker.status()["failovers"] == 2

    counts, metrics = suspects(worker), worker.metrics()
    assert (counts["suspected"], counts["waiting"], counts["refused_bodies"]) == (4, 0, 1)
    assert 1 < counts["longest_wait_seconds"] < metrics["shadow_engine_suspect_wait_seconds_total"]
    assert metrics['shadow_engine_requests_failed_total{reason="poison"}'] == 4
    assert "killing an engine: 4" in cli("status", "--dir", worker.folder).stdout
    size = len(json.dumps({"stream": True, **CULPRIT}))
    found = rf"found to kill engines: POST '/v1/completions' \(id 'r1', .*{size} bytes, received 20"
    assert re.search(found, worker.log) and "a secret" not in worker.log

    worker.armed()
    assert cli("forget", "--dir", worker.folder).stdout == "Bodies forgotten: 1.\n"
    (tmp_path / "quirk!illegal").touch()  # the bug is gone
    assert Stream(worker.url, CULPRIT).finished().text() == expected("!illegal", 5)


def test_a_culprit_in_mid_answer_is_found_among_the_streams(worker):
    others = [Stream(worker.url, {"prompt": f"s{n}", "max_tokens": 150}).after(1) for n in range(3)]
    culprit = Stream(worker.url, in_mid_answer(20)).finished()
    assert culprit.error["code"] == 422 and expected("m", 20).startswith(culprit.text())
    for n, stream in enumerate(others):
        assert stream.finished().text() == expected(f"s{n}", 150)
    worker.wait_for_role("active")
    assert worker.status()["failovers"] == 3


def test_two_kills_in_a_row_make_no_suspect(worker, tmp_path):
    shadow = worker.engine("shadow")
    os.kill(worker.engine("active")["device_pids"][0], signal.SIGSTOP)
    stream = Stream(worker.url, {"prompt": "!prefill", "max_tokens": 3})  # no token for 4 s
    for _ in range(2):
        wait_for(lambda: worker.json("/state")["running"] == 1)
        if worker.engine("active")["id"] == shadow["id"]:
            (tmp_path / "quirk!prefill").touch()
        worker.kill()
    assert stream.finished().text() == expected("!prefill", 3)
    assert suspects(worker)["suspected"] == 0


def test_a_drain_gives_a_suspect_the_last_engine_once_nothing_else_needs_it(worker, tmp_path):
    with no_new_shadow(tmp_path):
        bystander = Stream(worker.url, {"prompt": "s", "max_tokens": 300}).after(3)
        suspect = Stream(worker.url, {"prompt": "!illegal once", "max_tokens": 1})
        waiting(worker, 1)
        assert worker.stop(signal.SIGTERM) == 0
    assert suspect.finished().text() == expected("!illegal once", 1)
    assert bystander.finished().done and bystander.ended < suspect.ended + 0.1


@extended
def test_a_stop_ends_the_wait_of_suspects(worker, tmp_path):
    with no_new_shadow(tmp_path):
        suspect = Stream(worker.url, CULPRIT)
        waiting(worker, 1)
        worker.stop(signal.SIGINT)
    assert suspect.finished().error["code"] == 503


@extended
def test_several_culprits_at_once_are_each_found(standin):
    worker = standin("--shadow-hang-timeout", 15)  # they are sent to a stopped scheduler
    worker.armed()
    culprits = [{"prompt": fault, "max_tokens": 5} for fault in ("!illegal", "!segfault", "!hang")]
    others = [{"prompt": f"s{n}", "max_tokens": 40} for n in range(3)]
    streams = in_one_step(worker, *culprits, in_mid_answer(10), *others)
    assert [stream.finished().error["code"] for stream in streams[:4]] == [422] * 4
    assert [s.finished().text() for s in streams[4:]] == [expected(f"s{n}", 40) for n in range(3)]


@extended
@pytest.mark.parametrize("streamed", [True, False])
def test_a_lone_culprit_in_mid_answer_costs_two_engines(worker, streamed):
    stream = Stream(worker.url, in_mid_answer(120) | {"stream": streamed})
    assert stream.finished().error["code"] == 422
    worker.armed()
    assert worker.status()["failovers"] == 2


@extended
def test_a_copy_that_is_behind_a_culprit_ends_with_it(worker):
    with holding() as held:
        body = in_mid_answer(1500) | held | {"held_at": 1400}
        first = Stream(worker.url, body).after(1400)
        second = Stream(worker.url, body).after(1)
    assert first.finished().error["code"] == second.finished().error["code"] == 422
    worker.armed()
    assert worker.status()["failovers"] == 3 and len(second.events) < 1400


@extended
def test_a_client_that_gives_up_and_asks_again_does_not_get_the_last_engine(worker, tmp_path):
    body = json.dumps({"stream": True, **CULPRIT})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    with no_new_shadow(tmp_path):
        with socket.create_connection(("127.0.0.1", worker.port)) as client:
            client.sendall((head + body).encode())
            waiting(worker, 1)
        waiting(worker, 0)
        again = Stream(worker.url, CULPRIT)
        waiting(worker, 1)
    assert again.finished().error["code"] == 422
    worker.armed()
    assert worker.status()["failovers"] == 2


@extended
def test_a_culprit_that_cannot_be_sent_again_is_known_when_its_client_retries(worker):
    url, body = f"{worker.url}/v1/completions", CULPRIT | {"acts": True}
    assert [request(url, body).status for _ in range(3)] == [502, 502, 422]
    worker.armed()
    assert worker.status()["failovers"] == 2


@extended
def test_eight_kills_end_a_request_with_503(worker):
    response = request(f"{worker.url}/v1/completions", {"prompt": "!crash", "max_tokens": 1})
    assert response.status == 503 and "8 engine deaths" in json.load(response)["error"]["message"]
    assert worker.complete("x")["choices"][0]["text"] == expected("x", 8)
    assert (worker.status()["failovers"], suspects(worker)["suspected"]) == (8, 0)


@extended
def test_a_joined_worker_holds_a_suspect_until_an_engine_joins(spawn, tmp_path):
    pod = Pod(spawn, tmp_path / "pod")
    for part in ("gms", "gateway", "engine", "engine"):
        pod.start(part)
    pod.armed()
    wait_for(lambda: pod.status()["gateway"] and answers(f"{pod.url}/health"))
    culprit = Stream(pod.url, CULPRIT)
    waiting(pod, 1)
    assert pod.complete("x")["choices"][0]["text"] == expected("x", 8)
    pod.start("engine")
    assert culprit.finished().error["code"] == 422
    assert pod.complete("x")["choices"][0]["text"] == expected("x", 8)


def test_an_engine_that_someone_stops_makes_no_suspect(standin):
    worker = standin("--shadow-hang-timeout", 2)
    os.kill(worker.armed()["device_pids"][0], signal.SIGSTOP)
    assert worker.complete("x")["choices"][0]["text"] == expected("x", 8)
    assert (worker.last_failover()["cause"], suspects(worker)["suspected"]) == ("hang", 0)
