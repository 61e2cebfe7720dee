"""Making an engine's Prometheus metrics its own, and about clients' requests alone."""

import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from shadow_core.base.folder import is_locked, try_lock
from shadow_core.in_engine.hooks import Hook, Original

FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_PREFIX = "shadow-engine-metrics-"

_counts: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def _note(original: Original, metric: Any, *args: Any, **kwargs: Any) -> None:
    original(metric, *args, **kwargs)
    if {"Counter", "Histogram", "Summary"} & {kind.__name__ for kind in type(metric).__mro__}:
        fields = (field if isinstance(field, list) else [field] for field in vars(metric).values())
        _counts[metric] = [v for field in fields for v in field if hasattr(v, "set_exemplar")]


HOOK = Hook(
    "prometheus_client.metrics:MetricWrapperBase.__init__", _note, fires=False, optional=True
)


def forget() -> None:
    """Zero all that this process has counted. Gauges say how things stand, and are left."""
    for values in list(_counts.values()):
        for value in values:
            if value.get():
                value.set(0.0)


def keep_apart(needed: bool = False) -> None:
    """Where metrics go through a folder, give this engine one of its own, and clear dead ones'.

    It is not in the worker's folder, whose loss or filling up must not reach a serving engine.
    """
    base = os.environ.get(FOLDER_VARIABLE) or (tempfile.gettempdir() if needed else None)
    if base is None or not os.path.isdir(base):
        return
    for other in Path(base).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if other.lstat().st_uid == os.geteuid() and not is_locked(other):
                shutil.rmtree(other)
    draft = Path(tempfile.mkdtemp(prefix=f".{_PREFIX}", dir=base))
    try_lock(draft)  # for as long as this process lives
    os.environ[FOLDER_VARIABLE] = str(draft.rename(draft.with_name(draft.name[1:])))
