"""While continued requests keep arriving, streams that run again give way, but not for ever."""

import asyncio
import gc
import time

import pytest

from shadow_core.in_engine.garbage import COLLECT_AFTER
from shadow_core.in_engine.streams.readmission import LONGEST_WAIT, QUIET, Readmission
from tests.harness import wait_for

STEP = QUIET / 4


async def given_way(rush):
    """For how long a stream gives way to `rush` seconds of arrivals, by a clock that we move."""
    now, readmission = 0.0, Readmission()
    asyncio.get_running_loop().time = lambda: now
    readmission.arrive()
    waiting = asyncio.create_task(readmission.give_way())
    while now < 1:
        for _ in range(5):  # turns of the loop, from a timer to the task that it ends
            await asyncio.sleep(0)
        if waiting.done():
            return now
        now += STEP
        if now < rush:
            readmission.arrive()


@pytest.mark.parametrize(("rush", "wait"), [(0, QUIET), (0.05, 0.05 + QUIET), (1, LONGEST_WAIT)])
def test_a_stream_gives_way_until_it_is_quiet_or_has_waited_too_long(rush, wait):
    assert asyncio.run(given_way(rush)) == pytest.approx(wait, abs=1.5 * STEP)


def test_garbage_waits_after_an_arrival_and_is_then_collected_again():
    async def arrive():
        Readmission().arrive()

    wait_for(gc.isenabled, "the end of an earlier test's arrivals")
    began = time.monotonic()
    asyncio.run(arrive())
    wait_for(gc.isenabled, "the collector")
    assert time.monotonic() - began >= COLLECT_AFTER
