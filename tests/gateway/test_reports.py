"""What an operator can learn of a failover and of each failed request."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import Stream, cli, holding, wait_for

pytestmark = pytest.mark.slow


def test_a_failover_says_who_died_and_what_became_of_the_requests(worker):
    old, headers = worker.armed(), {"X-Request-Id": "cut-7", "X-Forwarded-For": "192.0.2.1"}
    with holding() as held:
        body = {"prompt": "s", "max_tokens": 300} | held
        continued = [Stream(worker.url, body).after(3) for _ in range(2)]
        cut = Stream(worker.url, {"max_tokens": 10**6}, "/v1/responses", headers).after(3)
        assert worker.complete("!segfault once")["choices"]
    assert cut.finished().error and all(stream.finished().done for stream in continued)

    counts = wait_for(lambda: worker.last_failover()["requests"])
    assert counts == {"continued": 2, "resent": 0, "failed": 1, "suspected": 1}
    reason = worker.last_failover()["reason"]
    assert re.fullmatch(rf"process {old['device_pids'][0]} \(.+\) died of SIGSEGV", reason)
    shown = cli("status", "--dir", worker.folder).stdout
    assert reason in shown and "2 continued, 0 sent again, 1 failed, 1 suspected" in shown
    assert reason in worker.log and "2 were continued, 0 sent again and 1 failed" in worker.log
    (line,) = [line for line in worker.log.splitlines() if "failed POST" in line]
    assert all(
        part in line for part in ("/v1/responses", "cut-7", "127.0.0.1:", "192.0.2.1", "502")
    )

    worker.armed()
    worker.kill(lambda engine: engine["pid"], signal.SIGABRT)
    wait_for(lambda: "SIGABRT" in worker.last_failover()["reason"])


def test_json_logs_are_all_json_and_name_their_engine(standin):
    worker = standin("--json-logs")
    worker.armed()
    for line in ('{"message": "its own"}\n', "a bare line\n"):
        worker.json("/print", {"line": line, "count": 1})
    stream = Stream(worker.url, {"max_tokens": 10**6}, "/v1/responses", {"X-Request-Id": 'a"b'})
    stream.after(3)
    worker.kill()
    assert worker.stop(signal.SIGTERM) == 0
    lines = [json.loads(line) for line in worker.log.splitlines()]
    sources = {line["message"]: line["source"] for line in lines}
    assert sources["its own"] == sources["a bare line"] == "engine-1"
    assert {"supervisor", "gateway", "gms", "engine-2"} <= {*sources.values()}


def test_the_access_log_has_each_continued_request_once(worker):
    with ThreadPoolExecutor() as pool, holding() as held:
        stream = Stream(worker.url, {"prompt": "s", "max_tokens": 400} | held).after(3)
        whole = pool.submit(worker.complete, "w", 400, **held)
        wait_for(lambda: worker.metrics()["shadow_engine_standbys"] == 2)
        worker.kill()
    assert stream.finished().done and whole.result()["usage"]["made_here"] < 400
    worker.stop(signal.SIGTERM)
    assert worker.log.count('"POST /v1/completions HTTP/1.1" 200') == 2
