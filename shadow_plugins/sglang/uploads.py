"""Numbers for the GPU, sent without waiting for it. All must go on one stream."""

from typing import Any

from shadow_core.journal.rows import Units

ROOM = 1 << 20  # numbers on their way. Pinning memory is too slow to do in a takeover.


class Uploads:
    def __init__(self, device: Any) -> None:
        import torch

        self._device, self._used = torch.device(device), 0
        if self._device.type == "cuda":
            self._pinned = torch.empty(ROOM, dtype=torch.int64, device="cpu", pin_memory=True)
            self._last = torch.cuda.Event()

    def send(self, numbers: Units) -> Any:
        import torch

        if self._device.type != "cuda" or len(numbers) > ROOM:
            return torch.from_numpy(numbers).to(self._device)
        if self._used + len(numbers) > ROOM or self._last.query():
            self._last.synchronize()
            self._used = 0
        staged = self._pinned[self._used : self._used + len(numbers)]
        staged.numpy()[:] = numbers
        self._used += len(numbers)
        sent = staged.to(self._device, non_blocking=True)
        self._last.record()
        return sent
