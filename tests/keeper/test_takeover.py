"""What clients see when an engine dies."""

import ctypes
import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.harness import Stream, cli, holding, is_alive, request, wait_for
from tests.standin.model import expected

PROMPT = "a prompt that fills several blocks"


def test_streams_continue_and_the_cache_is_kept(worker):
    worker.complete(PROMPT)
    bodies = [{"n": 1}, {"n": 3}, {"n": 2, "merge": False}]
    with ThreadPoolExecutor() as pool, holding() as held:
        streams = [
            Stream(worker.url, {"prompt": "s", "max_tokens": 200} | b | held) for b in bodies
        ]
        whole = pool.submit(
            request, f"{worker.url}/v1/completions", {"prompt": "w", "max_tokens": 250} | held
        )
        streams[0].after(100)
        wait_for(lambda: worker.metrics()["shadow_engine_standbys"] == 4)
        resent = pool.submit(worker.json, "/v1/embeddings", {"input": "e"} | held)
        wait_for(lambda: worker.json("/state")["running"] == 8)
        worker.kill()
    for stream, body in zip(streams, bodies, strict=True):
        stream.finished()
        assert stream.done and len(stream.events) == 201 * body["n"]
        assert len({(event["id"], event["created"]) for event in stream.events}) == 1
        for choice in range(body["n"]):
            assert stream.text(choice) == expected("s", 200, choice)
    reply = json.load(whole.result())
    assert whole.result().headers["X-Made"] == "here"
    assert reply["choices"][0]["text"] == expected("w", 250)
    assert reply["usage"]["made_here"] < 250
    assert resent.result()["data"][0]["embedding"][0] == int(expected("e", 1)[2:])
    again = worker.complete(PROMPT)
    assert again["usage"]["cached_tokens"] == 32
    assert again["choices"][0]["text"] == expected(PROMPT, 8)
    metrics = worker.metrics()
    assert metrics["standin_up"] == 1
    assert metrics['shadow_engine_failovers_total{cause="killed"}'] == 1
    assert metrics['shadow_engine_requests_carried_total{how="continued"}'] == 4
    assert metrics["shadow_engine_cache_kept_total"] == 1
    assert metrics['shadow_engine_failover_seconds_total{phase="kv"}'] > 0
    worker.armed()
    wait_for(lambda: worker.metrics()["shadow_engine_armed"] == 1)


@pytest.mark.slow
def test_a_stream_that_begins_late_is_still_streamed_and_continued(worker):
    with holding() as held:
        body = {"prompt": "s", "max_tokens": 300, "late_headers": True} | held
        stream = Stream(worker.url, body).after(1)
        assert not stream.done
        worker.kill()
    assert stream.finished().text() == expected("s", 300)
    assert worker.metrics()['shadow_engine_requests_carried_total{how="continued"}'] == 1


@pytest.mark.slow
def test_deferred_starts_cold_and_streams_continue(standin):
    worker = standin("--shadow-kv", "Deferred ")
    assert worker.armed()["kv"] == "deferred"
    worker.complete(PROMPT)
    stream = Stream(worker.url, {"prompt": "s", "max_tokens": 100}).after(10)
    worker.kill()
    assert stream.finished().text() == expected("s", 100)
    assert worker.complete(PROMPT)["usage"]["cached_tokens"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_any_process_of_the_active_engine_ends_it_whole(worker, number):
    for index in range(number == signal.SIGTERM, 4):
        pids = worker.armed()["pids"]
        assert len(pids) == 4
        stream = Stream(worker.url, {"prompt": "s", "max_tokens": 60}).after(5)
        worker.kill(lambda engine, index=index: engine["pids"][index], number)
        assert stream.finished().text() == expected("s", 60)
        wait_for(lambda pids=pids: not any(map(is_alive, pids)))


@pytest.mark.slow
def test_killing_only_the_lock_holder_ends_a_stopped_child(worker):
    old = worker.engine("active")
    os.kill(old["device_pids"][0], signal.SIGSTOP)
    worker.kill(lambda engine: engine["pid"])
    assert worker.complete("x")["choices"][0]["text"] == expected("x", 8)
    wait_for(lambda: not any(map(is_alive, old["pids"])))


@pytest.mark.slow
def test_a_takeover_does_not_wait_for_the_dead_engine_to_be_gone(worker):
    worker.complete(PROMPT)
    old, seize, all_threads = worker.engine("active"), 0x4206, 0x40000000
    thread = psutil.Process(old["device_pids"][0]).threads()[-1].id
    # A process stays, as in a slow free, until the tracer of its thread has waited for it.
    if ctypes.CDLL(None).ptrace(seize, thread, None, None):
        pytest.skip("this system does not let a process trace its descendants")
    try:
        worker.kill()
        reply = worker.complete(PROMPT)
        assert reply["choices"][0]["text"] == expected(PROMPT, 8)
        assert reply["usage"]["cached_tokens"] == 32
        assert (worker.folder / "engines" / old["id"]).exists()  # the far fence has not passed
    finally:
        os.waitpid(thread, all_threads)
    wait_for(lambda: not (worker.folder / "engines" / old["id"]).exists())


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["!oom", "!hang"])
def test_a_shadow_that_cannot_wake_gets_no_traffic_and_frees_the_lock(standin, tmp_path, fault):
    (tmp_path / "quirk").write_text(fault)  # the first engine has no cache to wake on
    worker = standin("--shadow-hang-timeout", 2)
    worker.armed()
    (tmp_path / "quirk").unlink()
    shadow = worker.engine("shadow")
    stream = Stream(worker.url, {"prompt": "s", "max_tokens": 100}).after(3)
    assert worker.kill()["id"] != shadow["id"]
    assert stream.finished().text() == expected("s", 100)
    assert (worker.status()["failovers"], worker.last_failover()["from"]) == (1, shadow["id"])
    wait_for(lambda: not any(map(is_alive, shadow["pids"])))


@pytest.mark.slow
def test_a_stream_that_cannot_continue_ends_with_an_error_event(worker):
    stream = Stream(worker.url, {"max_tokens": 10**6}, "/v1/responses").after(3)
    worker.kill()
    assert "cannot be continued" in stream.finished().events[-1]["error"]["message"]
    assert all("token" in event for event in stream.events[:-1])


@pytest.mark.slow
def test_a_request_that_kills_engines_is_failed_and_the_cache_kept(worker):
    worker.complete(PROMPT)
    response = request(f"{worker.url}/v1/completions", {"prompt": "!segfault", "max_tokens": 1})
    assert response.status == 422
    assert "engine deaths" in json.load(response)["error"]["message"]
    assert worker.complete(PROMPT)["usage"]["cached_tokens"] == 32
    assert [f["cache"] for f in worker.status()["last_failovers"]] == ["kept", "kept"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["!illegal", "!oom"])
def test_an_error_starts_the_takeover(worker, fault):
    prompt = f"{fault} once"
    assert worker.complete(prompt)["choices"][0]["text"] == expected(prompt, 8)
    failover = worker.last_failover()
    assert (failover["cause"], failover["cache"]) == ("error", "kept")
    assert "CUDA" in failover["reason"]


@pytest.mark.slow
def test_a_corrupt_journal_means_a_cold_cache(worker):
    worker.complete(PROMPT)
    assert worker.corrupt_a_journal() == 1
    worker.kill()
    reply = worker.complete(PROMPT)
    assert reply["usage"]["cached_tokens"] == 0
    assert reply["choices"][0]["text"] == expected(PROMPT, 8)


@pytest.mark.slow
def test_state_changes_are_replayed_or_refused(worker):
    for route, name in [("/load", "a"), ("/load", "b"), ("/unload", "a")]:
        worker.json(route, {"name": name})
    refusal = request(f"{worker.url}/sleep", {})
    assert refusal.status == 409 and b"/sleep" in refusal.read()
    assert request(f"{worker.url}/sleep/deeply", {}).status == 409
    worker.kill()
    assert worker.json("/state")["adapters"] == ["b"]


@pytest.mark.slow
def test_without_a_shadow_requests_are_held_and_then_refused(standin, tmp_path):
    worker = standin("--shadow-hold-timeout", "4s")
    worker.armed()
    worker.complete(PROMPT)
    (tmp_path / "quirk").write_text("fail")
    os.kill(worker.engine("shadow")["pid"], signal.SIGKILL)
    wait_for(lambda: worker.status()["supervisor"]["failed_starts"] >= 2)
    assert "told to fail" in cli("status", "--dir", worker.folder).stdout
    assert worker.metrics()["shadow_engine_armed"] == 0
    assert "no shadow is armed" in cli("switchover", "--dir", worker.folder).stderr
    assert worker.complete("x")["choices"][0]["text"] == expected("x", 8)

    (tmp_path / "quirk").write_text("gated")  # more failures would end the worker
    os.kill(worker.engine("active")["pid"], signal.SIGKILL)
    wait_for(lambda: not worker.engine("active"))
    refused = request(f"{worker.url}/v1/models")
    assert (refused.status, refused.headers["Retry-After"]) == (503, "5")
    assert worker.metrics()["shadow_engine_active"] == 0

    (tmp_path / "quirk").unlink()
    worker.wait_for_role("active")
    assert worker.complete(PROMPT)["usage"]["cached_tokens"] == 32  # from the pages still in GMS


@pytest.mark.slow
def test_a_client_that_leaves_during_a_takeover_cancels_its_request(worker, tmp_path):
    body = json.dumps({"prompt": "s", "max_tokens": 10**6, "stream": True})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    clients = [socket.create_connection(("127.0.0.1", worker.port)) for _ in range(3)]
    for client in clients:
        client.sendall((head + body).encode())
    wait_for(lambda: worker.json("/state")["running"] == 3)
    clients[0].close()
    wait_for(lambda: worker.json("/state")["running"] == 2)

    shadow = worker.engine("shadow")
    os.kill(shadow["pid"], signal.SIGSTOP)  # these two hold the takeover open
    (tmp_path / "quirk").write_text("fail")
    os.kill(worker.engine("active")["pid"], signal.SIGKILL)
    wait_for(lambda: worker.metrics()["shadow_engine_requests_waiting"] == 2)
    clients[1].close()
    wait_for(lambda: worker.metrics()["shadow_engine_requests_waiting"] == 1)
    os.kill(shadow["pid"], signal.SIGCONT)
    wait_for(lambda: worker.json("/state")["running"] == 1)
    clients[2].close()
    wait_for(lambda: worker.json("/state")["running"] == 0)


@pytest.mark.extended
@pytest.mark.slow
def test_a_client_that_does_not_read_holds_up_no_other(standin):
    worker = standin("--step", "0")
    worker.armed()
    slow = request(
        f"{worker.url}/v1/completions", {"prompt": "s", "max_tokens": 30_000, "stream": 1}
    )
    stream = Stream(worker.url, {"prompt": "t", "max_tokens": 30_000}).after(25_000)
    worker.kill()
    assert stream.finished().text() == expected("t", 30_000)
    events = [json.loads(line[6:]) for line in slow if line.startswith(b"data: {")]
    assert "".join(event["choices"][0]["text"] for event in events) == expected("s", 30_000)


@pytest.mark.slow
def test_switchover_fails_no_request_and_keeps_the_cache(worker):
    for count in (1, 2):
        worker.armed()
        continued = Stream(worker.url, {"prompt": "s", "max_tokens": 400}).after(3)
        waited_for = Stream(worker.url, {"max_tokens": 250}, "/v1/responses").after(3)
        result = cli("switchover", "--dir", worker.folder)
        assert result.returncode == 0, result.stderr
        assert continued.finished().text() == expected("s", 400)
        assert len(waited_for.finished().events) == 250 and not waited_for.error
        assert worker.status()["failovers"] == count
        assert (worker.last_failover()["cause"], worker.last_failover()["cache"]) == (
            "switchover",
            "kept",
        )


@pytest.mark.slow
def test_the_drill_reports_the_gap_and_its_phases(standin):
    worker = standin("--api-key", "secret")
    worker.armed()
    result = cli("drill", "--dir", worker.folder, "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["errors"], report["cache"]) == (0, [], "kept")
    timeline = list(report["timeline_ms"].values())
    assert timeline == sorted(timeline) and 0 < timeline[0] < report["first_token_ms"]
    assert report["longest_pause_ms"] > 0 and time.time() > worker.last_failover()["time"]
    assert "secret" not in worker.log + cli("status", "--dir", worker.folder, "--json").stdout


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["crash", "stop"])
@pytest.mark.extended
def test_the_drill_has_other_faults(standin, fault):
    worker = standin("--shadow-hang-timeout", 2)
    worker.armed()
    report = json.loads(cli("drill", "--dir", worker.folder, "--json", "--fault", fault).stdout)
    assert (report["errors"], report["cache"]) == ([], "kept")
    assert worker.last_failover()["cause"] == ("killed" if fault == "crash" else "hang")
    assert worker.status()["suspects"]["suspected"] == 0


@pytest.mark.slow
def test_a_request_that_has_effects_is_never_run_twice(worker):
    with ThreadPoolExecutor() as pool:
        body = {"prompt": "s", "max_tokens": 10**6, "acts": True}
        response = pool.submit(request, f"{worker.url}/v1/completions", body)
        wait_for(lambda: worker.json("/state")["running"] == 1)
        worker.kill()
    assert response.result().status == 502 and worker.json("/state")["running"] == 0
