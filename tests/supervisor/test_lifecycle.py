"""Starting, stopping and looking after a worker."""

import json
import os
import shutil
import signal
import socket
import stat
import subprocess

import psutil
import pytest

from tests.harness import STANDIN, Stream, cli, is_alive, refusal, request, wait_for
from tests.standin.model import expected

slow = pytest.mark.slow


def test_status_has_the_promised_keys(worker):
    status = json.loads(cli("status", "--dir", worker.folder, "--json").stdout)
    assert [engine["role"] for engine in status["engines"]] == ["active", "shadow"]
    pids = [pid for engine in status["engines"] for pid in engine["pids"]]
    pids += [status["gms"][0]["pid"], status["gateway"]["pid"], worker.pid]
    assert sorted(pids) == sorted(worker.family())
    assert all(engine["pid"] == engine["pids"][0] for engine in status["engines"])
    assert status["failovers"] == 0
    assert stat.S_IMODE(worker.folder.stat().st_mode) == 0o700
    assert "[engine-2] INFO" in worker.log


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("when", ["starting", pytest.param("shadow", marks=slow)])
def test_a_signal_leaves_no_process(standin, number, when):
    worker = standin()
    worker.wait_for_role(when)
    assert worker.stop(number) == (-9 if number == signal.SIGKILL else 0)
    assert "Traceback" not in worker.log
    assert "no worker runs" in cli("status", "--dir", worker.folder).stderr


CONDAS_PYTHON = """
import fcntl, os, signal
for module in (fcntl, os, signal):
    for name in dir(module):
        if any(word in name.upper() for word in ("PIDFD", "MEMFD", "MFD_", "SEAL")):
            delattr(module, name)
"""


@slow
def test_a_python_built_against_an_old_c_library_will_do(standin, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(CONDAS_PYTHON)
    (config := tmp_path / "config.json").write_text("{}")
    worker = standin("--config", config, env={"PYTHONPATH": str(tmp_path)})
    worker.armed()
    stream = Stream(worker.url, {"prompt": "s", "max_tokens": 100}).after(3)
    worker.kill()
    assert stream.finished().text() == expected("s", 100)


@slow
def test_a_port_or_folder_in_use_is_refused(worker, standin, spawn):
    assert f":{worker.port}" in refusal(standin(port=worker.port))
    assert "in use" in refusal(spawn(*STANDIN, "--shadow-engine", "--shadow-dir", worker.folder))
    assert worker.armed() and worker.status()["failovers"] == 0


@pytest.mark.parametrize(
    ("flags", "env", "said"),
    [
        (["--hook", "json:missing"], {}, "json:missing is missing from shadow-engine 0."),
        (["--hook", "no.such:module"], {}, "no.such:module is missing"),
        (["--hook", "os:getloadavg"], {}, "os:getloadavg never fired"),
        (["--resume-fails-with", "status"], {}, "cannot continue a stream: 500"),
        (["--resume-fails-with", "event"], {}, "cannot continue a stream: 200"),
        (["--resume-fails-with", "restart"], {}, "cannot continue a stream: it gave 5 tokens"),
        ([], {"FORGETS_IDS": "1"}, "cannot continue a stream: it gave the ids"),
        ([], {"PYTORCH_ALLOC_CONF": "a:1, expandable_segments: true"}, "expandable_segments"),
        (["--ssl-certfile", "/no/such.pem"], {}, "/no/such.pem"),
        (["--shadow-kv", "kept"], {}, "--shadow-kv"),
    ],
)
def test_a_bad_start_is_refused_by_name(standin, flags, env, said):
    assert said in refusal(standin(*flags, env=env))


def test_a_folder_with_other_files_is_left_alone(spawn, tmp_path):
    (tmp_path / "notes").touch()
    tmp_path.chmod(0o755)
    assert "other files" in refusal(spawn(*STANDIN, "--shadow-engine", "--shadow-dir", tmp_path))
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755


@slow
@pytest.mark.extended
def test_the_default_folder_is_found_and_reused_after_sigkill(spawn, tmp_path):
    env = {"XDG_RUNTIME_DIR": str(tmp_path), "TMPDIR": str(tmp_path)}
    for _ in range(2):
        worker = spawn(*STANDIN, "--shadow-engine", "--uds", tmp_path / "api", env=env)
        wait_for(lambda: "Armed. Failovers: 0" in cli("status", env=os.environ | env).stdout)
        assert cli("drill", env=os.environ | env).returncode == 0
        worker.stop()


@slow
def test_a_shadow_that_disagrees_is_not_armed(worker, tmp_path):
    (tmp_path / "quirk").write_text("wrong")
    os.kill(worker.engine("shadow")["pid"], signal.SIGKILL)
    wait_for(lambda: "disagrees" in (worker.status()["supervisor"]["last_error"] or ""))
    assert not worker.status()["armed"]
    assert worker.complete("x")["choices"][0]["text"] == expected("x", 8)


@slow
@pytest.mark.extended
def test_only_starts_that_fail_with_no_engine_serving_end_the_worker(worker, tmp_path):
    (tmp_path / "quirk").write_text("fail")
    os.kill(worker.engine("shadow")["pid"], signal.SIGKILL)
    wait_for(lambda: worker.status()["supervisor"]["failed_starts"] >= 3, timeout=90)
    os.kill(worker.engine("active")["pid"], signal.SIGKILL)
    assert worker.process.wait(180) == 1
    assert worker.log.count("did not arm") >= 3 + 10


@slow
@pytest.mark.parametrize("role", [pytest.param("starting", marks=pytest.mark.extended), "shadow"])
def test_a_shadow_that_loses_any_process_is_replaced(worker, role):
    active = worker.engine("active")
    for index in range(4):
        victim = worker.wait_for_role("shadow")
        if role == "starting":
            os.kill(victim["pid"], signal.SIGKILL)
            victim = wait_for(lambda: (e := worker.engine(role)) and len(e["pids"]) == 4 and e)
        os.kill(victim["pids"][index], signal.SIGKILL)
        wait_for(lambda victim=victim: not any(map(is_alive, victim["pids"])))
    assert worker.armed()["id"] == active["id"]


@slow
@pytest.mark.parametrize("role", ["active", pytest.param("shadow", marks=pytest.mark.extended)])
@pytest.mark.parametrize("index", [0, pytest.param(1, marks=pytest.mark.extended), 2])
def test_a_stopped_process_is_a_hang(standin, role, index):
    worker = standin("--shadow-hang-timeout", 2)
    worker.armed()
    victim = worker.engine(role)
    stream = Stream(worker.url, {"prompt": "s", "max_tokens": 100}).after(3)
    os.kill(victim["pids"][index], signal.SIGSTOP)
    assert stream.finished().text() == expected("s", 100)
    wait_for(lambda: not any(map(is_alive, victim["pids"])))
    worker.armed()


@slow
def test_only_a_real_hang_is_one(standin):
    worker = standin("--shadow-hang-timeout", 2)
    worker.armed()
    for prompt in ("!prefill", "!compile"):
        assert worker.complete(prompt)["choices"][0]["text"] == expected(prompt, 8)
    assert worker.status()["failovers"] == 0 and worker.engine("shadow")["id"] == "engine-2"
    assert worker.complete("!hang once")["choices"][0]["text"] == expected("!hang once", 8)
    assert worker.last_failover()["cause"] == "hang"


@slow
def test_gms_is_restarted_and_gets_its_pages_back(worker):
    worker.complete("a cached prompt")
    for _ in range(2):
        (before,) = worker.status()["gms"]
        worker.armed()
        stream = Stream(worker.url, {"prompt": "s", "max_tokens": 100}).after(3)
        os.kill(before["pid"], signal.SIGKILL)
        assert stream.finished().text() == expected("s", 100)
        wait_for(
            lambda b=before: [g for g in worker.status()["gms"] if b != g == b | {"pid": g["pid"]}]
        )
        assert cli("switchover", "--dir", worker.folder).returncode == 0
        assert worker.complete("a cached prompt")["usage"]["cached_tokens"] == 12


@slow
def test_no_connection_is_refused_while_the_gateway_restarts(worker):
    before = worker.status()["gateway"]["pid"]
    os.kill(before, signal.SIGKILL)
    wait_for(lambda: not is_alive(before))
    assert request(f"{worker.url}/health").status == 200
    assert wait_for(lambda: worker.status()["gateway"])["pid"] != before


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_cannot_reach_the_sockets(spawn):
    folder = f"/tmp/shadow-engine-test-{os.getpid()}"
    try:
        spawn(*STANDIN, "--shadow-engine", "--shadow-dir", folder)
        wait_for(lambda: os.path.exists(f"{folder}/gms-host.sock"))
        listing = subprocess.run(
            ["stat", f"{folder}/gms-host.sock"], user=65534, capture_output=True
        )
        assert b"Permission denied" in listing.stderr
    finally:
        shutil.rmtree(folder)


@slow
def test_engines_listen_on_no_port(worker):
    for engine in worker.status()["engines"]:
        for pid in engine["pids"]:
            connections = psutil.Process(pid).net_connections("all")
            assert all(connection.family == socket.AF_UNIX for connection in connections)


def test_doctor_tries_the_machine_and_names_what_is_wrong():
    result = cli("doctor", env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"})
    assert result.returncode == 1
    assert "ok    kernel" in result.stdout and "ok    memory" in result.stdout
    assert "FAIL  allocator  PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync" in result.stdout
