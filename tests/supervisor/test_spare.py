"""The third engine, which does before a death all of its start that needs no device."""

import os
import signal

import psutil
import pytest

from tests.harness import STANDIN, Stream, Worker, cli, holding, is_alive, wait_for
from tests.standin.model import expected

pytestmark = pytest.mark.slow


def test_the_spare_is_the_next_shadow_and_is_replaced(standin):
    worker = standin(spare=True)
    spare = worker.spare()
    assert [engine["role"] for engine in worker.status()["engines"]] == ["active", "shadow"]
    assert spare["phase"] == "waiting to be needed" and not spare["memory"]
    assert " spare " in cli("status", "--dir", worker.folder).stdout

    worker.kill()
    assert worker.wait_for_role("shadow")["pids"] == spare["pids"]

    spare = worker.spare()
    os.kill(worker.engine("shadow")["pid"], signal.SIGKILL)
    wait_for(lambda: (worker.engine("shadow") or {}).get("id") == spare["id"])

    spare = worker.spare()
    os.kill(spare["device_pids"][0], signal.SIGKILL)
    wait_for(lambda: not any(map(is_alive, spare["pids"])))
    assert worker.spare()["id"] != spare["id"] and worker.status()["armed"]
    wait_for(lambda: worker.status()["supervisor"]["failed_starts"] == 0)
    assert worker.stop(signal.SIGTERM) == 0


def test_the_spare_serves_after_both_others_die(standin):
    worker = standin(spare=True)
    spare = worker.spare()
    with holding() as held:
        stream = Stream(worker.url, {"prompt": "s", "max_tokens": 100} | held).after(3)
        for engine in worker.status()["engines"][::-1]:
            os.kill(engine["pid"], signal.SIGKILL)
    assert stream.finished().text() == expected("s", 100)
    assert (worker.engine("active")["id"], worker.last_failover()["cache"]) == (spare["id"], "kept")


def test_beside_a_cpu_engine_a_start_has_a_lower_priority_until_it_parks(started, tmp_path):
    def priorities(engine):
        threads = [t.id for pid in engine["pids"][1:] for t in psutil.Process(pid).threads()]
        return {(os.getpriority(os.PRIO_PROCESS, t), os.sched_getscheduler(t)) for t in threads}

    started.append(worker := Worker(["nice", "-n", "-19", *STANDIN], tmp_path / "w", spare=True))
    spare, usual = worker.spare(), priorities(worker.engine("active"))
    assert min(priorities(spare)) > max(usual)
    worker.kill()
    assert priorities(worker.wait_for_role("shadow")) == usual
