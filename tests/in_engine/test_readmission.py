"""While continued requests keep arriving, streams that run again give way, but not for ever."""

import asyncio
import gc

from shadow_core.in_engine.streams.readmission import Readmission


def test_a_stream_gives_way_and_goes_on_though_the_rush_never_ends():
    async def run():
        readmission = Readmission()
        readmission.arrive()
        waiting, arrivals = asyncio.create_task(readmission.give_way()), 0
        async with asyncio.timeout(30):
            while not waiting.done():
                readmission.arrive()
                arrivals += 1
                await asyncio.sleep(0)
        assert arrivals > 2

    asyncio.run(run())


def test_afterwards_no_stream_waits_and_garbage_is_collected_again():
    async def run():
        gc.enable()
        readmission = Readmission()
        readmission.arrive()
        assert not gc.isenabled()
        async with asyncio.timeout(30):
            while not gc.isenabled():
                await asyncio.sleep(0.01)
        waiting = asyncio.create_task(readmission.give_way())
        await asyncio.sleep(0)
        assert waiting.done()

    asyncio.run(run())
