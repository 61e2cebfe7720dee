"""The worker's folder: the only thing that its processes need to share."""

import fcntl
import hashlib
import os
import re
import shutil
import stat
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from shadow_core.base.errors import ShadowError

FORMAT = 2
MARKER = f"shadow-engine-{FORMAT}"
SHARED_FILES = Path("/dev/shm")
SHARED_FILE_NOTE = ".shm"  # NAME.shm in an engine's folder: the engine made SHARED_FILES/NAME


def _bases() -> list[Path]:
    fallback = Path(tempfile.gettempdir(), f"shadow-engine-{os.geteuid()}")
    runtime = Path(os.environ.get("XDG_RUNTIME_DIR", ""))
    usable = runtime.is_absolute() and os.access(runtime, os.W_OK)
    return [runtime / "shadow-engine", fallback] if usable else [fallback]


def default_path(port: int, uds: str | None) -> Path:
    base = _bases()[0]
    base.mkdir(mode=0o700, exist_ok=True)
    info = base.lstat()
    if info.st_uid != os.geteuid() or not stat.S_ISDIR(info.st_mode):
        raise ShadowError(f"{base} is not a folder of this user's; name another with --shadow-dir")
    return base / (f"uds-{hashlib.sha256(uds.encode()).hexdigest()[:8]}" if uds else str(port))


def try_lock(path: str | Path, mode: int = fcntl.LOCK_EX) -> int | None:
    """A descriptor that holds the lock on this file or folder, or None if it is taken."""
    fd = os.open(path, os.O_RDONLY if os.path.isdir(path) else os.O_RDONLY | os.O_CREAT, 0o600)
    try:
        fcntl.flock(fd, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        return None
    return fd


def is_locked(path: str | Path, shared_too: bool = False) -> bool:
    """Whether someone holds the exclusive lock on a path, or with `shared_too` any lock."""
    try:
        fd = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        fcntl.flock(fd, (fcntl.LOCK_EX if shared_too else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(fd)
    return False


def occupy(home: Path) -> int:
    """Show, for as long as the descriptor is open, that a process of this engine lives."""
    fd = os.open(home, os.O_RDONLY | os.O_DIRECTORY)
    fcntl.flock(fd, fcntl.LOCK_SH)
    return fd


def is_occupied(home: Path) -> bool:
    return is_locked(home, shared_too=True)


def remove_shared_files(home: Path) -> None:
    """Remove the shared memory files that a dead engine noted in its folder."""
    with suppress(OSError):
        for note in home.glob(f"*{SHARED_FILE_NOTE}"):
            (SHARED_FILES / note.name.removesuffix(SHARED_FILE_NOTE)).unlink(missing_ok=True)
            note.unlink(missing_ok=True)


def remove_home(home: Path) -> None:
    remove_shared_files(home)
    with suppress(OSError):  # out of sight first: half a folder would look like an unknown engine's
        home = home.rename(home.with_name(f".{home.name}.{os.getpid()}"))
    shutil.rmtree(home, ignore_errors=True)


class Folder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        try:
            self._fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise ShadowError(f"no worker in {path}: {error.strerror}") from None
        self.engines = self.path / "engines"
        self.history = self.path / "history.json"
        self.failed_start = self.path / "failed-start.json"
        self.crashes = self.path / "own-crash-reports"
        self.gateway_record = self.path / "gateway.json"
        # Through the descriptor, so that a deleted folder is not made again, open to others.
        self.responses = Path(f"/proc/self/fd/{self._fd}/stored-responses")

    @classmethod
    def create(cls, path: str | Path) -> Self:
        """Make the folder, or take an existing one that is safe to close to other users."""
        path = Path(path).expanduser().absolute()
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            info = path.stat()
            if info.st_uid != os.geteuid():
                raise ShadowError(f"{path} belongs to another user; name a new folder inside it")
            if stat.S_IMODE(info.st_mode) != 0o700:
                if set(os.listdir(path)) - {"lost+found"} and not any(path.glob("shadow-engine-?")):
                    raise ShadowError(
                        f"{path} holds other files and is open to other users; "
                        "name an empty or new folder"
                    )
                path.chmod(0o700)
            (path / MARKER).touch()
            (path / "engines").mkdir(exist_ok=True)
        except OSError as error:
            raise ShadowError(f"cannot use {path} as a worker's folder: {error.strerror}") from None
        return cls(path)

    @classmethod
    def find(cls, path: str | None) -> Self:
        """The folder named, or else that of this user's only running worker."""
        if path is not None:
            return cls(Path(path).expanduser())
        locks = [lock for base in _bases() for lock in base.glob("*/supervisor.lock")]
        running = sorted(str(lock.parent) for lock in locks if is_locked(lock))
        if not running:
            raise ShadowError("no worker runs in a default folder; name its folder with --dir")
        if len(running) > 1:
            raise ShadowError(f"several workers run; choose with --dir: {', '.join(running)}")
        return cls(running[0])

    def is_deleted(self) -> bool:
        """Then it stays lost to us: a new one of the same name would have another lock."""
        try:
            return not os.path.samestat(os.fstat(self._fd), self.path.stat())
        except FileNotFoundError:
            return True

    def term_record(self, engine: str) -> Path:
        return self.engines / engine / "term.json"

    def unshared(self, edition: str) -> Path:
        """It exists once that edition has tried the weights of the one before, in vain."""
        return self.path / f"edition-{edition}.unshared"

    def socket(self, name: str) -> str:
        """A socket's address in this process. Going through a descriptor keeps it short."""
        return f"/proc/self/fd/{self._fd}/{name}.sock"

    def keeper_socket(self, engine: str) -> str:
        return self.socket(f"engines/{engine}/keeper")

    def http_socket(self, engine: str, server: int = 0) -> str:
        return self.socket(f"engines/{engine}/http{server or ''}")

    def _listed(self, inside: str = "") -> list[str]:
        try:
            return sorted(os.listdir(f"/proc/self/fd/{self._fd}/{inside}"))
        except OSError:  # deleted, or we are out of descriptors for now
            return []

    def engine_ids(self) -> list[str]:
        return [name for name in self._listed("engines") if not name.startswith(".")]

    def remove_responses(self) -> None:
        shutil.rmtree(self.responses, ignore_errors=True)

    def devices(self) -> list[str]:
        sockets = (re.fullmatch(r"gms-(.+)\.sock", name) for name in self._listed())
        return [socket[1] for socket in sockets if socket]

    def claim(self, role: str) -> None:
        """Become this folder's only process of a role, for as long as this process lives."""
        while try_lock(self.path / f"{role}.lock") is None:  # one who looks has it for an instant
            if self.is_claimed(role):
                raise ShadowError(f"{self.path} is in use: its {role} is already running")
            time.sleep(0.01)

    def is_claimed(self, role: str) -> bool:
        return is_locked(self.path / f"{role}.lock")
