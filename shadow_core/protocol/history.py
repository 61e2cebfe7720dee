"""The worker's failovers: totals for metrics, and the last few in full."""

from shadow_core.base.folder import Folder, read_json, write_json
from shadow_core.protocol.transport import Message

RECENT = 20


def read(folder: Folder) -> Message:
    return read_json(folder.history) or {"causes": {}, "seconds": {}, "kept": 0, "recent": []}


def record(folder: Folder, failover: Message | None) -> None:
    """Note a promotion. The first is no failover, but the file shows that the worker has served."""
    history = read(folder)
    if failover is not None:
        causes, seconds = history["causes"], history["seconds"]
        causes[failover["cause"]] = causes.get(failover["cause"], 0) + 1
        for phase, milliseconds in failover["phases_ms"].items():
            seconds[phase] = seconds.get(phase, 0) + milliseconds / 1000
        history["kept"] += failover["cache"] == "kept"
        history["recent"] = [*history["recent"], failover][-RECENT:]
    write_json(folder.history, history)
