"""Behind the real routers, on their default settings."""

import os
import signal
import socket

import psutil
import pytest

from tests.harness import CLI, STANDIN, Load, View, free_port, program, request, wait_for
from tests.router import Router
from tests.standin.model import expected

pytestmark = pytest.mark.slow
SECRET = "router-secret"
HOLD_BRIEFLY = ["--shadow-hold-timeout", 0.2]


@pytest.fixture(params=["sglang", pytest.param("vllm", marks=pytest.mark.extended)])
def router(request, spawn):
    return Router(spawn, request.param)


def assert_all_right(load):
    for stream in load.streams:
        assert (stream.status, stream.error, stream.broken) == (200, None, None)
        assert stream.text() == expected(stream.prompt, 30)


def test_a_worker_stays_registered_and_a_kill_is_not_noticed(router, standin):
    worker = standin("--shadow-router", router.url, "--shadow-router", f"127.0.0.1:{free_port()}")
    worker.armed()
    router.start()  # late
    router.lists(worker.url)
    with Load(router.url, model="standin") as load:
        for _ in range(2):
            load.for_a_while()
            worker.armed()
            worker.kill()
        load.for_a_while()
    assert_all_right(load)
    assert not router.breaker_changes()

    router.process.stop()
    worker.armed()
    worker.kill()  # with every router down
    router.start()
    router.lists(worker.url)
    assert worker.stop(signal.SIGTERM) == 0
    router.lists()


def test_with_no_gateway_the_promoted_engine_replaces_the_dead_one(router, spawn, tmp_path):
    router.start()
    folder, ports = tmp_path / "joined", [free_port(), free_port()]
    spawn(*CLI, "gms", "--dir", folder, "--device", "host")
    flags = ["--shadow-join", "--shadow-dir", folder, "--shadow-router", router.url]
    engines = {spawn(*STANDIN, *flags, "--port", port).pid: port for port in ports}
    view = View(folder, router.port)
    router.lists(f"http://127.0.0.1:{engines[view.armed()['pid']]}")
    assert view.status()["gateway"] is None
    successor = view.kill()
    router.lists(f"http://127.0.0.1:{engines[successor['pid']]}")
    assert view.complete("x", model="standin")["choices"][0]["text"] == expected("x", 8)
    os.kill(successor["pid"], signal.SIGTERM)
    router.lists()


def test_credentials_come_from_the_environment_and_are_not_logged(spawn, standin):
    router = Router(spawn, "sglang")
    router.start("--api-key", SECRET)
    wrong = standin("--shadow-router", router.url, env={"SHADOW_ROUTER_API_KEY": f"not-{SECRET}"})
    advertised = f"http://localhost:{(port := free_port())}"
    flags = ["--shadow-router", router.url, "--shadow-advertise", advertised]
    right = standin(*flags, port=port, env={"SHADOW_ROUTER_API_KEY": f"{SECRET}\n"})
    wait_for(lambda: "check SHADOW_ROUTER_API_KEY" in wrong.log)
    wait_for(lambda: router.workers({"Authorization": f"Bearer {SECRET}"}) == [advertised])
    assert SECRET not in wrong.log + right.log


def test_dynamos_frontend_through_a_kill(worker, spawn, tmp_path):
    env = {"DYN_DISCOVERY_BACKEND": "file", "DYN_FILE_KV": str(tmp_path / "discovery")}
    env |= {"DYN_EVENT_PLANE": "zmq"}
    for plane in ("TCP_RPC", "TCP_RESPONSE_STREAM", "EVENT_PLANE", "SYSTEM"):
        env[f"DYN_{plane}_HOST"] = "127.0.0.1"
    python, front = program("routers", "python"), View(tmp_path, free_port())
    address = ["--http-host", "127.0.0.1", "--http-port", front.port]
    frontend = spawn(python, "-m", "dynamo.frontend", *address, env=env)
    bridge = spawn(python, "-m", "shadow_core.cli", "dynamo", "--url", worker.url, env=env)

    def status():
        try:
            body = {"model": "standin", "prompt": "x", "max_tokens": 1}
            return request(f"{front.url}/v1/completions", body).status
        except OSError:
            return None

    wait_for(lambda: status() == 200, "the frontend to find the worker", 90)
    for process in (frontend, bridge):
        for connection in psutil.Process(process.pid).net_connections():
            assert connection.type != socket.SOCK_STREAM or connection.laddr.ip == "127.0.0.1"
    with Load(front.url, model="standin") as load:
        load.for_a_while()
        worker.kill()
        load.for_a_while()
    assert_all_right(load)
    assert front.complete("x", model="standin")["choices"][0]["text"] == expected("x", 8)
    worker.stop(signal.SIGTERM)
    wait_for(lambda: "withdrawn" in bridge.log)
    assert bridge.stop(signal.SIGTERM) == 0


@pytest.mark.extended
def test_a_worker_with_a_key_is_usable_behind_a_router(router, standin):
    router.start()
    worker = standin("--shadow-router", router.url, "--api-key", SECRET)
    worker.armed()
    router.lists(worker.url)
    headers = {"Authorization": f"Bearer {SECRET}"} if router.kind == "vllm" else None
    with Load(router.url, headers=headers, model="standin") as load:
        load.for_a_while()
        worker.kill()
        load.for_a_while()
    assert_all_right(load)
    assert SECRET not in worker.log


@pytest.mark.extended
def test_the_gateways_refusals_turn_a_router_to_its_other_worker(router, standin, tmp_path):
    router.start()
    sound, failing = (standin("--shadow-router", router.url, *f) for f in ([], HOLD_BRIEFLY))
    sound.armed()
    failing.armed()
    router.lists(sound.url, failing.url)
    (tmp_path / "quirk").write_text("stuck")
    for role in ("shadow", "active"):
        os.kill(failing.engine(role)["pid"], signal.SIGKILL)
    wait_for(lambda: not failing.metrics()["shadow_engine_active"])
    refusals = 'shadow_engine_requests_failed_total{reason="unavailable"}'
    with Load(router.url, model="standin") as load:
        wait_for(lambda: failing.metrics()[refusals] >= 2)
        wait_for(lambda: [stream.status for stream in load.streams[-20:]] == [200] * 20, timeout=90)
    # A router that keeps a prompt on one worker may try only that one, until its breaker opens.
    for stream in load.streams:
        assert stream.status == 503 or stream.text() == expected(stream.prompt, 30)
