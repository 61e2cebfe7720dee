"""Whichever task sends a response's bytes, they go once, in order and one send at a time."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shadow_core.base import asgi
from shadow_core.gateway.outbox import Outbox


async def deliver(outbox, send, is_over):
    while outbox.size or not is_over():
        outbox.news.clear()
        if outbox.size:
            await send(asgi.body(outbox.take(), True))
        else:
            await outbox.wait(send)


@given(st.lists(st.integers(0, 3)), st.lists(st.integers(0, 4)))
def test_bytes_go_in_order_to_a_client_that_is_sometimes_behind(gaps, stalls):
    async def run():
        outbox, heard, sending, over = Outbox(), [], [], []

        async def send(event):
            assert not sending
            sending.append(event)
            for _ in range(stalls.pop() if stalls else 0):
                asyncio.get_running_loop().call_soon((room := asyncio.Event()).set)
                await room.wait()
            heard.append(sending.pop()["body"])

        task = asyncio.create_task(deliver(outbox, send, lambda: over))
        for number, gap in enumerate(gaps):
            outbox.put(b"%d," % number)
            for _ in range(gap):
                await asyncio.sleep(0)
        over.append(True)
        outbox.news.set()
        await asyncio.wait_for(task, 10)
        assert b"".join(heard) == b"".join(b"%d," % number for number in range(len(gaps)))

    asyncio.run(run())


def test_an_error_in_sending_ends_that_request_and_no_other():
    async def run():
        broken, sound, heard = Outbox(), Outbox(), asyncio.Queue()

        async def fail(_):
            raise OSError("gone")

        tasks = [asyncio.create_task(broken.wait(fail)), asyncio.create_task(sound.wait(heard.put))]
        await asyncio.sleep(0)
        broken.put(b"a")
        sound.put(b"b")
        with pytest.raises(OSError, match="gone"):
            await asyncio.wait_for(tasks[0], 10)
        assert heard.get_nowait()["body"] == b"b" and not tasks[1].done()

    asyncio.run(run())
