"""Crash reports: a file for each death of an engine, in a format that outlasts its writer.

No record of the protocol's is used here, so that a change there cannot alter these files. A field
may be added if it has a default. Any other change needs a new `FORMAT`, and a way to read the old.
"""

import fcntl
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from shadow_core.base.errors import ShadowError

FORMAT = 1
MAX_REPORTS = 50
MAX_BYTES = 160 << 10  # which the limits below keep to, even if JSON doubles every byte
MAX_REQUESTS, MAX_STACKS = 16, 4
_NAME = re.compile(r"crash-[0-9a-f]{16}\.json")
_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def _clip(text: str, size: int) -> str:
    """Safe for a terminal, and without its middle if it has more bytes than this."""
    data = _UNPRINTABLE.sub(" ", text).encode(errors="replace")
    if len(data) > size:
        data = data[: size // 4] + b" [...] " + data[size // 4 + 7 - size :]
    return data.decode(errors="ignore")


class Takeover(Struct):
    to: str
    cache: str
    milliseconds: float


class Clients(Struct):
    """What became of the requests that were in flight."""

    continued: int
    resent: int
    failed: int
    suspected: int
    suspects: list[str]
    failures: list[str]


class Crash(Struct, kw_only=True):
    format: int = FORMAT
    time: float
    worker: str  # its address
    engine: str
    role: str
    cause: str
    reason: str
    traceback: str | None = None
    stacks: dict[str, str] = {}  # by process id
    takeover: Takeover | None = None
    clients: Clients | None = None

    def trim(self) -> None:
        self.worker, self.reason = _clip(self.worker, 400), _clip(self.reason, 2500)
        self.traceback = self.traceback and _clip(self.traceback, 16_000)
        stacks = list(self.stacks.items())[:MAX_STACKS]
        self.stacks = {pid: _clip(stack, 8000) for pid, stack in stacks}
        for requests in (self.clients.suspects, self.clients.failures) if self.clients else ():
            requests[:] = [_clip(request, 800) for request in requests[:MAX_REQUESTS]]


class _Head(Struct):
    format: int


def prepare(folder: str) -> None:
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
    except OSError as error:
        raise ShadowError(f"cannot keep crash reports in {folder}: {error.strerror}") from None
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        raise ShadowError(f"cannot keep crash reports in {folder}: this user may not write there")


def files(folder: Path) -> list[Path]:
    return [folder / name for name in os.listdir(folder) if _NAME.fullmatch(name)]


def read(path: Path) -> Crash:
    try:
        data = path.read_bytes()
        if (theirs := msgspec.json.decode(data, type=_Head).format) != FORMAT:
            raise ShadowError(f"{path} is in format {theirs}; this shadow-engine reads {FORMAT}")
        return msgspec.json.decode(data, type=Crash)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise ShadowError(f"{path} is no crash report: {error}") from None


def write(folder: Path, id: str, crash: Crash, news: dict[str, Any]) -> None:
    """Add `news` to the report, which begins as `crash`. Two keepers each know a part of it."""
    folder.mkdir(0o700, exist_ok=True)
    path, draft = folder / f"crash-{id}.json", folder / ".crash-draft"
    lock = os.open(folder / ".crash-lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with suppress(ShadowError):
            crash = read(path)
        (crash := msgspec.structs.replace(crash, **news)).trim()
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(msgspec.json.format(msgspec.json.encode(crash)) + b"\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
        for old in sorted(files(folder), key=os.path.getmtime)[:-MAX_REPORTS]:
            old.unlink()
    finally:
        os.close(lock)
