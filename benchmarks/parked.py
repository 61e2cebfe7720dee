"""Waiting for a shadow, and what it costs while it is parked."""

import asyncio
import json
import subprocess
import sys
import time
import timeit
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.server import Server
from shadow_core.base.folder import Folder
from shadow_core.monitoring import overview

Result = dict[str, Any]


def nvidia_smi(query: str) -> list[list[str]]:
    with suppress(FileNotFoundError):
        output = subprocess.check_output(["nvidia-smi", query, "--format=csv,noheader,nounits"])
        return [line.split(", ") for line in output.decode().splitlines()]
    return []


def host_ms() -> float:
    """A fixed job for one core. On a shared host its time varies, and pauses vary with it."""
    return 1000 * min(timeit.repeat(lambda: {str(n): n for n in range(20_000)}, number=1))


def own_host_bytes(pids: list[int]) -> int:
    return sum(psutil.Process(pid).memory_full_info().uss for pid in pids)


def gpu_gib() -> float | None:
    rows = nvidia_smi("--query-gpu=memory.used")
    return int(rows[0][0]) / 1024 if rows else None


async def healthy(folder: Folder) -> Result:
    """The worker's status. It would retry a shadow that cannot start for ever, but we must not."""
    state = await overview.gather(folder)
    if (supervisor := state["supervisor"]) and supervisor["failed_starts"]:
        raise SystemExit(f"a shadow failed to start: {supervisor['last_error']}")
    return state


async def armed(server: Server, folder: Folder) -> Result:
    """The active engine, once a shadow is parked."""
    while True:
        roles = {engine["role"]: engine for engine in (await healthy(folder))["engines"]}
        if roles.keys() >= {"active", "shadow"}:
            return dict(roles["active"])
        await server.pause()
        await asyncio.sleep(0.4)


async def spare_is_ready(server: Server, folder: Folder) -> None:
    """Unless the command turns it off. Prints the host memory that only it holds."""
    while "--shadow-no-spare" not in server.args.command:
        if (spare := (await healthy(folder))["spare"]) and spare["device_pids"]:
            held = own_host_bytes(spare["pids"])
            return print(f"benchmark: the spare holds {held / 2**30:.2f} GiB of host memory")
        await server.pause()
        await asyncio.sleep(0.4)
    return None


def shadow_pids(state: Result) -> list[int]:
    (shadow,) = (engine for engine in state["engines"] if engine["role"] == "shadow")
    return list(shadow["pids"])


async def parked_cpu(folder: Folder, seconds: float) -> dict[str, float]:
    """Percent of a core over all of the shadow's processes, by the names of their threads."""
    pids = shadow_pids(await overview.gather(folder))

    def used() -> Counter[str]:
        nanoseconds: Counter[str] = Counter()
        for thread in (t for pid in pids for t in Path(f"/proc/{pid}/task").iterdir()):
            with suppress(OSError):
                name = (thread / "comm").read_text().strip()
                nanoseconds[name] += int((thread / "schedstat").read_text().split()[0])
        return nanoseconds

    await asyncio.sleep(2)  # engines spin for a moment after their last request
    before = used()
    await asyncio.sleep(seconds)
    shares = {name: round(spent / seconds / 1e7, 3) for name, spent in (used() - before).items()}
    return {"all": round(sum(shares.values()), 2), **shares}


async def parked_gib(server: Server, folder: Folder) -> float | None:
    """The GPU memory that ending the shadow frees. The worker must be idle, and is of no use after.

    Its growth would not do: it begins to grow at the death, when the other engines' use changes.
    """
    await armed(server, folder)
    state, before = await overview.gather(folder), gpu_gib()
    processes = [psutil.Process(pid) for pid in shadow_pids(state)]
    supervisor = psutil.Process(state["supervisor"]["pid"])
    for process in (supervisor, *supervisor.children()):  # or the next shadow would start
        process.suspend()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    await asyncio.to_thread(psutil.wait_procs, processes, 3)
    return before and before - (gpu_gib() or 0)


async def reloading(folder: Folder) -> Result:
    """What `reload` says of the same command, and for how long the worker has no shadow."""
    words = "-m", "shadow_core.cli", "reload", "--json", "--dir", folder.path
    command = await asyncio.create_subprocess_exec(sys.executable, *words, stdout=subprocess.PIPE)
    output, unarmed = asyncio.create_task(command.communicate()), 0.0
    while not output.done():
        began = time.monotonic()
        await asyncio.wait([output], timeout=0.3)
        if not (await overview.gather(folder))["armed"]:
            unarmed += time.monotonic() - began
    report: Result = json.loads(output.result()[0])
    if report["error"]:
        raise SystemExit(f"the reload failed: {report['error']}")
    return report | {"unarmed_s": round(unarmed, 1)}
