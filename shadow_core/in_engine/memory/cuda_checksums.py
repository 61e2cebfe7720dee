"""The checksums on a GPU. All work goes on torch's current stream, behind the engine's."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from shadow_core.in_engine.memory import checksums
from shadow_core.in_engine.memory.checksums import WORD, DeviceChecksums, Stripe
from shadow_core.in_engine.memory.tensors import storage_at
from shadow_core.journal.rows import Units, distinct

WORDS_AT_ONCE = 1024
WORDS_FOR_A_PROGRAM = 4096
_SPREAD, _MIX = tl.constexpr(checksums.SPREAD), tl.constexpr(checksums.MIX)


@triton.jit(do_not_specialize=["count", "each"])  # type: ignore[untyped-decorator]
def _visit(  # type: ignore[no-untyped-def]
    stripes, count, each, units, sums, wipe: tl.constexpr, width: tl.constexpr
):
    unit = tl.load(units + tl.program_id(0))
    first = tl.program_id(1) * each
    total = tl.zeros([width], tl.uint64)
    for number in range(first, tl.minimum(first + each, count)):
        stripe = stripes + 4 * number
        address = tl.load(stripe) + unit * tl.load(stripe + 1)
        words, length = address.to(tl.pointer_type(tl.uint64)), tl.load(stripe + 2)
        place = tl.load(stripe + 3)
        for start in range(0, length, width):
            at = start + tl.arange(0, width)
            if wipe:
                tl.store(words + at, total, at < length)
            else:
                mixed = tl.load(words + at, at < length, 0) + (place + at).to(tl.uint64) * _SPREAD
                mixed = (mixed ^ (mixed >> 32)) * _MIX
                total += mixed ^ (mixed >> 29)
    if not wipe:
        tl.atomic_add(sums + unit, tl.sum(total).to(tl.int64), sem="relaxed")


class CudaChecksums(DeviceChecksums):
    """A takeover must neither compile nor allocate, so both are done now."""

    def __init__(self, stripes: Sequence[Stripe], units: int, sums: int, device: Any) -> None:
        self._sums = torch.empty(0, dtype=torch.int64, device=device)
        self._sums.set_(storage_at(sums, units * WORD, device))
        self._found, self._units = torch.empty_like(self._sums), torch.empty_like(self._sums)
        self._differs = torch.empty_like(self._sums, dtype=torch.bool)
        rows = [(at, stride, size // WORD, n << 32) for n, (at, stride, size) in enumerate(stripes)]
        self._stripes = torch.tensor(rows, device=device)
        longest = max(stripe.length for stripe in stripes) // WORD
        self._width = min(triton.next_power_of_2(longest), WORDS_AT_ONCE)
        self._each = max(WORDS_FOR_A_PROGRAM // longest, 1)
        for use in (self.record, self.damaged, self.wipe):
            use(np.zeros(1, np.intp))

    def _launch(self, units: Units, sums: Any, wipe: bool = False, pin: bool = False) -> None:
        if len(units):
            given, ours = torch.from_numpy(units), self._units[: len(units)]
            ours.copy_(given.pin_memory() if pin else given, non_blocking=pin)
            sums.index_fill_(0, ours, 0)
            count = len(self._stripes)
            grid = len(units), triton.cdiv(count, self._each)
            _visit[grid](self._stripes, count, self._each, ours, sums, wipe, self._width)

    def record(self, units: Units) -> None:
        self._launch(distinct(units), self._sums, pin=True)

    def check(self, units: Units) -> Callable[[], Units]:
        self._launch(units, self._found)
        differs = torch.ne(self._found, self._sums, out=self._differs)
        return lambda: np.compress(differs.cpu().numpy().take(units), units)

    def wipe(self, units: Units) -> None:
        self._launch(units, self._found, wipe=True)
