"""A bound on the GPU memory that a parked process takes, since the active engine needs the rest."""

import torch


class Allowance:
    """So many bytes, beyond what torch holds in this process when it is first imposed."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._before: dict[int, float] = {}  # each device's own limit

    def impose(self) -> bool:
        """False if there can be no bound, since the process has not used its GPU yet."""
        for device in () if self._before else _devices_in_use():
            total = torch.cuda.get_device_properties(device).total_memory
            share = (torch.cuda.memory_reserved(device) + self._size) / total
            self._before[device] = torch.cuda.get_per_process_memory_fraction(device)
            torch.cuda.set_per_process_memory_fraction(min(share, self._before[device]), device)
        return bool(self._before) or not torch.cuda.is_available()

    def shortages(self) -> int:
        """How many allocations have been refused, whether or not their errors were caught."""
        return sum(torch.cuda.memory_stats(device)["num_ooms"] for device in _devices_in_use())

    def lift(self) -> None:
        while self._before:
            device, share = self._before.popitem()
            torch.cuda.set_per_process_memory_fraction(share, device)


def _devices_in_use() -> list[int]:
    return [n for n in range(torch.cuda.device_count()) if torch.cuda.max_memory_reserved(n)]
