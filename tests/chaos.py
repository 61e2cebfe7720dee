"""Harm random parts of a worker at random moments, under load, and then stop it.

python -m tests.chaos --faults 1000
python -m tests.chaos --faults 20 --engine vllm [-- --tensor-parallel-size 2]
"""

import argparse
import os
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.harness import (
    STANDIN,
    Load,
    Stream,
    Worker,
    cli,
    delete,
    is_alive,
    wait_for,
    without_descriptors,
)
from tests.plugins import setups
from tests.plugins.deadly import deadly

TOKENS = 30
CLIENTS = 4
DRAIN_REFUSALS = 20  # for each client: it asks 20 times a second while a gateway drains
NOTICED_WITHIN = 15  # seconds for a stopped process to be found, and for its requests to fail


class Fault(NamedTuple):
    kind: str
    part: str
    at: float


def footprint(worker):
    """What must be the same after any number of faults, once the worker is whole again."""
    status = worker.status()
    spare = status["spare"]
    if not (
        status["armed"] and status["gms"] and status["gateway"] and spare and spare["device_pids"]
    ):
        return None
    with suppress(psutil.NoSuchProcess):
        return {
            "processes": len(worker.family()),
            "supervisor's descriptors": psutil.Process(worker.pid).num_fds(),
            "GMS's descriptors": psutil.Process(status["gms"][0]["pid"]).num_fds(),
            "gateway's descriptors": psutil.Process(status["gateway"]["pid"]).num_fds(),
            "GMS's bytes": status["gms"][0]["bytes"],
            "engines' folders": len(list((worker.folder / "engines").iterdir())),
        }


def settled_footprint(worker):
    """One that stays for longer than idle connections do."""
    seen = [None, 0]

    def settled():
        worker.check_alive()
        if (now := footprint(worker)) != seen[0]:
            seen[:] = now, time.monotonic()
        time.sleep(0.3)
        return time.monotonic() - seen[1] > 4.5 and now

    return wait_for(settled, "the worker to be whole", 3 * worker.patience)


class Referee(threading.Thread):
    """Notes any moment at which two engines serve."""

    def __init__(self, worker):
        super().__init__(daemon=True)
        self.worker, self.fouls, self.over = worker, [], threading.Event()
        self.start()

    def active(self):
        return {e["id"] for e in self.worker.status()["engines"] if e["role"] == "active"}

    def run(self):
        while not self.over.wait(0.05):
            # A status is not of one instant, so one engine may answer just before it dies.
            if len(first := self.active()) > 1 and len(first & self.active()) > 1:
                self.fouls.append(first)


def ours(worker, pid):
    victim = psutil.Process(pid)
    if worker.pid not in (pid, *(parent.pid for parent in victim.parents())):  # pids are reused
        raise psutil.NoSuchProcess(pid)
    return victim


def send_a_signal(worker, chance, parts):
    role, pids = chance.choice(parts)
    (number,) = chance.choices([signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP], [7, 1, 1])
    ours(worker, chance.choice(pids)).send_signal(number)
    return number.name, role


def delete_a_file(worker, chance, _):
    delete(chance.choice(sorted(worker.folder.rglob("*"))))
    return "deleted", "folder"


def take_the_descriptors(worker, chance, parts):
    role, pids = chance.choice([*parts, ("supervisor", [worker.pid])])
    with without_descriptors(ours(worker, pids[0]).pid):
        time.sleep(chance.uniform(0, 0.5))
    return "no descriptors", role


def freeze_all(worker, chance, _):
    running = [ours(worker, pid) for pid in worker.family()]
    running = [process for process in running if process.status() != psutil.STATUS_STOPPED]
    for number in (signal.SIGSTOP, signal.SIGCONT):
        for process in running:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        time.sleep(chance.uniform(0, 3) * (number == signal.SIGSTOP))
    return "frozen", "worker"


def switch_over(worker, chance, _):
    cli("switchover", "--dir", worker.folder, *["--force"] * chance.randrange(2))
    return "switchover", "worker"


class Culprits:
    """Requests that kill engines. `body` makes one from a name and whether it strikes late."""

    def __init__(self, body):
        self.body, self.streams = body, []

    def send(self, worker, chance, _):
        # One that strikes in the first step of another suspect's trial would be taken for it.
        if any(stream.is_alive() for stream in self.streams) or suspects_wait(worker):
            raise LookupError
        late = chance.random() < 0.3
        body = self.body(f"culprit {len(self.streams)}", late)
        self.streams += [Stream(worker.url, body) for _ in range(chance.randint(1, 2))]
        return "culprit", "in mid-answer" if late else "at its first step"


class BadSteps:
    """The stand-in's next step writes over its KV memory or not, and then fails or hangs."""

    def __init__(self, file, culprits):
        self.file, self.culprits = file, culprits

    def cause(self, worker, chance, _):
        worker.armed()
        time.sleep(1.5)  # or a suspect that is on trial would be taken for the cause
        if any(stream.is_alive() for stream in self.culprits.streams) or suspects_wait(worker):
            raise LookupError
        damage = chance.choice(["", "!flip 0", "!fill"])
        end = chance.choice(["!illegal", "!segfault", "!hang", "!crash"])
        active, draft = worker.armed()["id"], self.file.with_name("draft")
        draft.write_text(f"{damage},{end}")
        draft.rename(self.file)
        worker.wait_for_role("active", other_than=active)
        wait_for(lambda: not self.file.exists())
        return end, damage or "no damage"


def suspects_wait(worker):
    return (worker.status()["suspects"] or {}).get("waiting")


def deadly_to_the_standin(name, late):
    return {"prompt": name, "max_tokens": TOKENS, "fault": "!illegal", "fault_at": 10 * late}


def deadly_to(engine, body):
    def make(name, late):
        ending = engine.regex(f"[a-z]{{20}}{deadly.TEXT}[a-z]+") if late else {}
        return body | {"prompt": name + deadly.TEXT * (not late), "max_tokens": TOKENS} | ending

    return make


FAULTS = {
    send_a_signal: 28,
    delete_a_file: 5,
    take_the_descriptors: 4,
    switch_over: 2,
    freeze_all: 1,
}
CULPRIT_WEIGHT = BAD_STEP_WEIGHT = 4


def strike(worker, chance, harms):
    """None if its victim was gone, or it must wait."""
    status = worker.status()
    parts = [(engine["role"], engine["pids"]) for engine in status["engines"]] * 3
    parts += [("spare", spare["pids"]) for spare in [status["spare"]] if spare]
    parts += [("gms", [gms["pid"]]) for gms in status["gms"]]
    parts += [("gateway", [gateway["pid"]]) for gateway in [status["gateway"]] if gateway]
    (harm,), at = chance.choices([*harms], [*harms.values()]), time.monotonic()
    with suppress(psutil.NoSuchProcess, OSError, LookupError):
        return Fault(*harm(worker, chance, parts), at)
    return None


def outcome(stream, right):
    """Each answer is right, or is a right beginning and then plainly a failure."""
    text = stream.text()
    assert right.startswith(text), f"wrong tokens: {text!r} for {right!r}"
    if stream.status == 200 and stream.done and not stream.error:
        assert text == right, f"a short answer passed for whole: {text!r}"
        return "right"
    if stream.error:
        return f"error {stream.error['code']}"
    assert stream.broken is not None, f"a stream just stopped: {stream.status} {stream.events}"
    return "connection lost"


def check_failures(outcomes, faults):
    """Each failed request needs a fault that may cause its sort, and no fault causes many."""

    def near(stream, wanted):
        during = (f for f in faults if stream.began - NOTICED_WITHIN < f.at < stream.ended)
        return [fault for fault in during if wanted(fault)]

    def ends_gateway(fault):
        return fault.part == "gateway" and fault.kind != "SIGTERM"

    def drains(fault):
        return fault.kind == "SIGTERM" and fault.part == "gateway"

    rules = {  # what may cause it, and how many one may cause
        "connection lost": (lambda fault: ends_gateway(fault) or drains(fault), 2 * CLIENTS),
        "error 503": (drains, DRAIN_REFUSALS * CLIENTS),
    }
    for sort, count in Counter(outcomes.values()).items():
        if sort != "right":
            assert sort in rules, f"{count} requests ended with {sort}"
            causes, most = rules[sort]
            assert count <= CLIENTS + most * sum(map(causes, faults)), (sort, count)
            for stream in (stream for stream in outcomes if outcomes[stream] == sort):
                assert near(stream, causes), (sort, stream.error, stream.broken)


def check_culprits(streams, faults):
    """Each gets 422, unless the gateway ended first or other faults brought it to eight deaths."""
    ends = Counter()
    for stream in streams:
        assert not stream.done, "a culprit was answered"
        ends[end := stream.error["code"] if stream.error else "connection lost"] += 1
        during = [f for f in faults if stream.began - NOTICED_WITHIN < f.at < stream.ended]
        worn_out = end == 503 and "8 engine deaths" in stream.error["message"]
        assert end == 422 or worn_out or any(f.part == "gateway" for f in during), stream.error
    return dict(ends)


def run(worker, count, seed, deadly_body=deadly_to_the_standin, bad_step=None, **body):
    """Returns how many faults and answers there were of each kind."""
    chance, faults = random.Random(seed), []
    began = time.monotonic()
    worker.armed()
    start_time = (time.monotonic() - began) / 2
    prompts = [Load.prompt(client, number) for client in range(CLIENTS) for number in range(5)]
    right = {p: worker.complete(p, TOKENS, **body)["choices"][0]["text"] for p in prompts}
    before, memory = settled_footprint(worker), psutil.Process(worker.pid).memory_info().rss
    referee, seen, culprits = Referee(worker), set(), Culprits(deadly_body)
    first = {culprits.send: CULPRIT_WEIGHT}  # so that even a short run has one
    harms = FAULTS | first
    if bad_step is not None:
        harms[BadSteps(bad_step, culprits).cause] = BAD_STEP_WEIGHT
    with Load(worker.url, CLIENTS, max_tokens=TOKENS, **body) as load:
        while len(faults) < count:
            worker.check_alive()
            seen.update(psutil.Process(worker.pid).children(recursive=True))
            faults += filter(None, [strike(worker, chance, harms if faults else first)])
            match chance.choices(["promotion", "start", "armed"], [2, 2, 3])[0]:
                case "promotion":
                    time.sleep(chance.uniform(0, 0.02))
                case "start":
                    time.sleep(chance.uniform(0, start_time))
                case "armed":
                    time.sleep(0.1)
                    worker.armed()
        wait_for(
            lambda: not any(s.is_alive() for s in culprits.streams), "422", 9 * worker.patience
        )
        load.for_a_while(timeout=3 * worker.patience)
    assert settled_footprint(worker) == before
    referee.over.set()
    assert not referee.fouls
    assert psutil.Process(worker.pid).memory_info().rss < memory + (8 << 20)
    family, failovers = set(worker.family()), worker.status()["failovers"]
    assert not [p for p in seen if p.is_running() and is_alive(p.pid) and p.pid not in family]
    outcomes = {stream: outcome(stream, right[stream.prompt]) for stream in load.streams}
    check_failures(outcomes, faults)

    with Load(worker.url, CLIENTS, max_tokens=TOKENS, **body) as last:
        last.for_a_while(timeout=worker.patience)
        assert worker.stop(signal.SIGTERM) == 0
    assert {outcome(s, right[s.prompt]) for s in last.streams if s.status == 200} == {"right"}
    return {
        "faults": dict(Counter(f"{fault.kind}: {fault.part}" for fault in faults)),
        "answers": dict(Counter(outcomes.values())),
        "culprits": check_culprits(culprits.streams, faults),
        "failovers": failovers,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--engine", choices=["standin", "vllm", "sglang"], default="standin")
    parser.add_argument("flags", nargs="*", help="for a real engine")
    args = parser.parse_args()
    home = Path(tempfile.mkdtemp(prefix="chaos-"))
    os.nice(19)  # or whatever else runs here would starve a start, whose priority is lowered
    print("logs in", home, flush=True)
    if args.engine == "standin":
        command = [*STANDIN, "--shadow-hang-timeout", 2, "--quirks", home / "quirk"]
        worker, body = (
            Worker(command, home, patience=60, spare=True),
            {"bad_step": home / "quirk.step"},
        )
    else:
        command = [*getattr(setups, args.engine)(), *args.flags]
        env = setups.sglang_ranks(args.flags)
        worker = setups.RealWorker(command, home, env, ["deadly"], spare=True)
        body = {"model": setups.CHAT_MODEL, "temperature": 0}
        engine = next(engine for engine in setups.ENGINES if engine.name == args.engine)
        body = body | {"deadly_body": deadly_to(engine, body)}
    try:
        print(run(worker, args.faults, args.seed, **body))
    finally:
        worker.stop()
