"""Noting an engine's files in /dev/shm, so that its keeper can remove them after its death.

Python's resource tracker would, but it is killed with the rest of the engine.
"""

from contextlib import suppress
from multiprocessing import resource_tracker
from pathlib import Path

from shadow_core.base.folder import SHARED_FILE_NOTE
from shadow_core.in_engine import keeper_link
from shadow_core.in_engine.hooks import Hook, Original

_PREFIXES = {"shared_memory": "", "semaphore": "sem."}


def _note(name: str, kind: str) -> Path:
    engine = keeper_link.settings()
    file = _PREFIXES[kind] + name.lstrip("/") + SHARED_FILE_NOTE
    return Path(engine.dir, "engines", engine.engine, file)


def _register(original: Original, name: str, kind: str) -> None:
    with suppress(KeyError, OSError):
        _note(name, kind).touch()
    original(name, kind)


def _unregister(original: Original, name: str, kind: str) -> None:
    original(name, kind)
    with suppress(KeyError, OSError):
        _note(name, kind).unlink()


HOOKS = [
    Hook(f"{resource_tracker.__name__}:register", _register, fires=False),
    Hook(f"{resource_tracker.__name__}:unregister", _unregister, fires=False),
]
