"""When an engine with several schedulers is late."""

import math
import os
import threading
import time

import pytest

from shadow_core.monitoring import heartbeat
from shadow_core.monitoring.heartbeat import PROCESS, SCHEDULER, Heartbeat


@pytest.fixture(params=[False, True], ids=["apart", "coupled"])
def beats(request):
    """An HTTP server and two schedulers."""
    made = []
    # A heartbeat's memory must outlive the thread that holds its mutex.
    thread = threading.Thread(target=lambda: made.extend(Heartbeat.create() for _ in range(3)))
    thread.start()
    thread.join()
    for number, (beat, fd) in enumerate(made):
        os.close(fd)
        beat.is_coupled = request.param and number > 0
    return [beat for beat, _ in made]


def test_a_scheduler_may_wait_for_another_only_if_they_are_coupled(beats):
    _, waiting, working = beats
    waiting.beat(SCHEDULER, -50)
    working.beat(SCHEDULER, 50)
    assert (heartbeat.overdue(beats) >= 50) != waiting.is_coupled
    waiting.beat(PROCESS, -70)
    assert heartbeat.overdue(beats) >= 70


def test_a_busy_replica_does_not_hide_a_stuck_one(beats):
    _, stuck, busy = beats
    assert heartbeat.step_due(beats) == math.inf
    stuck.expect_step(now := time.monotonic())
    assert heartbeat.step_due(beats) == now
    for later in (now + 5, math.inf):
        busy.expect_step(later)
        assert heartbeat.step_due(beats) == (later if stuck.is_coupled else now)
