"""Changing a worker's command while it serves."""

import json
import os
import signal
import sys

import psutil
import pytest

from shadow_core.base.settings import IN_ENGINE_VARIABLE
from shadow_core.pages.backend import PAGE
from shadow_core.protocol.records import VERSION
from tests.harness import Load, Reload, Stream, answers, cli, free_port, is_alive, wait_for
from tests.standin.model import KEY, expected

pytestmark = pytest.mark.slow
extended = pytest.mark.extended
RUN = "import runpy; runpy.run_module('tests.standin', run_name='__main__')"
PROMPT = "a prompt of several blocks"


def reload(worker, *flags, options=()):
    return Reload(worker, [*worker.command, *flags], *options)


def outcome(result):
    assert (result["error"], result["armed"]) == (None, True)
    return result["weights"], result["cache"], result["answers"]


def held(worker):
    return sum(service["bytes"] for service in worker.status()["gms"])


def keys_behind(load):
    """Each answer must be wholly that of one checkpoint."""
    assert [(s.status, s.error, s.broken) for s in load.streams if s.error or not s.done] == []
    return {
        next(key for key in (KEY, 7) if stream.text() == expected(stream.prompt, 30, key=key))
        for stream in load.streams
    }


def is_sound(worker, key=KEY):
    return worker.complete(PROMPT)["choices"][0]["text"] == expected(PROMPT, 8, key=key)


def stays_cached(worker):
    """Asking also keeps a load from evicting it."""
    assert worker.complete(PROMPT, 1)["usage"]["cached_tokens"] > 0
    return True


def test_a_new_flag_keeps_weights_cache_and_streams_and_is_the_next_engines_too(standin):
    worker = standin(spare=True)
    old = [worker.spare(), *worker.status()["engines"]]
    before = held(worker)
    assert is_sound(worker)
    with Load(worker.url) as load:
        long = Stream(worker.url, {"prompt": "long", "max_tokens": 10**6}).after(3)
        reloading = reload(worker, "--step", 0.003)
        wait_for(lambda: stays_cached(worker) and reloading.process.poll() is not None, timeout=120)
        assert outcome(reloading.result()) == ("shared", "kept", "continued")
        load.for_a_while()
    assert keys_behind(load) == {KEY}
    count = len(long.after(len(long.events) + 5).events)
    assert long.text().startswith(expected("long", count)) and not long.error
    assert "is importing\n" in reloading.log and "(not armed)" in reloading.log
    assert stays_cached(worker)
    assert not any(is_alive(pid) for engine in old for pid in engine["pids"])
    for engine in (worker.spare(), *worker.status()["engines"]):
        assert psutil.Process(engine["pids"][1]).cmdline()[-2:] == ["--step", "0.003"]
    assert held(worker) == before
    worker.kill()
    assert worker.last_failover()["cache"] == "kept" and is_sound(worker)


def test_new_weights_never_share_an_answer_with_the_old(worker):
    before = held(worker)
    assert is_sound(worker)
    with Load(worker.url) as load:
        load.for_a_while(4)
        assert outcome(reload(worker, "--key", 7).result()) == ("new", "cold", "finished")
        load.for_a_while()
    assert keys_behind(load) == {KEY, 7} and is_sound(worker, 7)
    wait_for(lambda: held(worker) == before, "the old pages to be freed")


def test_a_wrong_command_changes_nothing(worker, tmp_path):
    engines, before = worker.status()["engines"], held(worker)
    fixed = ["--port", free_port(), "--shadow-hold-timeout", 99]
    for command, said in [
        ([*worker.command, "--nonsense"], "unrecognized arguments: --nonsense"),
        ([*worker.command, *fixed], "can change --port; --shadow-hold-timeout"),
        (worker.command[:3], "needs --shadow-engine"),
        (["no such program"], "'no such program' was not found"),
    ]:
        assert said in Reload(worker, command).result()["error"]
    assert worker.status()["engines"] == engines
    (tmp_path / "wrong").write_text("wrong")
    with Load(worker.url) as load:
        result = reload(worker, "--quirks", tmp_path / "wrong").result()
    assert "disagrees" in result["error"] and (result["to"], result["armed"]) == (None, True)
    assert keys_behind(load) == {KEY} and worker.engine("active")["id"] == engines[0]["id"]
    assert held(worker) == before
    worker.kill()
    assert worker.last_failover()["cache"] == "kept"


@extended
@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        (["--engine", 2], ("shared", "cold", "continued")),
        (["--kv-dtype", "fp8"], ("shared", "cold", "continued")),
        (["--shadow-kv", "deferred"], ("shared", "cold", "continued")),
        (["--engine", 2, "--place", 1], ("new", "cold", "continued")),
        (["--engine", 2, "--packing", 1], ("new", "cold", "continued")),
        (["--root-path", "/llm"], ("shared", "kept", "finished")),
    ],
)
def test_only_what_is_the_same_is_shared_there_and_back(worker, flags, wanted):
    before = held(worker)
    with Load(worker.url) as load:
        for change in (flags, []):
            assert outcome(reload(worker, *change).result()) == wanted
            load.for_a_while()
    assert keys_behind(load) == {KEY}
    wait_for(lambda: held(worker) == before, "the old pages to be freed")


@extended
def test_a_cache_with_no_room_beside_the_old_takes_its_pages_but_not_its_contents(standin):
    """The stand-in touches little of its KV, so the host lends it more than it has."""
    tenth = psutil.virtual_memory().available // 10 // PAGE * PAGE
    worker = standin("--kv-bytes", 6 * tenth)
    assert worker.armed() and is_sound(worker)
    with Load(worker.url) as load:
        reloading = reload(worker, "--kv-bytes", 13 * tenth, "--key", 7)
        assert outcome(reloading.result()) == ("new", "cold", "finished")
        load.for_a_while()
    assert keys_behind(load) == {KEY, 7} and is_sound(worker, 7)
    worker.kill()
    assert worker.last_failover()["cache"] == "kept" and is_sound(worker, 7)
    wait_for(lambda: held(worker) == 13 * tenth + 3 * PAGE)  # with weights, sums and journal
    assert outcome(reload(worker, "--kv-bytes", PAGE).result())[1] == "cold" and is_sound(worker)
    wait_for(lambda: held(worker) == 4 * PAGE)


@extended
def test_with_no_command_it_reads_its_file_again_and_keeps_adapters(standin, tmp_path):
    (config := tmp_path / "config.json").write_text("{}")
    worker = standin("--config", config)
    worker.armed()
    worker.json("/load", {"name": "an adapter"})
    descriptors = []
    for key in (7, 8):
        config.write_text(json.dumps({"key": key}))
        result = cli("reload", "--dir", worker.folder)
        assert result.returncode == 0 and "Weights: new. Cache: cold." in result.stdout
        config.unlink()
        worker.kill()
        assert worker.armed() and is_sound(worker, key)
        assert worker.json("/state")["adapters"] == ["an adapter"]
        files = f"/proc/{worker.pid}/fd"
        descriptors += [sum("memfd" in os.path.realpath(f"{files}/{n}") for n in os.listdir(files))]
    assert descriptors[0] == descriptors[1]


@extended
def test_a_command_that_does_not_fit_or_cannot_work_is_refused_by_name(worker, tmp_path):
    package = tmp_path / "newer/shadow_core"
    (package / "protocol").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "protocol/records.py").write_text("VERSION = 99")
    newer = f"import shadow_core.protocol.records as records; records.VERSION = 99; {RUN}"
    active, total = worker.engine("active")["id"], psutil.virtual_memory().total
    for command, said in [
        ([*worker.command, "--kv-bytes", 2 * total], "too little memory for the new KV cache"),
        ([*worker.command, "--share", 0.5], "--share cannot set a new KV size"),
        ([f"PYTHONPATH={package.parent}", *worker.command], f"protocol 99, not {VERSION}"),
        ([sys.executable, "-c", newer, *worker.command[3:]], f"protocol {VERSION}, not 99"),
    ]:
        assert said in Reload(worker, command).result()["error"]
        assert worker.status()["armed"] and worker.engine("active")["id"] == active
    assert "--timeout must be below" in Reload(worker, None, "--timeout", 500).result()["error"]


@extended
def test_an_answer_that_outlasts_the_deadline_stops_new_weights_unless_forced(worker):
    stream = Stream(worker.url, {"prompt": "long", "max_tokens": 10**6}).after(3)
    with Load(worker.url) as load:
        result = reload(worker, "--key", 7, options=["--timeout", 1]).result()
        assert "still open after 1 s" in result["error"] and result["armed"]
        assert stream.is_alive() and is_sound(worker)
        reloading = reload(worker, "--key", 7, options=["--timeout", 2, "--force"])
        assert reloading.reaches("finished its answers") and answers(f"{worker.url}/health")
        assert outcome(reloading.result()) == ("new", "cold", "finished")
        load.for_a_while()
    assert keys_behind(load) == {KEY, 7}
    assert "the model changed" in stream.finished().error["message"]
    assert stream.text() == expected("long", len(stream.events) - 1)


class Stages:
    """Holds a reload at a stage until `go_on`."""

    def __init__(self, worker, home, stage, *flags):
        self.worker, self.gate, self.quirk = worker, home / "gate", home / "new-quirk"
        self.gate.touch()
        command = [*worker.command, "--quirks", self.quirk, *flags]
        self.old = worker.engine("active")
        if stage in ("reading", "importing"):
            here = f"({IN_ENGINE_VARIABLE!r} in os.environ) == {stage == 'importing'}"
            code = f"import os, time\nwhile {here} and os.path.exists({str(self.gate)!r}):"
            code += f" time.sleep(0.02)\n{RUN}"
            command = [sys.executable, "-c", code, *command[3:]]
        elif stage == "starting":
            self.quirk.write_text("gated")
        elif stage == "handing_over":  # this cannot be continued, so the handover waits
            self.fragile = Stream(worker.url, {"max_tokens": 10**6}, "/v1/responses").after(1)
        said = {"starting": "is compiling", "handing_over": "handing over"}.get(stage, stage)
        self.reload = Reload(worker, command).reaches(said)

    def new(self):
        status = self.worker.status()
        return next(e for e in [*status["engines"], status["spare"]] if e and e["edition"] != "1")

    def go_on(self):
        self.gate.unlink()
        self.quirk.unlink(missing_ok=True)


@extended
@pytest.mark.parametrize("stage", ["reading", "importing", "starting", "handing_over", "arming"])
def test_the_serving_engine_may_die_at_any_stage(worker, tmp_path, stage):
    with Load(worker.url) as load:
        held_up = Stages(worker, tmp_path, stage)
        os.kill(worker.engine("active")["device_pids"][0], signal.SIGKILL)
        held_up.go_on()
        assert held_up.reload.result()["error"] is None
        load.for_a_while()
    assert keys_behind(load) == {KEY} and worker.armed()
    assert {engine["edition"] for engine in worker.status()["engines"]} == {"2"}


@extended
@pytest.mark.parametrize("victim", ["engine", "keeper", "reload"])
@pytest.mark.parametrize("stage", ["importing", "starting", "handing_over"])
def test_the_old_command_stays_if_the_new_engine_or_the_asker_dies(worker, tmp_path, stage, victim):
    before = held(worker)
    with Load(worker.url) as load:
        held_up = Stages(worker, tmp_path, stage)
        new = wait_for(lambda: len((new := held_up.new())["pids"]) > 1 and new)
        pids = {"engine": new["pids"][1], "keeper": new["pid"], "reload": held_up.reload.pid}
        os.kill(pids[victim], signal.SIGKILL)
        if victim != "reload":
            result = held_up.reload.result()
            assert "SIGKILL" in result["error"] and result["armed"]
        wait_for(lambda: not worker.status()["supervisor"]["reloading"], "the reload's end", 60)
        load.for_a_while()
    assert keys_behind(load) == {KEY} and worker.armed()["id"] == held_up.old["id"]
    assert not any(map(is_alive, new["pids"])) and held(worker) == before
    assert {engine["edition"] for engine in worker.status()["engines"]} == {"1"}
    assert stage != "handing_over" or held_up.fragile.is_alive()


@extended
@pytest.mark.parametrize("part", ["gms", "gateway"])
def test_a_sidecar_may_die_during_it(worker, tmp_path, part):
    before = held(worker)
    held_up = Stages(worker, tmp_path, "importing")
    assert "another reload" in Reload(worker, None).result()["error"]
    status = worker.status()
    os.kill((status["gms"][0] if part == "gms" else status["gateway"])["pid"], signal.SIGKILL)
    wait_for(lambda: "restarted" in worker.log and held(worker) == before)
    held_up.go_on()
    assert outcome(held_up.reload.result()) == ("shared", "kept", "continued") and is_sound(worker)
    wait_for(lambda: held(worker) == before)


@extended
def test_a_death_before_new_weights_serve_cuts_a_stream_and_restarts_the_rest(worker, tmp_path):
    held_up = Stages(worker, tmp_path, "starting", "--key", 7)
    whole = Stream(worker.url, {"prompt": "whole", "max_tokens": 1500, "stream": False})
    stream = Stream(worker.url, {"prompt": "s", "max_tokens": 10**6}).after(150)
    os.kill(held_up.old["device_pids"][0], signal.SIGKILL)
    held_up.go_on()
    assert outcome(held_up.reload.result())[:2] == ("new", "cold")
    assert stream.finished().error["code"] == 502
    assert stream.text() == expected("s", len(stream.events) - 1)
    assert whole.finished().text() == expected("whole", 1500, key=7)


@extended
def test_a_worker_that_is_stopped_during_it_leaves_nothing(worker, tmp_path):
    held_up = Stages(worker, tmp_path, "starting")
    assert worker.stop(signal.SIGTERM) == 0
    assert held_up.reload.result()["error"]
