"""The files that the user's command names, as they were at the start, for each engine to come.

They are kept in the memory of the process that the user first started, which lasts as long as the
worker. There nobody can edit or delete them.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from shadow_core.base import kernel
from shadow_core.in_engine import proposal
from shadow_core.in_engine.hooks import Original
from shadow_core.protocol import records
from shadow_core.protocol.engine import KeptFiles

VARIABLE = "SHADOW_ENGINE_SNAPSHOT"
LARGEST_FILE = 64 << 20


def _option(args: object, name: str) -> tuple[Any, str]:
    """The object that holds an option, whose name may have dots, and its name there."""
    *parents, last = name.split(".")
    for parent in parents:
        args = getattr(args, parent, None)
    return args, last


def values_of(*flags: str) -> Iterator[str]:
    """What the command line gives for these flags. Engines consume some before they parse it."""
    for word, following in zip(sys.argv, [*sys.argv[1:], ""], strict=True):
        flag, joined, value = word.partition("=")
        if flag in flags:
            yield value if joined else following


class Snapshot:
    """Made in the user's process."""

    def __init__(self) -> None:
        self.pinned: dict[str, str] = {}  # options that every engine is given
        self._files: dict[str, str] = {}
        self._options: list[str] = []
        self._variables: dict[str, str] = {}

    def keep(self, path: object) -> str | None:
        """Where the file can be read from now on. Options that take one often take text too."""
        if not (isinstance(path, str) and os.path.isfile(path)):
            return None
        if path not in self._files and os.path.getsize(path) <= LARGEST_FILE:
            with suppress(PermissionError):  # the engine will say so
                contents, fd = Path(path).read_bytes(), kernel.memory_file("shadow-engine-file")
                os.set_inheritable(fd, True)
                with open(fd, "wb", closefd=False) as copy:
                    copy.write(contents)
                self._files[path] = proposal.hold(fd)
        return self._files.get(path)

    def keep_named(self, args: argparse.Namespace, options: str, variables: str) -> None:
        """Keep `--config`, and the files that these options and variables name."""
        for path in values_of("--config"):
            self.keep(path)
        self._options = [n for n in options.split() if self.keep(getattr(*_option(args, n), None))]
        for name in variables.split():
            if copy := self.keep(os.environ.get(name)):
                self._variables[name] = copy

    def environment(self) -> dict[str, str]:
        kept = KeptFiles(self._files, self._options, self.pinned)
        return self._variables | {VARIABLE: records.encode(kept).decode()}


def _taken() -> KeptFiles:
    return records.decode(os.environ[VARIABLE], KeptFiles)


def copy_of(path: Any) -> Any:
    """In an engine: a file of the same name that has what `path` had at the worker's start."""
    from shadow_core.in_engine import keeper_link

    if (kept := _taken().files.get(path)) is None:
        return path
    contents = Path(kept).read_bytes()
    with suppress(OSError):  # code may look for files beside its own, so it moves only if it must
        if path.endswith(".py") and Path(path).read_bytes() == contents:
            return path
    link = keeper_link.connect()
    copy = Path(tempfile.mkdtemp(dir=link.folder.engines / link.engine), os.path.basename(path))
    copy.write_bytes(contents)
    return str(copy)


def read_config(original: Original, parser: Any, file_path: str) -> Any:
    """A hook for the method with which an engine reads `--config`."""
    return original(parser, copy_of(file_path))


def restore(args: argparse.Namespace) -> None:
    """In an engine: make its options what they were at the worker's start."""
    for name in _taken().options:
        owner, last = _option(args, name)
        setattr(owner, last, copy_of(getattr(owner, last)))
    vars(args).update(_taken().pinned)


def named_files(args: argparse.Namespace) -> dict[str, str]:
    """In an engine: the file that each option in the snapshot names."""
    return {name: getattr(*_option(args, name)) for name in _taken().options}
