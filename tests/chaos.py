"""Kill and stop random processes of a worker at random moments, under load.

python -m tests.chaos --faults 1000
python -m tests.chaos --faults 20 --engine vllm
"""

import argparse
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from tests.harness import STANDIN, Load, Worker, is_alive, wait_for
from tests.plugins import setups

TOKENS = 30


def footprint(worker):
    """What must be the same after any number of faults, once the worker is whole again."""
    status = worker.status()
    if not (status["armed"] and status["gms"] and status["gateway"]):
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


def strike(worker, chance, tally):
    """Returns the pid that it signalled, if it found one."""
    status = worker.status()
    parts = [(engine["role"], engine["pids"]) for engine in status["engines"]] * 3
    parts += [("gms", [gms["pid"]]) for gms in status["gms"]]
    parts += [("gateway", [gateway["pid"]]) for gateway in [status["gateway"]] if gateway]
    if not parts:
        return None
    role, pids = chance.choice(parts)
    (number,) = chance.choices([signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP], [7, 1, 1])
    with suppress(psutil.NoSuchProcess):
        victim = psutil.Process(chance.choice(pids))
        if worker.pid in (parent.pid for parent in victim.parents()):  # pids are reused
            victim.send_signal(number)
            tally[f"{number.name} {role}"] += 1
            return victim.pid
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


def run(worker, faults, seed, **body):
    """Returns how many faults and answers there were of each kind."""
    chance, tally = random.Random(seed), Counter()
    began = time.monotonic()
    worker.armed()
    start_time = (time.monotonic() - began) / 2
    prompts = [Load.prompt(client, number) for client in range(4) for number in range(5)]
    right = {p: worker.complete(p, TOKENS, **body)["choices"][0]["text"] for p in prompts}
    before, memory = settled_footprint(worker), psutil.Process(worker.pid).memory_info().rss
    referee, seen = Referee(worker), set()
    with Load(worker.url, max_tokens=TOKENS, **body) as load:
        while tally.total() < faults:
            worker.check_alive()
            seen.update(psutil.Process(worker.pid).children(recursive=True))
            strike(worker, chance, tally)
            match chance.choices(["promotion", "start", "armed"], [2, 2, 3])[0]:
                case "promotion":
                    time.sleep(chance.uniform(0, 0.02))
                case "start":
                    time.sleep(chance.uniform(0, start_time))
                case "armed":
                    time.sleep(0.1)
                    worker.armed()
        load.for_a_while(timeout=3 * worker.patience)
    answers = Counter(outcome(stream, right[stream.prompt]) for stream in load.streams)
    assert settled_footprint(worker) == before
    referee.over.set()
    assert not referee.fouls
    lost_gateways = sum(count for fault, count in tally.items() if fault.endswith("gateway"))
    assert answers["connection lost"] <= 8 * lost_gateways
    assert psutil.Process(worker.pid).memory_info().rss < memory + (8 << 20)
    family = set(worker.family())
    assert not [p for p in seen if p.is_running() and is_alive(p.pid) and p.pid not in family]
    return {
        "faults": dict(tally),
        "answers": dict(answers),
        "failovers": worker.status()["failovers"],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--engine", choices=["standin", "vllm", "sglang"], default="standin")
    args = parser.parse_args()
    home = Path(tempfile.mkdtemp(prefix="chaos-"))
    print("logs in", home, flush=True)
    if args.engine == "standin":
        worker, body = Worker([*STANDIN, "--shadow-hang-timeout", 2], home, patience=60), {}
    else:
        command = getattr(setups, args.engine)()
        worker = Worker(command, home, setups.ENV, patience=setups.PATIENCE)
        body = {"model": setups.CHAT_MODEL, "temperature": 0}
    try:
        print(run(worker, args.faults, args.seed, **body))
    finally:
        worker.stop()
