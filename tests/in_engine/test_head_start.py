"""Standbys are promoted once the requests that have no answer are with the scheduler."""

import asyncio

import pytest

from shadow_core.in_engine.streams import head_start
from shadow_core.in_engine.streams.head_start import HeadStart
from shadow_core.protocol.tunnel import Close, Follow


@pytest.mark.parametrize("arrives", [True, False])
def test_promotions_wait_in_order_and_not_for_ever(monkeypatch, arrives):
    monkeypatch.setattr(head_start, "LONGEST", 3600 if arrives else 0.01)

    async def run():
        start, heard = HeadStart(), asyncio.Queue()
        assert not start.delays(Follow(1, b"", True), heard.put_nowait)
        start.begin("new")
        frames = [Follow(2, b"", False), Follow(2, b"", True), Close(3), Close(2)]
        delayed = [frame for frame in frames if start.delays(frame, heard.put_nowait)]
        assert delayed == frames[1::2] and heard.empty()
        if arrives:
            start.finish("new")
        assert [await asyncio.wait_for(heard.get(), 10) for _ in delayed] == delayed
        assert not start.delays(Follow(4, b"", True), heard.put_nowait)

    asyncio.run(run())
