"""Trouble with our own files, logs, descriptors or clock ends no engine and stops no takeover."""

import os
import signal
import subprocess
import time
from contextlib import suppress

import pytest

from tests.harness import (
    STANDIN,
    Stream,
    View,
    answers,
    delete,
    free_port,
    is_alive,
    request,
    wait_for,
    without_descriptors,
)
from tests.standin.model import expected

pytestmark = pytest.mark.slow
PROMPT = "a prompt that fills several blocks"


def streams_survive_a_kill(worker, active):
    """It asks nothing of the worker's folder."""
    worker.complete(PROMPT)
    streams = [Stream(worker.url, {"prompt": "s", "max_tokens": 150}).after(3) for _ in range(8)]
    os.kill(active["device_pids"][0], signal.SIGKILL)
    assert [stream.finished(30).text() for stream in streams] == [expected("s", 150)] * 8
    assert worker.complete(PROMPT)["usage"]["cached_tokens"] == 32


def keeps_serving(worker, active, seconds):
    stream = Stream(worker.url, {"prompt": "s", "max_tokens": int(seconds * 200)})
    assert stream.finished().done and all(map(is_alive, active["pids"]))


def test_a_full_file_system(standin, started, tmp_path):
    (small := tmp_path / "small").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", small]).returncode:
        pytest.skip("this user cannot mount a file system")
    try:
        worker = standin(folder=small / "worker")
        active = worker.armed()
        with suppress(OSError):
            (small / "filler").write_bytes(bytes(1 << 20))
        worker.json("/load", {"name": "a"})
        streams_survive_a_kill(worker, active)
        assert worker.json("/state")["adapters"] == ["a"]
        (small / "filler").unlink()
        worker.armed()
    finally:
        subprocess.run(["umount", "--lazy", small], check=True)


@pytest.mark.parametrize(
    "pattern",
    ["*", *(pytest.param(p, marks=pytest.mark.extended) for p in ("history.json", "engines/*/*"))],
)
def test_deleted_files(worker, pattern):
    worker.json("/load", {"name": "a"})
    active = worker.armed()
    for path in list(worker.folder.glob(pattern)):
        delete(path)
    streams_survive_a_kill(worker, active)
    assert worker.json("/state")["adapters"] == ["a"]
    assert worker.armed()["id"] == "engine-2"


def test_deleted_locks_elect_no_second_engine(worker):
    active, shadow = worker.engine("active")["id"], worker.engine("shadow")
    for path in worker.folder.iterdir():
        if path.is_file():
            path.unlink()
    os.kill(shadow["pid"], signal.SIGKILL)
    worker.wait_for_role("shadow", other_than=shadow["id"])
    assert [e["id"] for e in worker.status()["engines"] if e["role"] == "active"] == [active]
    worker.kill()
    assert answers(f"{worker.url}/health")


def test_a_deleted_folder(worker):
    active = worker.armed()
    delete(worker.folder)
    keeps_serving(worker, active, 1.5)
    streams_survive_a_kill(worker, active)
    wait_for(lambda: "was deleted, so the worker needs a restart" in worker.log)
    assert answers(f"{worker.url}/health") and worker.stop(signal.SIGTERM) == 0


def test_output_that_nobody_reads(spawn, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    unread = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    worker = View(tmp_path / "worker", free_port())
    flags = ["--port", worker.port, "--shadow-engine", "--shadow-dir", worker.folder]
    flags += ["--shadow-hang-timeout", 2]
    spawn("sh", "-c", 'exec "$@" >"$0" 2>&1', pipe, *STANDIN, *flags)
    active = worker.armed()
    worker.json("/print", {"line": "x" * 999 + "\n", "count": 20_000})
    streams_survive_a_kill(worker, active)
    active, said = worker.armed(), bytearray()

    def has_been_read():
        with suppress(BlockingIOError):
            while True:
                said.extend(os.read(unread, 1 << 20))
        return b"took over from engine-1" in said

    wait_for(has_been_read)
    keeps_serving(worker, active, 1)
    assert worker.status()["failovers"] == 1


def test_a_gateway_that_ran_out_of_descriptors(worker):
    shadow = worker.engine("shadow")
    with without_descriptors(worker.status()["gateway"]["pid"]):
        os.kill(shadow["pid"], signal.SIGKILL)
        worker.wait_for_role("shadow", other_than=shadow["id"])
    wait_for(lambda: worker.metrics()["shadow_engine_armed"])
    streams_survive_a_kill(worker, worker.armed())


def test_a_takeover_needs_no_new_descriptor(worker):
    active, status = worker.armed(), worker.status()
    wait_for(lambda: worker.metrics()["shadow_engine_armed"])
    # It goes on for long enough that the new engine does all that follows a takeover, too.
    stream = Stream(worker.url, {"prompt": "s", "max_tokens": 600}).after(3)
    with (
        without_descriptors(status["gateway"]["pid"]),
        without_descriptors(worker.engine("shadow")["pid"]),
        without_descriptors(active["pid"]),
        without_descriptors(worker.pid),
    ):
        stream.after(150)
        os.kill(active["device_pids"][0], signal.SIGKILL)
        assert stream.finished(60).text() == expected("s", 600)
    assert worker.armed()["id"] == "engine-2" and worker.status()["failovers"] == 1


def test_a_shadow_that_cannot_be_started_for_now(worker):
    active, shadow = worker.armed(), worker.engine("shadow")
    with without_descriptors(worker.pid):
        os.kill(shadow["pid"], signal.SIGKILL)
        wait_for(lambda: "cannot start an engine" in worker.log)
        keeps_serving(worker, active, 0.5)
    assert worker.armed()["id"] == active["id"]


@pytest.mark.extended
def test_a_frozen_worker_is_not_a_hung_one(standin):
    worker = standin("--shadow-hang-timeout", 2)
    active, family = worker.armed(), worker.family()
    stream = Stream(worker.url, {"prompt": "s", "max_tokens": 300}).after(3)
    for pid in family:
        os.kill(pid, signal.SIGSTOP)
    time.sleep(3)
    for pid in reversed(family):
        os.kill(pid, signal.SIGCONT)
    assert stream.finished().text() == expected("s", 300)
    keeps_serving(worker, active, 2.5)
    assert worker.family() == family


@pytest.mark.extended
@pytest.mark.parametrize("quirk", ["stuck", "slow"])
def test_a_start_that_hangs_is_tried_again_and_a_slow_one_is_not(standin, tmp_path, quirk):
    worker = standin("--shadow-hang-timeout", 1, patience=60)
    active, shadow = worker.armed(), worker.engine("shadow")
    (tmp_path / "quirk").write_text(quirk)
    os.kill(shadow["pid"], signal.SIGKILL)
    if quirk == "stuck":
        wait_for(
            lambda: "the start hung" in (worker.status()["supervisor"]["last_error"] or ""),
            timeout=60,
        )
        (tmp_path / "quirk").unlink()
    successor = worker.wait_for_role("shadow", other_than=shadow["id"])
    assert (successor["id"] == "engine-3") == (quirk == "slow")
    assert worker.engine("active")["id"] == active["id"]


def test_a_dead_engine_leaves_nothing_in_shared_memory(standin):
    def files_of(engine):
        maps = (open(f"/proc/{pid}/maps").read().splitlines() for pid in engine["pids"])  # noqa: SIM115
        inodes = {int(line.split()[4]) for lines in maps for line in lines if "/dev/shm/" in line}
        return [entry.path for entry in os.scandir("/dev/shm") if entry.inode() in inodes]

    worker = standin("--shared-memory")
    first, second = files_of(worker.armed()), files_of(worker.engine("shadow"))
    assert len(first) == len(second) == 2
    worker.kill(lambda engine: engine["pid"])
    wait_for(lambda: not any(map(os.path.exists, first)))
    assert all(map(os.path.exists, second)) and request(f"{worker.url}/health").status == 200
    worker.stop(signal.SIGTERM)
    assert not any(map(os.path.exists, second))
