"""One rank's offloaded KV, in host memory that all engines of a worker have in common.

A *chunk* is what the engine offloads at once. Its row in the tier's own journal has its key and a
CRC of its bytes, so whatever an earlier engine was doing to it, it is whole if they match.
"""

import struct
import threading
import zlib
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from shadow_core.base.errors import ShadowError
from shadow_core.journal.rows import Journal, Units
from shadow_core.pages.backend import round_up

_ROW = struct.Struct("<8sI44p")  # the origin, the CRC and the key
_WIDTH = _ROW.size // 8
THREADS = 4
_CHECKED_AT_ONCE = 256
_MOST_PINNED_AT_ONCE = 64 << 30


def whole_on_all(proofs: Sequence[dict[int, bytes]]) -> dict[bytes, int]:
    """From what each rank has `proven`: the chunks on which all agree, by key and oldest first."""
    first, *others = proofs
    return {key: n for n, key in first.items() if all(other.get(n) == key for other in others)}


class HostTier:
    """Until `open`, the memory may be another engine's, and nothing of it is read or written."""

    def __init__(self, memory: Any, count: int, length: int, parts: int = 1) -> None:
        """A chunk may lie in several parts, such as one among the keys and one among the values."""
        self._journal = Journal(memory, count, _WIDTH)
        start = round_up(Journal.size(count, _WIDTH))
        self.chunks = np.frombuffer(memory, np.int8, count * length, start).reshape(count, length)
        self._parts = self.chunks.reshape(parts, count, -1)
        self._origin: bytes | None = None
        self._threads = ThreadPoolExecutor(THREADS, "shadow-host-tier")
        self._lock = threading.Lock()
        self._ticket, self._tickets = 0, np.zeros(count, np.int64)  # of each chunk's last claim
        self._checks: list[Future[dict[int, bytes]]] = []

    @staticmethod
    def size(count: int, length: int) -> int:
        return round_up(Journal.size(count, _WIDTH)) + round_up(count * length)

    def pin(self) -> None:
        """A copy may not span two registrations, so each is of whole chunks."""
        import torch

        step = max(_MOST_PINNED_AT_ONCE // self.chunks.shape[1], 1)
        for start in range(0, len(self.chunks), step):
            piece = self.chunks[start : start + step]
            if error := int(torch.cuda.cudart().cudaHostRegister(piece.ctypes.data, piece.size, 0)):
                raise ShadowError(f"cannot pin the memory for offloading: CUDA error {error}")

    def open(self, origin: bytes, after_fault: bool) -> None:
        """Call once earlier engines are gone. Chunks of another `origin` mean something else."""
        journal, self._origin = self._journal, origin
        if not journal.valid:
            journal.format()
        _, units, payloads = journal.changes()
        if after_fault:  # recent sums may have been taken of what the fault left
            is_recent = journal.kept()[1][units]
            journal.claim(units[is_recent])
            units, payloads = units[~is_recent], payloads[~is_recent]
        journal.settle()
        rows = [*zip(units.tolist(), _ROW.iter_unpack(payloads.tobytes()), strict=True)]
        self._checks = [
            self._threads.submit(self._check, rows[start : start + _CHECKED_AT_ONCE])
            for start in range(0, len(rows), _CHECKED_AT_ONCE)
        ]

    def _check(self, rows: list[tuple[int, tuple[bytes, int, bytes]]]) -> dict[int, bytes]:
        return {
            unit: key
            for unit, (origin, crc, key) in rows
            if origin == self._origin and crc == self._crc(unit)
        }

    def _crc(self, unit: int) -> int:
        crc = 0
        for part in self._parts[:, unit]:
            crc = zlib.crc32(part.data, crc)
        return crc

    @property
    def is_checked(self) -> bool:
        return all(check.done() for check in self._checks)

    def proven(self) -> dict[int, bytes] | None:
        """The key of each whole chunk, oldest first. None until all have been checked."""
        if not self.is_checked:
            return None
        checks, self._checks = self._checks, []
        return {unit: key for check in checks for unit, key in check.result().items()}

    def claim(self, units: Units) -> int:
        """Call before a copy into these begins. Returns its ticket."""
        with self._lock:
            self._ticket += 1
            self._tickets[units] = self._ticket
            self._journal.claim(units)
            return self._ticket

    def written(self, units: Units, keys: Sequence[bytes], ticket: int = 0) -> Future[None]:
        """Call once that copy has ended. It needs no ticket if nothing has claimed them since."""
        return self._threads.submit(self._record, units, keys, ticket or self._ticket)

    def _record(self, units: Units, keys: Sequence[bytes], ticket: int) -> None:
        for unit, key in zip(units.tolist(), keys, strict=True):
            if self._tickets[unit] <= ticket:
                row = _ROW.pack(self._origin, self._crc(unit), key)
                with self._lock:
                    if self._tickets[unit] <= ticket:  # or the sum is of a later copy's bytes
                        self._journal.publish([unit], np.frombuffer(row, np.uint64)[None])

    def step_finished(self) -> None:
        if self._origin is not None:
            self._journal.step_finished()

    def forget(self) -> None:
        self.claim(np.arange(len(self.chunks)))
