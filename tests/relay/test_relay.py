"""The relay's own process, between announcers and a subscriber."""

import os
import random
import signal
import socket
import sys

import msgspec
import pytest

from shadow_core.base.folder import Folder
from shadow_core.base.settings import KvEvents, Listen, Options, Spec
from shadow_core.in_engine.announcer import Announcer
from shadow_core.protocol.control import Start
from shadow_core.protocol.kv_events import KEY_BYTES, Batch, Holdings, split_keys
from tests.harness import wait_for
from tests.relay.subscriber import TOPIC, Subscriber

CLEARED = {"type": "AllBlocksCleared"}
pack = msgspec.msgpack.encode


def stored(block):
    event = {"type": "BlockStored", "block_hashes": [block], "parent_block_hash": None}
    event |= {"token_ids": [block], "block_size": 1}
    return Batch(pack([0, [event]]), [(block.to_bytes(KEY_BYTES), pack(removal(block)))])


def removal(block):
    return {"type": "BlockRemoved", "block_hashes": [block]}


def removed(block):
    return Batch(pack([0, [removal(block)]]), [(block.to_bytes(KEY_BYTES), None)])


class Worker:
    def __init__(self, spawn, path):
        self._spawn, self._folder = spawn, Folder.create(path / "worker")
        self.subscriber = Subscriber()

    def start_relay(self):
        ports = self.subscriber.port, self.subscriber.replay_port
        endpoints = f"tcp://*:{ports[0]}", f"tcp://127.0.0.1:{ports[1]}"
        events = KvEvents([endpoints], TOPIC, 100_000, 10_000, CLEARED)
        spec = Spec([], Options(str(self._folder.path)), Listen(), kv_events=events)
        command = sys.executable, "-m", "shadow_core.relay.main"
        return self._spawn(*command, env=Start(spec).environment())

    def engine(self, longest_backlog=100_000):
        announcer = Announcer(self._folder, 0, longest_backlog)
        announcer.tell(stored(999))  # of its check
        announcer.begin()
        return announcer

    def hear(self, engine, blocks):
        self.subscriber.until(lambda heard: engine.catch_up() or heard.blocks.keys() == blocks)

    def connected(self):
        """An engine whose block 0 the subscriber has heard of."""
        engine = self.engine()
        self.subscriber.until(lambda heard: engine.tell(stored(0)) or heard.blocks)
        return engine


@pytest.fixture
def worker(spawn, tmp_path):
    return Worker(spawn, tmp_path)


def test_the_picture_stays_true_through_takeovers(worker):
    relay, chance, held = worker.start_relay(), random.Random(0), {0}
    engine = worker.connected()
    for _ in range(30):
        # A relay that is behind finds the words of several engines waiting.
        os.kill(relay.pid, chance.choice([signal.SIGSTOP, signal.SIGCONT]))
        for block in chance.choices(range(40), k=chance.randrange(20)):
            engine.tell((removed if block in held else stored)(block))
            held ^= {block}
        held = {block for block in held if chance.random() < 0.8}
        engine = worker.engine()
        engine.tell(stored(recomputed := chance.randrange(40)))
        held.add(recomputed)
        engine.tell(Holdings(b"".join(block.to_bytes(KEY_BYTES) for block in held)))
    os.kill(relay.pid, signal.SIGCONT)
    engine.tell(stored(100))
    worker.hear(engine, held | {100})
    heard = worker.subscriber.batches
    assert [*heard] == [*range(min(heard), max(heard) + 1)]
    assert worker.subscriber.replayed(min(heard)) == heard


def test_what_a_successor_has_beyond_the_announced_is_announced_before_its_own_news(worker):
    relay = worker.start_relay()
    worker.connected().tell(stored(1))
    os.kill(relay.pid, signal.SIGSTOP)
    engine, keys = worker.engine(), b"".join(block.to_bytes(KEY_BYTES) for block in (3, 1, 2))
    engine.reconcile(keys, lambda unknown: map(stored, map(int.from_bytes, split_keys(unknown))))
    engine.tell(stored(4))
    os.kill(relay.pid, signal.SIGCONT)
    worker.hear(engine, {1, 2, 3, 4})
    assert [*worker.subscriber.blocks] == [1, 3, 2, 4]


def test_after_its_own_death_the_numbers_go_on_and_all_is_cleared(worker):
    relay = worker.start_relay()
    engine = worker.connected()
    number = max(worker.subscriber.batches) + 1
    relay.stop()
    engine.tell(stored(1))
    worker.start_relay()

    def both_batches():
        engine.catch_up()
        batches = worker.subscriber.replayed(number)
        return len(batches) == 2 and batches.values()

    cleared, told = wait_for(both_batches)
    assert (msgspec.msgpack.decode(cleared)[1], told) == ([CLEARED], stored(1).payload)


def test_after_its_own_death_it_waits_for_subscribers_to_return(worker):
    relay = worker.start_relay()
    engine = worker.connected()
    for block in range(1, 6):  # it waits only so long, and a busy host can make them later
        relay.stop()
        relay = worker.start_relay()
        worker.subscriber.until(lambda heard, n=block: engine.tell(stored(n)) or n in heard.blocks)
        if worker.subscriber.kinds["AllBlocksCleared"]:
            break
    assert worker.subscriber.blocks.keys() == {block}
    assert worker.subscriber.kinds["AllBlocksCleared"] == 1


def test_an_engine_does_not_wait_for_it_or_grow_without_bound(worker):
    relay = worker.start_relay()
    worker.connected()
    os.kill(relay.pid, signal.SIGSTOP)
    engine = worker.engine(longest_backlog=50)
    for block in range(1, 5000):
        engine.tell(stored(block))
    os.kill(relay.pid, signal.SIGCONT)
    worker.subscriber.until(lambda heard: engine.catch_up() or 4999 in heard.blocks)
    assert len(worker.subscriber.blocks) <= 50


def test_a_port_that_is_taken_is_named(worker):
    with socket.create_server(("127.0.0.1", worker.subscriber.replay_port)):
        relay = worker.start_relay()
        assert relay.process.wait(30) == 2
    assert f":{worker.subscriber.replay_port}: Address already in use" in relay.log
