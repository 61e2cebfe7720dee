"""A stop or a switchover takes nothing from the requests that are open."""

import json
import os
import signal
import subprocess

import pytest

from tests.harness import (
    CLI,
    ROOT,
    Load,
    Stream,
    answers,
    cli,
    holding,
    lines_of,
    request,
    wait_for,
)
from tests.standin.model import expected

pytestmark = pytest.mark.slow
ENDLESS = 10**6


def begin_to_drain(worker):
    worker.process.terminate()
    wait_for(lambda: not answers(f"{worker.url}/health"), "the worker to be unready")


def test_busy_clients_do_not_keep_a_worker_from_stopping(worker):
    with Load(worker.url, clients=8, max_tokens=100) as load:
        load.for_a_while()
        with holding() as held:
            longest = Stream(worker.url, {"prompt": "s", "max_tokens": 600} | held).after(1)
            begin_to_drain(worker)
            assert cli("check", "ready", "--dir", worker.folder).returncode == 1
        assert worker.process.wait(20) == 0
    assert longest.finished().text() == expected("s", 600)
    for stream in load.streams:
        assert stream.status in (200, 503, None)
        assert stream.status != 200 or stream.text() == expected(stream.prompt, 100)
    assert any(stream.status == 503 for stream in load.streams)


@pytest.mark.extended
def test_a_client_that_is_far_behind_gets_every_byte(standin):
    worker = standin("--step", 0)
    worker.armed()
    body = {"prompt": "s", "max_tokens": 30_000, "stream": True}
    response = request(f"{worker.url}/v1/completions", body)
    Stream(worker.url, body).finished()  # by now the engine has made the first one's tokens too
    begin_to_drain(worker)
    *lines, last = filter(None, lines_of(response))
    text = "".join(json.loads(line[6:])["choices"][0]["text"] for line in lines)
    assert (text, last) == (expected("s", 30_000), b"data: [DONE]")
    assert worker.process.wait(20) == 0


@pytest.mark.parametrize("first", ["death", "stop"])
def test_a_death_and_a_stop_together_cut_nothing(worker, first):
    victim = worker.engine("active")["device_pids"][0]
    with holding() as held:
        stream = Stream(worker.url, {"prompt": "s", "max_tokens": 400} | held).after(3)
        if first == "stop":
            begin_to_drain(worker)
        os.kill(victim, signal.SIGKILL)
        if first == "death":
            worker.process.terminate()
    assert stream.finished().text() == expected("s", 400) and worker.process.wait(20) == 0


@pytest.mark.parametrize("how", ["time is up", "interrupt", "second signal"])
def test_a_drain_that_is_cut_short_ends_streams_with_an_error(standin, how):
    worker = standin("--shutdown-timeout", 1 if how == "time is up" else 300)
    worker.armed()
    stream = Stream(worker.url, {"prompt": "s", "max_tokens": ENDLESS}).after(3)
    if how == "second signal":
        begin_to_drain(worker)
    assert worker.stop(signal.SIGINT if how == "interrupt" else signal.SIGTERM, timeout=20) == 0
    assert "stopping" in stream.finished().error["message"]


@pytest.mark.extended
def test_the_engines_own_timeout_may_be_longer_than_ours(standin):
    worker = standin("--shutdown-timeout", 300, "--step", 0.1)
    worker.armed()
    stream = Stream(worker.url, {"prompt": "s", "max_tokens": 450}).after(3)
    assert worker.stop(signal.SIGTERM, timeout=120) == 0
    assert stream.finished().text() == expected("s", 450)


def test_a_switchover_that_waits_holds_up_nobody(worker):
    fragile = Stream(worker.url, {"max_tokens": ENDLESS}, "/v1/responses").after(3)
    command = [*CLI, "switchover", "--dir", worker.folder, "--timeout", "2"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as waiting:
        while waiting.poll() is None:
            assert worker.complete("x")["choices"][0]["text"] == expected("x", 8)
        assert waiting.returncode and "--force" in waiting.stderr.read()
    assert worker.metrics()["shadow_engine_requests_held_total"] == 0
    assert fragile.is_alive() and worker.status()["failovers"] == 0

    continued = Stream(worker.url, {"prompt": "s", "max_tokens": 400}).after(3)
    assert cli("switchover", "--dir", worker.folder, "--force").returncode == 0
    assert fragile.finished().error and continued.finished().text() == expected("s", 400)
