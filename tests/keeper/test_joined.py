"""Sidecars and engines that something else starts, and that share only a folder."""

import os
import signal
import socket
import subprocess

import psutil
import pytest

from tests.harness import (
    CLI,
    STANDIN,
    Load,
    Stream,
    View,
    answers,
    cli,
    delete,
    free_port,
    is_alive,
    wait_for,
)
from tests.standin.model import KEY, expected

pytestmark = pytest.mark.slow
CONTAINER = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
CONTAINER += ["--map-root-user"] * (os.geteuid() != 0)


class Pod(View):
    def __init__(self, spawn, folder, wrapper=()):
        super().__init__(folder, free_port())
        self.spawn = lambda *command: spawn(*wrapper, *command)

    def start(self, part, *flags):
        address = ["--host", "127.0.0.1", "--port", self.port]
        command = {
            "gms": [*CLI, "gms", "--dir", self.folder, "--device", "host"],
            "gateway": [*CLI, "gateway", "--dir", self.folder, *address],
            "relay": [*CLI, "relay", "--dir", self.folder],
            "engine": [*STANDIN, "--shadow-join", "--shadow-dir", self.folder, *address],
        }[part]
        return self.spawn(*command, *flags)

    def passes(self, check):
        return cli("check", check, "--dir", self.folder).returncode == 0


@pytest.fixture
def pod(spawn, tmp_path):
    return Pod(spawn, tmp_path / "pod")


def test_containers_started_at_once_take_over_from_each_other(spawn, tmp_path):
    if subprocess.run([*CONTAINER, "true"]).returncode:
        pytest.skip("this user cannot make PID namespaces")
    pod = Pod(spawn, tmp_path / "pod", CONTAINER)
    engines = [pod.start(part) for part in ("engine", "gateway", "engine", "gms")][::2]
    for _ in range(2):
        active = pod.armed()
        assert active["pid"] == 1
        wait_for(lambda: answers(f"{pod.url}/health") and pod.status()["gateway"])
        (victim,) = [engine for engine in engines if f"[{active['id']}]" in engine.log]
        keeper = psutil.Process(victim.pid).children()[0].pid
        inside = ["nsenter", "--target", str(keeper), "--all", *CLI, "check", "engine"]
        assert subprocess.run([*inside, "--dir", pod.folder]).returncode == 0
        assert not pod.passes("engine")  # none lives in our own container
        stream = Stream(pod.url, {"prompt": "s", "max_tokens": 150}).after(5)
        family = victim.family()
        os.kill(keeper, signal.SIGKILL)
        assert stream.finished().text() == expected("s", 150)
        assert pod.passes("ready")  # with no shadow, and then with one that is starting
        wait_for(lambda family=family: not any(map(is_alive, family)))
        engines.append(pod.start("engine"))
        assert pod.passes("ready")
    first, second = pod.status()["last_failovers"]
    assert first["cache"] == second["cache"] == "kept"


def test_parts_may_come_in_any_order_and_go_one_by_one(pod):
    first = pod.start("engine")
    pod.wait_for_role("starting")
    assert pod.passes("engine") and not any(map(pod.passes, ("ready", "gms", "gateway")))
    gms = pod.start("gms")
    wait_for(lambda: answers(f"{pod.url}/health"))  # on the engine's own port
    pod.start("engine")
    pod.armed()
    pod.start("gateway")  # takes that port over
    wait_for(lambda: pod.status()["gateway"])
    assert all(map(pod.passes, ("ready", "gms", "gateway")))

    gms.stop()
    pod.start("gms")
    stream = Stream(pod.url, {"prompt": "s", "max_tokens": 300}).after(5)
    assert first.stop(signal.SIGTERM) == 0
    assert stream.finished().text() == expected("s", 300)
    assert pod.last_failover()["cause"] == "stopped"

    other = pod.start("engine", "--model", "another")
    assert other.process.wait(30) == 2
    assert "model is 'standin', not 'another'" in other.log
    assert pod.start("gateway").process.wait(30) == 2


@pytest.mark.extended
def test_the_relay_publishes_where_the_engines_agree(pod):
    def events(port):
        return "--kv-events-config", f"tcp://127.0.0.1:{port}"

    def is_open(port):
        with socket.socket() as sock:
            return sock.connect_ex(("127.0.0.1", port)) == 0

    old, new = free_port(), free_port()
    pod.start("gms")
    first = pod.start("engine", *events(old))
    wait_for(lambda: "waiting for `shadow-engine relay`" in first.log)
    assert not pod.passes("ready")
    with socket.create_server(("127.0.0.1", old)):
        refused = pod.start("relay")
        assert refused.process.wait(30) == 2 and "Address already in use" in refused.log
    relay = pod.start("relay")
    wait_for(lambda: is_open(old) and pod.passes("ready"))
    assert pod.start("relay").process.wait(30) == 2
    for flags in ((), events(new)):
        other = pod.start("engine", *flags)
        assert other.process.wait(30) == 2 and "--kv-events-config differs" in other.log

    first.stop(signal.SIGTERM)
    pod.start("engine", *events(new))
    wait_for(lambda: is_open(new) and not is_open(old))
    assert relay.stop(signal.SIGTERM) == 0 and not is_open(new)


def test_with_no_gateway_engines_can_share_one_port(pod):
    for part in ("gms", "engine", "engine"):
        pod.start(part)
    pod.armed()
    wait_for(lambda: answers(f"{pod.url}/health"))
    stream = Stream(pod.url, {"prompt": "s", "max_tokens": 10**6}).after(5)
    pod.kill()
    assert stream.finished().error
    wait_for(lambda: answers(f"{pod.url}/health"))
    stranger = pod.spawn(
        *STANDIN, "--shadow-join", "--shadow-dir", f"{pod.folder}2", "--port", pod.port
    )
    assert stranger.process.wait(30) == 2 and "cannot listen" in stranger.log


def test_deleting_the_engines_folder_elects_no_second_leader(pod):
    for part in ("gms", "gateway", "engine"):
        pod.start(part)
    active = pod.wait_for_role("active")["id"]
    delete(pod.folder / "engines")
    pod.start("engine")
    assert pod.armed()["id"] == active
    assert [engine["role"] for engine in pod.status()["engines"]] == ["active", "shadow"]
    stream = Stream(pod.url, {"prompt": "s", "max_tokens": 100}).after(5)
    pod.kill()
    assert stream.finished().text() == expected("s", 100)


def test_a_joined_gateway_drains(pod):
    _, gateway, _ = (pod.start(part) for part in ("gms", "gateway", "engine"))
    wait_for(lambda: pod.status()["gateway"] and answers(f"{pod.url}/health"))
    stream = Stream(pod.url, {"prompt": "s", "max_tokens": 600}).after(5)
    gateway.process.terminate()
    wait_for(lambda: not answers(f"{pod.url}/health"))
    assert not pod.passes("ready")
    assert stream.finished().text() == expected("s", 600) and gateway.process.wait(30) == 0


@pytest.mark.extended
@pytest.mark.parametrize(("flags", "cache"), [(["--step", 0.003], "kept"), (["--key", 7], "cold")])
def test_engines_can_be_given_a_new_command_one_at_a_time(pod, flags, cache):
    _, _, first = (pod.start(part) for part in ("gms", "gateway", "engine"))
    pod.wait_for_role("active")
    second = pod.start("engine")
    pod.armed()
    before, key = pod.status()["gms"][0]["bytes"], 7 if "--key" in flags else KEY
    assert "--shadow-edition" in cli("reload", "--dir", pod.folder).stderr
    with Load(pod.url) as load:
        for old in (second, first):
            assert old.stop(signal.SIGTERM) == 0
            pod.start("engine", "--shadow-edition", "v2.0", *flags)
            pod.armed()
            load.for_a_while()
    for stream in load.streams:
        assert stream.text() in [expected(stream.prompt, 30, key=k) for k in (KEY, key)]
    assert pod.last_failover()["cache"] == cache
    assert pod.complete("s")["choices"][0]["text"] == expected("s", 8, key=key)
    assert [engine["edition"] for engine in pod.status()["engines"]] == ["v2.0"] * 2
    wait_for(lambda: pod.status()["gms"][0]["bytes"] == before)
