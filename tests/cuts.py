"""Cutting a stream at many points, with no kill: the test plays the gateway's part."""

import asyncio
import itertools
import json

from shadow_core.base.folder import Folder
from shadow_core.protocol.engine_client import EngineClient, Response, json_request
from shadow_core.protocol.tunnel import Declined, Follow


def ask_directly(worker, engine, path, body=None, api_key=None, notes=b""):
    """One engine's response, with no gateway between."""

    async def ask():
        client = await EngineClient().connect(Folder(worker.folder), engine["id"])
        data = body and json.dumps(body).encode()
        try:
            return await client.fetch(json_request(path, data, api_key), data or b"", notes)
        finally:
            client.close()

    return asyncio.run(ask())


def notes_of(parts):
    return b",".join(part.notes for part in parts if part.notes)


class Followed(Response):
    def hear(self, frame):
        self.lost() if isinstance(frame, Declined) else super().hear(frame)


async def as_a_standby(client, head, data, parts):
    """The rest of a stream, from a standby that had its notes bit by bit. None if it declined."""
    begun = next((n for n, part in enumerate(parts, 1) if part.data), None)
    if begun is None:
        return None
    rest = Followed()
    id = client.open(rest, head, [data], notes_of(parts[:begun]), logged=True, standby=True)
    for part in parts[begun:-1]:
        await asyncio.sleep(0.01)
        client.send(Follow(id, part.notes, promoted=False))
    await asyncio.sleep(0.05)
    assert not rest.parts and not rest.status
    client.send(Follow(id, notes_of(parts[begun:][-1:]), promoted=True))
    return rest if await rest.ended else None


async def cut_everywhere(worker, active, path, body, api_key, everywhere=False, alone=False):
    """A stream's bytes: first unbroken, then as a client has them after each of several cuts.

    Each cut is made twice: for a standby, and for an engine that hears of the request only then.
    """
    client = await EngineClient().connect(Folder(worker.folder), active)
    data, turn = json.dumps(body).encode(), asyncio.Semaphore(1 if alone else 100)
    head = json_request(path, data, api_key)

    async def after(parts, standby):
        async with turn:
            if standby:
                rest = await as_a_standby(client, head, data, parts)
            else:
                rest = await client.fetch(head, data, notes_of(parts))
        return rest and [*parts, *rest.parts]

    try:
        whole = await after([], False)
        heads = itertools.accumulate([part] for part in whole[:-1])
        heads = [head for head in heads if head[-1].notes]
        heads = heads if everywhere else heads[:: -len(heads) // 4]
        runs = await asyncio.gather(*(after(h, s) for s in (False, True) for h in heads))
    finally:
        client.close()
    assert len(heads) < 3 or any(runs[len(heads) :]), "every standby was declined"
    return [b"".join(part.data for part in parts) for parts in [whole, *filter(None, runs)]]
