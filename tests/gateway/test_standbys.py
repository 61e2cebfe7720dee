"""The shadow follows each answer beforehand, and no client depends on that."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cuts import ask_directly
from tests.harness import Load, Stream, cli, request, wait_for
from tests.standin.model import expected

pytestmark = pytest.mark.slow
ENDLESS = {"prompt": "s", "max_tokens": 10**6, "stream": True}


def state_of(worker, engine):
    return json.loads(ask_directly(worker, engine, "/state").body)


def test_a_new_shadow_catches_up_and_follows(worker):
    stream = Stream(worker.url, {"prompt": "s", "max_tokens": 2500, "merge": False})
    for _ in range(2):
        shadow = worker.wait_for_role("shadow")
        so_far = len(stream.events) + 100
        wait_for(lambda s=shadow, n=so_far: state_of(worker, s)["followed"] > n)
        assert state_of(worker, shadow)["running"] == 0
        assert worker.metrics()["shadow_engine_standbys"] == 1
        worker.kill()
    assert stream.finished().text() == expected("s", 2500)
    assert len({(event["id"], event["created"]) for event in stream.events}) == 1


@pytest.mark.parametrize(
    "command", ["switchover", pytest.param("reload", marks=pytest.mark.extended)]
)
def test_a_planned_takeover_waits_until_the_shadow_has_caught_up(worker, tmp_path, command):
    def roles():
        return [(each["role"], each["edition"] != edition) for each in worker.status()["engines"]]

    (brake := tmp_path / "brake").touch()
    body = {"prompt": "s", "max_tokens": 10**6, "stream": True, "no_replay_while": str(brake)}
    with request(f"{worker.url}/v1/completions", body) as response, ThreadPoolExecutor() as pool:
        response.readline()
        worker.kill()
        active, edition = (worker.armed()[key] for key in ("id", "edition"))
        assert "still replaying" in cli("status", "--dir", worker.folder).stdout
        handing_over = pool.submit(cli, command, "--dir", worker.folder)
        if command == "reload":
            wait_for(lambda: ("shadow", True) in roles())
        worker.complete("time goes by", 400)
        assert worker.engine("active")["id"] == active and not worker.status()["caught_up"]
        brake.unlink()
        assert handing_over.result().returncode == 0
        wait_for(lambda: worker.status()["caught_up"])
        assert wait_for(lambda: worker.last_failover()["requests"])["continued"] == 1


def test_a_standby_ends_with_its_request(worker):
    shadow = worker.engine("shadow")
    idle = state_of(worker, shadow)["tasks"]
    with Load(worker.url, clients=8) as load:
        leaving = [request(f"{worker.url}/v1/completions", ENDLESS) for _ in range(8)]
        worker.complete("not streamed", 200)
        load.for_a_while(40)
        assert state_of(worker, shadow)["tasks"] > idle + 8
        for response in leaving:
            response.close()
    wait_for(lambda: state_of(worker, shadow)["tasks"] == idle)
    assert worker.metrics()["shadow_engine_standbys"] == 0 and "Traceback" not in worker.log


@pytest.mark.parametrize(
    "number", [signal.SIGSTOP, pytest.param(signal.SIGKILL, marks=pytest.mark.extended)]
)
def test_the_active_engine_never_waits_for_its_shadow(standin, number):
    worker = standin("--shadow-hang-timeout", 600)
    worker.armed()
    server = worker.engine("shadow")["pids"][1]
    across = Stream(worker.url, {"prompt": "s", "max_tokens": 1500}).after(30)
    os.kill(server, number)
    with Load(worker.url, max_tokens=50, padding="x" * (1 << 20)) as load:  # it fills the tunnel
        load.for_a_while()
        late = Stream(worker.url, {"prompt": "t", "max_tokens": 1500, "padding": "x" * (8 << 20)})
        late.after(30)
    assert all(stream.text() == expected(stream.prompt, 50) for stream in load.streams)
    worker.armed()
    os.kill(worker.engine("active")["device_pids"][0], signal.SIGKILL)
    if number == signal.SIGSTOP:
        os.kill(server, signal.SIGCONT)
    assert across.finished().text() == expected("s", 1500)
    assert late.finished().text() == expected("t", 1500)


def test_a_request_whose_standby_was_refused_is_continued_all_the_same(worker):
    worker.json("/load", {"name": "tuned"})  # the shadow gets it only as it takes over
    stream = Stream(worker.url, {"prompt": "s", "max_tokens": 300, "adapter": "tuned"}).after(60)
    wait_for(lambda: worker.metrics()["shadow_engine_standbys"] == 0)
    worker.kill()
    assert stream.finished().text() == expected("s", 300)
