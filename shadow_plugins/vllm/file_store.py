"""`ExampleConnector` keeps a prompt's KV in a folder, and takes any folder that exists as whole."""

import os
import shutil
import tempfile
from typing import Any

from shadow_core.in_engine import plugin
from shadow_core.in_engine.hooks import Original

NAME = "ExampleConnector"
_drafts: dict[str, str] = {}  # by the folder that each will be


def watch(store: Any) -> None:
    for wrapper in (name_folder, finish_saves, count_hits):
        plugin.hooks().attach(store, wrapper)


def name_folder(original: Original, *args: Any, **kwargs: Any) -> str:
    wants_it_made = kwargs.pop("create_folder", False)
    folder: str = original(*args, **kwargs)
    if not wants_it_made or os.path.exists(folder):
        return folder
    if folder not in _drafts:
        os.makedirs(parent := os.path.dirname(folder), exist_ok=True)
        _drafts[folder] = tempfile.mkdtemp(prefix=".unfinished-", dir=parent)
    return _drafts[folder]


def finish_saves(original: Original) -> None:
    original()
    while _drafts:
        folder, draft = _drafts.popitem()
        try:
            os.rename(draft, folder)
        except OSError:  # another worker was first
            shutil.rmtree(draft)


def count_hits(original: Original, *args: Any, **kwargs: Any) -> tuple[int, bool]:
    """It gives a count below zero where more is cached than stored, as of a continued request."""
    count, is_async = original(*args, **kwargs)
    return max(count, 0), is_async
