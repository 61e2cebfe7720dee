"""In the engine core: the checksums of the KV blocks, which each rank keeps for its own part."""

from typing import Any

import numpy as np

from shadow_core.journal.rows import Units
from shadow_plugins.vllm import worker


class RankChecksums:
    def __init__(self, core: Any) -> None:
        self._ask = core.model_executor.collective_rpc
        self._unsummed: list[int] = []

    def record(self, units: Units) -> None:
        self._unsummed += units.tolist()

    def send_with(self, step: Any) -> None:
        """An empty step follows a request's last, so no block waits long."""
        if self._unsummed:
            vars(step)[worker.UNSUMMED], self._unsummed = self._unsummed, []

    def damaged(self, units: Units) -> Units:
        return np.unique(np.concatenate(self._ask(worker.find_damage, args=(units,))))

    def wipe(self, units: Units) -> None:
        self._ask(worker.wipe, args=(units,))
