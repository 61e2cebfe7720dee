"""A worker on two hosts, which share no folder, and meet through a relay."""

import os
import signal
import socket

import pytest

from tests.harness import (
    Stream,
    answers,
    cli,
    free_port,
    holding,
    is_alive,
    refusal,
    request,
    wait_for,
)
from tests.standin.model import expected
from tests.tcp_relay import Relay

pytestmark = pytest.mark.slow
extended = pytest.mark.extended

KEY = "the secret of these two hosts"
PROMPT = "a prompt that is cached"
PATIENCE = 4


class Hosts:
    def __init__(self, standin, nodes=2):
        self._standin, self._nodes, self.port = standin, nodes, free_port()
        self.relay = Relay(self.port)

    def start(self, rank, *flags, key=KEY):
        port = self.relay.port if rank else self.port
        layout = "--nnodes", self._nodes, "--node-rank", rank, "--master-port", port
        return self._standin(*layout, *flags, env={"SHADOW_PEER_KEY": key}, patience=90)

    def up(self, *flags):
        """A follower is patient, so that only the head's word ends an engine's part there."""
        self.follower = self.start(1, "--shadow-hang-timeout", 600, key=f" {KEY}\r\n")
        self.head = self.start(0, *flags)
        self.head.armed()
        self.head.complete(PROMPT)
        return self.head

    def part(self, role="active"):
        """`status` leaves out a follower that is slow to answer."""
        return wait_for(lambda: self.head.engine(role)["hosts"], "the follower's answer")[0]

    def through(self, fault):
        """Returns the failover, once a stream has come whole through it."""
        old, part = self.head.armed(), self.part()
        with holding() as held:
            stream = Stream(self.head.url, {"prompt": "s", "max_tokens": 200} | held).after(3)
            fault(part)
            self.head.wait_for_role("active", other_than=old["id"])
        assert stream.finished().text() == expected("s", 200)
        wait_for(lambda: not any(map(is_alive, old["pids"] + part["pids"])))
        assert self.head.complete(PROMPT)["usage"]["cached_tokens"] == 20
        return self.head.last_failover()


@pytest.fixture
def hosts(standin, tmp_path):
    yield (hosts := Hosts(standin))
    hosts.relay.close()
    assert not (tmp_path / "quirk.foul").exists(), "two engines wrote one follower's pages"


def test_a_death_on_either_host_is_a_takeover_and_either_shows_the_whole(hosts):
    head = hosts.up()
    failover = hosts.through(lambda part: os.kill(part["device_pids"][0], signal.SIGKILL))
    assert failover["cause"] == "killed" and failover["reason"].startswith("on host 1, process")
    assert hosts.through(lambda _: head.kill())["cache"] == "kept"

    head.armed()
    here, there = head.status(), hosts.follower.status()
    assert here["engines"] == there["engines"] and there["failovers"] == 2
    (host,) = there["hosts"]
    assert (host["host"], host["connected"]) == (1, True) and host["gms"][0]["bytes"]
    parts = [pid for engine in there["engines"] for pid in engine["hosts"][0]["pids"]]
    assert sorted(hosts.follower.family()) == sorted(
        [*parts, host["gms"][0]["pid"], hosts.follower.pid]
    )
    assert answers(f"{hosts.follower.url}/health")
    assert cli("check", "ready", "--dir", hosts.follower.folder).returncode == 0
    assert "follower" in cli("switchover", "--dir", hosts.follower.folder).stderr
    assert "several hosts" in cli("reload", "--dir", head.folder).stderr


@pytest.mark.parametrize(
    "deaf",
    [{"up", "down"}, *(pytest.param({way}, marks=extended) for way in ("up", "down"))],
    ids=str,
)
def test_a_part_that_cannot_be_reached_is_ended_before_its_successor_writes(hosts, deaf):
    if deaf == {"down"}:  # only the follower can notice that
        hosts.follower = hosts.start(1, "--shadow-hang-timeout", PATIENCE)
        hosts.head = hosts.start(0)
        hosts.head.armed()
        hosts.head.complete(PROMPT)
    else:
        hosts.up("--shadow-hang-timeout", PATIENCE)
    failover = hosts.through(lambda part: hosts.relay.line_of(part["pid"]).deaf.update(deaf))
    assert failover["cache"] == "kept"
    wait_for(lambda: "nothing came for 4 s" in hosts.head.log + hosts.follower.log)


@extended
def test_a_slow_connection_only_makes_a_takeover_slow(hosts):
    hosts.relay.delay = 0.3
    head = hosts.up()
    assert hosts.through(lambda _: head.kill())["phases_ms"]["fence"] > 600


@extended
@pytest.mark.parametrize(
    ("fault", "cause"), [("!illegal", "error"), ("!segfault", "killed"), ("!hang", "hang")]
)
def test_a_fault_of_the_followers_rank(hosts, tmp_path, fault, cause):
    hosts.up()

    def cause_it(_):
        wait_for(lambda: hosts.head.metrics()["shadow_engine_standbys"])
        (tmp_path / "draft").write_text(fault)
        (tmp_path / "draft").rename(tmp_path / "quirk.rank")

    assert hosts.through(cause_it)["cause"] == cause


@extended
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("index", [0, 1], ids=["deputy", "rank"])
def test_a_signal_to_any_process_of_the_follower(hosts, number, index):
    hosts.follower = hosts.start(1, "--shadow-hang-timeout", PATIENCE)
    hosts.head = hosts.start(0, "--shadow-hang-timeout", PATIENCE)
    hosts.head.armed()
    hosts.head.complete(PROMPT)
    hosts.through(lambda part: os.kill(part["pids"][index], number))
    assert not hosts.head.status()["suspects"]["suspected"]


@extended
def test_the_pages_outlast_a_lost_network(hosts):
    head = hosts.up("--shadow-hang-timeout", PATIENCE)
    stream = Stream(head.url, {"prompt": "s", "max_tokens": 2000}).after(3)
    hosts.relay.deaf = {"up", "down"}
    wait_for(lambda: not (s := head.status())["engines"] and not s["hosts"][0]["connected"])
    hosts.relay.deaf = set()
    for line in hosts.relay.lines:
        line.cut()
    assert stream.finished().text() == expected("s", 2000)
    assert head.complete(PROMPT)["usage"]["cached_tokens"] == 20 and head.armed()


def test_a_host_that_is_gone_takes_both_engines_until_it_returns(hosts):
    head = hosts.up()
    stream = Stream(head.url, {"prompt": "s", "max_tokens": 200}).after(3)
    hosts.follower.stop()
    wait_for(lambda: not head.status()["engines"])
    assert "MISSING" in cli("status", "--dir", head.folder).stdout and "host 1 is gone" in head.log
    hosts.start(1)
    assert stream.finished().text() == expected("s", 200)
    assert head.complete(PROMPT)["usage"]["cached_tokens"] == 0


@extended
def test_a_follower_outlasts_a_drain_and_serves_the_next_head(hosts):
    head = hosts.up()
    head.stop()
    wait_for(lambda: hosts.follower.status()["hosts"][0]["connected"] is False)
    (head := hosts.start(0)).armed()
    stream = Stream(head.url, {"prompt": "s", "max_tokens": 600}).after(3)
    hosts.follower.process.terminate()
    assert head.stop(signal.SIGTERM) == 0 and stream.finished().text() == expected("s", 600)
    assert hosts.follower.process.wait(30) == 0


def test_a_peer_without_the_key_can_do_nothing(hosts):
    assert "SHADOW_PEER_KEY" in refusal(hosts.start(0, key=" "))
    head, stranger = hosts.start(0), hosts.start(1, key="the secret of some other worker")
    wait_for(lambda: "does not accept this host's SHADOW_PEER_KEY" in stranger.log)
    assert not head.status()["engines"] and request(f"{stranger.url}/health").status == 503
    stranger.stop()

    follower = hosts.start(1)
    wait_for(lambda: head.status()["hosts"][0]["connected"])
    overheard = wait_for(
        lambda: b"enlist" in (sent := hosts.relay.line_of(follower.pid).sent_up) and sent
    )
    follower.stop()
    wait_for(lambda: not head.status()["hosts"][0]["connected"])
    for data in (overheard, b"GET / HTTP/1.1\r\n" * 10):
        with socket.create_connection(("127.0.0.1", hosts.port), timeout=30) as peer:
            peer.sendall(data)
            assert len(peer.makefile("rb").read()) == 32  # its challenge, and nothing signed
    assert head.log.count("has joined") == 1


@extended
def test_a_rank_that_does_not_fit_or_is_taken_is_refused(hosts):
    hosts.up()
    assert "no follower's place" in refusal(hosts.start(1, "--nnodes", 3))
    assert "do not fit in 2" in refusal(hosts.start(2))
    twin = hosts.start(1)
    wait_for(lambda: "another host has rank 1" in twin.log)
    assert hosts.head.status()["failovers"] == 0 and twin.family() == [twin.pid]
