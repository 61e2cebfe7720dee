"""Values in files, for the next engine to find, within a bound."""

import hashlib
import os
import time
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

from shadow_core.base.logs import log

_PARTIAL = ".partial"


def name_of(key: str) -> str:
    """Clients may choose a key."""
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:32]


def files_in(folder: Path) -> list[Path]:
    with suppress(OSError):
        return [path for path in folder.iterdir() if path.name != _PARTIAL and path.is_file()]
    return []


def read(path: Path) -> bytes | None:
    with suppress(OSError):
        return path.read_bytes()
    return None


def remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def write(path: Path, data: bytes) -> None:
    """All or nothing. If it raises the file is gone, since what it held is no longer true."""
    partial = path.with_name(_PARTIAL)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(data)
        partial.rename(path)
    except OSError:
        remove(partial)
        remove(path)
        raise


class Shelf:
    """Past the bound, the values that were used longest ago are dropped.

    Any engine may read, and the active one writes. What it cannot write stays in its memory.
    """

    def __init__(self, folder: Path, max_bytes: int, max_count: int) -> None:
        self._folder, self._max_bytes, self._max_count = folder, max_bytes, max_count
        self._sizes: OrderedDict[str, int] = OrderedDict()
        self._bytes = 0
        self._unwritten: dict[str, bytes] = {}

    def get(self, key: str) -> bytes | None:
        name = name_of(key)
        if name in self._sizes:
            self._sizes.move_to_end(name)
        if name in self._unwritten:
            return self._unwritten[name]
        self._touch(name)
        return read(self._folder / name)

    def put(self, key: str, data: bytes) -> None:
        if len(data) > self._max_bytes:
            log.warning("a response of %d bytes is too large to be stored", len(data))
            return self.discard(key)
        name, was_failing = name_of(key), bool(self._unwritten)
        self._forget(name)
        self._sizes[name], self._unwritten[name] = len(data), data
        self._bytes += len(data)
        self._trim()
        try:
            while self._unwritten:
                name = next(reversed(self._unwritten))
                write(self._folder / name, self._unwritten[name])
                self._touch(name)
                del self._unwritten[name]
        except OSError as error:
            if not was_failing:
                log.warning("a takeover would lose new stored responses: %s", error.strerror)
        return None

    def discard(self, key: str) -> None:
        self._drop(name_of(key))

    def survey(self) -> list[tuple[str, int]]:
        """Each file's name and size, the latest first. It may run on another thread."""
        found = []
        for path in files_in(self._folder):
            with suppress(OSError):
                info = path.stat()
                found.append((info.st_mtime_ns, path.name, info.st_size))
        return [(name, size) for _, name, size in sorted(found, reverse=True)]

    def adopt(self, surveyed: list[tuple[str, int]]) -> None:
        """Count what earlier engines left against the bound."""
        for name, size in surveyed:
            if name not in self._sizes:
                self._sizes[name] = size
                self._sizes.move_to_end(name, last=False)
                self._bytes += size
        self._trim()

    def _touch(self, name: str) -> None:
        with suppress(OSError):  # the kernel's own times are too coarse to order files by
            os.utime(self._folder / name, ns=(time.time_ns(),) * 2)

    def _forget(self, name: str) -> None:
        self._bytes -= self._sizes.pop(name, 0)
        self._unwritten.pop(name, None)

    def _drop(self, name: str) -> None:
        self._forget(name)
        remove(self._folder / name)

    def _trim(self) -> None:
        while self._bytes > self._max_bytes or len(self._sizes) > self._max_count:
            self._drop(next(iter(self._sizes)))
