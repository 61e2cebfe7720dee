"""The memory service's protocol, against the real process."""

import ctypes
import itertools
import json
import mmap
import os
import selectors
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shadow_core.base.errors import OutOfMemory
from shadow_core.base.folder import Folder
from shadow_core.in_engine.memory.kv import KvMemory
from shadow_core.in_engine.memory.lease import Lease
from shadow_core.pages.backend import PAGE
from shadow_core.pages.devices import open_backend
from shadow_core.pages.host import HostBackend
from shadow_core.protocol import records
from shadow_core.protocol.gms import Allocate, Commit, Fetch, GetGmsStatus, Open
from shadow_core.protocol.records import VERSION, Answer
from shadow_core.protocol.transport import Channel
from tests.harness import CLI, wait_for

MODEL = {"model": "a"}
OPEN = {"op": "open", "protocol": VERSION, "device": "host", "set": "s", "fingerprint": MODEL}
reusing_gms = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


class Gms:
    def __init__(self, spawn, path):
        self.spawn, self.folder = spawn, Folder.create(path)
        self.start()

    def start(self):
        self.process = self.spawn(*CLI, "gms", "--dir", self.folder.path, "--device", "host")
        wait_for(lambda: "serves host" in self.process.log)

    def connect(self):
        return Channel.connect(self.folder.socket("gms-host"))

    def held(self):
        with self.connect() as channel:
            return channel.call(GetGmsStatus())[0].bytes

    def lease(self, name="s"):
        return Lease(self.folder, "host", name, MODEL)


@pytest.fixture
def gms(spawn, tmp_path):
    return Gms(spawn, tmp_path / (" a long name" * 12))


def test_readers_get_the_writers_pages_through_a_restart(gms):
    writer = gms.lease()
    for number in range(450):  # more than one message carries
        os.write(writer.allocate(f"p{number}", PAGE), b"%d" % number)
    writer.free("p0")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(gms.lease)
        writer.commit({"size": 7})
    gms.process.stop(signal.SIGKILL)
    gms.start()
    for reader in (waiting.result(), gms.lease()):  # the second must not become a writer
        assert (reader.facts, reader.generation) == ({"size": 7}, writer.generation)
        assert len(reader.pages) == 449
        assert mmap.mmap(reader.pages["p449"].fd, PAGE)[:3] == b"449"
    assert gms.held() == 449 * PAGE


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"fingerprint": {"model": "b"}}, "model is 'a', not 'b'"),
        ({"device": "GPU-1"}, "serves host, not 'GPU-1'"),
        ({"protocol": 99}, f"speaks protocol {VERSION}, not 99"),
        ({"set": "../x"}, "names are"),
    ],
)
def test_a_stranger_is_refused_by_name(gms, change, said):
    gms.lease().commit({})
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as raw:
        raw.connect(gms.folder.socket("gms-host"))
        raw.send(json.dumps(OPEN | change).encode())
        assert said in records.decode(raw.recv(1 << 17), Answer).error


def test_a_second_gms_or_an_unknown_gpu_is_refused(gms, spawn):
    for device, said in [("host", "already running"), ("GPU-0", "not among the visible GPUs")]:
        second = spawn(*CLI, "gms", "--dir", gms.folder.path, "--device", device)
        assert second.process.wait(30) == 2 and said in second.log
    assert gms.held() == 0


def test_too_little_memory_is_reported_in_bytes(gms):
    memory = KvMemory(open_backend("host"), gms.lease())
    memory.take(size := psutil.virtual_memory().total // PAGE * PAGE)
    said = rf"{size} bytes \(.*\) needed, \d+ bytes \(.*\) free"
    with pytest.raises(OutOfMemory, match=said):
        memory.park(shared=True)
    with pytest.raises(OutOfMemory, match=said):
        memory.wipe(deadline=0.05)


def test_parking_and_waking_again_keep_the_addresses(gms):
    memory = KvMemory(open_backend("host"), lease := gms.lease())
    address = memory.take(3 * PAGE - 1)
    for _ in range(3):
        memory.park(shared=True)
        memory.wipe()
    with open("/proc/self/mem", "r+b", buffering=0) as mem:
        os.pwrite(mem.fileno(), b"x", address + 2 * PAGE)
    assert os.pread(lease.pages["kv0"].fd, 1, 2 * PAGE) == b"x"
    assert gms.held() == 3 * PAGE


@pytest.mark.parametrize("pages", [1, 32, 127, 128, 254, 352])
def test_layers_do_not_overwrite_each_others_first_tokens_on_scratch(gms, pages):
    memory = KvMemory(open_backend("host"), gms.lease())
    starts = [ctypes.c_int.from_address(memory.take(pages * PAGE - 5)) for _ in range(72)]
    for number, start in enumerate(starts):
        start.value = number
    assert [start.value for start in starts] == list(range(72))
    memory.park(shared=False)


def test_a_wake_waits_for_memory_that_is_slow_to_come_back(gms):
    class Freeing(HostBackend):
        refusals = 0

        def create(self, size):
            self.refusals -= 1
            if self.refusals >= 0:
                raise OutOfMemory("not yet")
            return super().create(size)

    memory = KvMemory(backend := Freeing(), gms.lease())
    word = ctypes.c_int.from_address(memory.take(PAGE))
    word.value = 7
    memory.park(shared=False)
    backend.refusals = 20
    memory.wipe()
    assert (backend.refusals, word.value) == (-1, 0)


values = (
    st.none() | st.booleans() | st.integers() | st.sampled_from(["p", PAGE, {}, {"p": PAGE}, []])
)
keys = st.sampled_from(["page", "size", "pages", "facts", "start", "set", "generation", "host"])
operations = st.sampled_from(["open", "allocate", "free", "restore", "fetch", None, 3])
messages = st.builds(
    lambda op, rest: {"op": op, "protocol": VERSION} | rest,
    operations,
    st.dictionaries(keys, values),
)


def test_no_message_harms_it(gms):
    good = gms.lease("good")
    good.allocate("p", PAGE)
    good.commit({})
    descriptors = psutil.Process(gms.process.pid).num_fds

    before = descriptors()

    @reusing_gms
    @given(st.sampled_from([None, "good", "new"]), st.lists(messages | st.binary(), max_size=6))
    def check(opened, sent):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as raw:
            raw.connect(gms.folder.socket("gms-host"))
            for message in [OPEN | {"set": opened}, *sent, b"[" * 100_000]:
                data = message if isinstance(message, bytes) else json.dumps(message).encode()
                socket.send_fds(raw, [data], [good.pages["p"].fd])
                if not raw.recv(1 << 17):
                    break
        wait_for(lambda: gms.held() == PAGE)

    check()
    wait_for(lambda: descriptors() <= before)
    assert "Traceback" not in gms.process.log


def answered(channels, timeout):
    with selectors.PollSelector() as selector:
        for channel in channels:
            selector.register(channel, selectors.EVENT_READ)
        return [key.fileobj for key, _ in selector.select(timeout)]


def test_one_writer_at_a_time_and_nothing_uncommitted_is_seen(gms):
    names = itertools.count()

    @settings(reusing_gms, max_examples=25)
    @given(st.lists(st.sampled_from(["open", "open", "allocate", "commit", "leave"]), max_size=10))
    def check(actions):
        request, waiting = Open("host", f"s{next(names)}", MODEL), []
        writer, pages, committed = None, 0, None
        for action in actions:
            if action == "open":
                waiting.append(gms.connect())
                waiting[-1].send(request)
            elif writer and action == "allocate":
                os.close(writer.call(Allocate(f"p{pages}", PAGE))[1][0])
                pages += 1
            elif writer:
                if action == "commit":
                    writer.call(Commit(committed := {"pages": pages}))
                writer.close()
                writer, pages = None, 0
            while waiting and not writer:
                ready = answered(waiting, 10)[0]
                waiting.remove(ready)
                assert request.result(ready.receive(Answer)[0]).facts == committed
                if committed is None:
                    writer = ready
                else:
                    with ready:
                        _, fds = ready.call(Fetch(0))
                    assert len([os.close(fd) for fd in fds]) == committed["pages"]
            assert not answered(waiting, 0)
        for channel in filter(None, [*waiting, writer]):
            channel.close()

    check()
