"""`shadow-engine crashes`, and the files behind it."""

import json
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest

from shadow_core.monitoring import crashes
from tests.harness import Stream, cli, refusal, wait_for

SAMPLES = Path(__file__).with_name("crashes-format-1")  # never edit these
(SAMPLE,) = SAMPLES.iterdir()


def reports(*options):
    return json.loads(cli("crashes", "--json", *options).stdout)


def whole_report(worker, count=1):
    def found():
        known = reports("--dir", worker.folder)
        return len(known) == count and known[-1]["clients"] and known[-1]

    return wait_for(found, "a report")


@pytest.mark.slow
def test_a_report_tells_the_whole_story_and_outlasts_the_worker(standin, tmp_path):
    worker = standin("--shadow-crash-dir", folder := tmp_path / "kept reports")
    victim = worker.armed()
    assert reports("--dir", worker.folder) == []
    Stream(worker.url, {"prompt": "s", "max_tokens": 10**6}).after(3)
    Stream(worker.url, {"max_tokens": 10**6}, "/v1/responses", {"X-Request-Id": "cut"}).after(3)
    Stream(worker.url, {"prompt": "!illegal once", "max_tokens": 3}, headers={"X-Request-Id": "x"})
    report = whole_report(worker)
    assert (report["engine"], report["cause"]) == (victim["id"], "error")
    assert f"process {victim['device_pids'][0]} " in report["reason"]
    assert "in misbehave" in report["traceback"] and "illegal memory" in report["traceback"]
    assert report["takeover"]["to"] == worker.engine("active")["id"]
    (suspect,), (failure,) = report["clients"]["suspects"], report["clients"]["failures"]
    assert "id 'x'" in suspect and "id 'cut'" in failure and "with 502" in failure
    assert report["clients"]["continued"] == 1 and "once" not in suspect

    assert worker.stop(signal.SIGINT) == 0
    assert reports("--dir", worker.folder) == []
    (kept,) = reports("--crash-dir", folder)
    assert kept == report
    text = cli("crashes", "--crash-dir", folder).stdout
    assert all(part in text for part in ("in misbehave", suspect, failure, "1 continued"))


@pytest.mark.slow
@pytest.mark.parametrize("is_wanted", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_a_crash_waits_for_no_handler_or_core_unless_asked_to(standin, tmp_path, is_wanted):
    (tmp_path / "quirk").write_text("handler")
    worker = standin("--shadow-hang-timeout", 3, *["--shadow-core-dumps"] * is_wanted)
    usual = resource.getrlimit(resource.RLIMIT_CORE)
    limit = resource.prlimit(worker.armed()["device_pids"][0], resource.RLIMIT_CORE)[0]
    assert limit == (usual[0] if is_wanted else int(usual[1] != 0))
    Stream(worker.url, {"prompt": "!segfault once", "max_tokens": 3}).finished()
    report = whole_report(worker)
    assert report["cause"] == ("hang" if is_wanted else "killed")
    assert is_wanted or "in misbehave" in report["traceback"]


@pytest.mark.slow
@pytest.mark.extended
def test_each_kind_of_death_is_reported_and_a_switchover_is_not(standin):
    worker = standin("--shadow-hang-timeout", 3)
    worker.armed()
    assert cli("switchover", "--dir", worker.folder).returncode == 0

    pid = worker.armed()["device_pids"][0]
    Stream(worker.url, {"prompt": "!segfault once", "max_tokens": 3}).finished()
    report = whole_report(worker)
    assert f"process {pid} " in report["reason"] and "SIGSEGV" in report["reason"]
    assert "Segmentation fault" in report["traceback"] and "in misbehave" in report["traceback"]

    pid = worker.armed()["device_pids"][0]
    Stream(worker.url, {"prompt": "!hang once", "max_tokens": 3}).finished()
    report = whole_report(worker, 2)
    assert report["cause"] == "hang" and "in misbehave" in report["stacks"][str(pid)]

    pid = worker.armed()["pid"]
    worker.kill(lambda engine: engine["pid"])
    assert whole_report(worker, 3)["reason"] == f"its top process, {pid}, died of SIGKILL"

    os.kill(worker.wait_for_role("shadow")["device_pids"][0], signal.SIGKILL)
    (report,) = wait_for(lambda: reports("--dir", worker.folder)[3:])
    assert (report["role"], report["takeover"], report["traceback"]) == ("shadow", None, None)


@pytest.mark.slow
@pytest.mark.extended
def test_a_bad_folder_is_refused_at_the_start_and_costs_only_reports_later(standin, tmp_path):
    (file := tmp_path / "file").touch()
    assert "cannot keep crash reports" in refusal(standin("--shadow-crash-dir", file / "reports"))
    worker = standin("--shadow-crash-dir", folder := tmp_path / "reports")
    worker.armed()
    folder.rmdir()
    folder.touch()
    worker.kill()
    assert whole_report(worker) and worker.armed() and "cannot write a crash report" in worker.log


def test_format_1_is_read_and_what_cannot_be_is_named(tmp_path):
    stored = json.loads(SAMPLE.read_text())
    shutil.copy(SAMPLE, tmp_path)
    (tmp_path / f"crash-{'a' * 16}.json").write_text('{"format": 99}')
    (tmp_path / f"crash-{'b' * 16}.json").write_text('{"format": 1, "ti')
    result = cli("crashes", "--json", "--crash-dir", tmp_path)
    assert (result.returncode, json.loads(result.stdout)) == (1, [stored])
    assert "a.json is in format 99" in result.stderr and "b.json is no crash" in result.stderr


def test_reports_are_bounded_and_other_files_are_left(tmp_path):
    (other := tmp_path / "crash-notes.json").touch()
    for number in range(crashes.MAX_REPORTS + 3):
        crashes.write(tmp_path, f"{number:016x}", crashes.read(SAMPLE), {})
        os.utime(tmp_path / f"crash-{number:016x}.json", (number, number))
    huge = '"\x1b\ud800' + '"' * 100_000 + "the end"
    news = dict.fromkeys(("worker", "reason", "traceback"), huge)
    news["stacks"] = dict.fromkeys(map(str, range(99)), huge)
    news["clients"] = crashes.Clients(0, 0, 99, 99, [huge] * 99, [huge] * 99)
    crashes.write(tmp_path, "f" * 16, crashes.read(SAMPLE), news)
    *older, last = sorted(crashes.files(tmp_path))
    assert len(older) == crashes.MAX_REPORTS - 1 and older[0].stem.endswith("04") and other.exists()
    assert last.stat().st_size <= crashes.MAX_BYTES
    assert (text := crashes.read(last).traceback).endswith("the end") and "\x1b" not in text
