"""How long the scheduler's next sign of progress may take, as the keeper's watchdog reads it."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager

from shadow_core.monitoring.heartbeat import SCHEDULER, Heartbeat
from shadow_core.protocol.engine import WAKE_DEADLINE

# A step gets this much time for each of its tokens, on top of the hang timeout.
SECONDS_PER_TOKEN = {True: 0.002, False: 0.05}
CONTROL_ALLOWANCE = 600.0  # for loading an adapter, or writing a profile
# A step is late once it has taken this many times the longest of its like, and at least a second.
LATE_FACTOR, LEAST_LATE = 10, 1.0
ENOUGH_STEPS, REMEMBERED_STEPS = 8, 64


class Pace:
    """Steps are alike if their tokens, and their sequences' lengths, are within a factor of two."""

    def __init__(self, heartbeat: Heartbeat, on_gpu: bool) -> None:
        self._heartbeat, self._on_gpu = heartbeat, on_gpu
        self._steps: deque[tuple[int, deque[float]]] = deque()  # that the device has in hand
        self._taken: dict[tuple[int, int], deque[float]] = defaultdict(
            lambda: deque(maxlen=REMEMBERED_STEPS)
        )
        self._began = self._late_at = 0.0

    def allow(self, seconds: float = 0) -> None:
        """The scheduler has made progress, and what comes next may take this much longer."""
        tokens = sum(tokens for tokens, _ in self._steps)
        self._heartbeat.beat(SCHEDULER, seconds + tokens * SECONDS_PER_TOKEN[self._on_gpu])
        self._heartbeat.expect_step(math.inf if seconds else self._late_at)

    @contextmanager
    def checking(self) -> Iterator[None]:
        """A CPU takes seconds to check a large cache."""
        if not self._on_gpu:
            self.allow(WAKE_DEADLINE)
        yield
        if not self._on_gpu:
            self.allow()

    def step_issued(self, tokens: int, context: int = 0, is_usual: bool = True) -> None:
        """`context` is the tokens that it attends to. An unusual step may load or encode too."""
        kind = tokens.bit_length(), context.bit_length()
        if not self._steps:
            self._began = time.monotonic()
        self._steps.append((tokens, self._taken[kind] if is_usual else deque()))
        self._judge()

    def step_finished(self) -> None:
        began, self._began = self._began, time.monotonic()
        self._steps.popleft()[1].append(self._began - began)
        self._judge()

    def _judge(self) -> None:
        self._late_at = math.inf if self._steps else 0.0
        if self._steps and all(len(taken) >= ENOUGH_STEPS for _, taken in self._steps):
            usual = sum(max(taken) for _, taken in self._steps)
            self._late_at = time.monotonic() + max(LATE_FACTOR * usual, LEAST_LATE)
        self.allow()
