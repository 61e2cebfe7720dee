"""Cutting a stream at many points, with no kill: the test plays the gateway's part."""

import asyncio
import itertools
import json

from shadow_core.base.folder import Folder
from shadow_core.protocol.engine_client import EngineClient, json_request


async def cut_everywhere(worker, active, path, body, api_key, everywhere=False, alone=False):
    """A stream's bytes: first unbroken, then as a client has them after each of several cuts."""
    client = await EngineClient().connect(Folder(worker.folder), active)
    data, turn = json.dumps(body).encode(), asyncio.Semaphore(1 if alone else 100)

    async def after(parts):
        notes = b",".join(part.notes for part in parts if part.notes)
        async with turn:
            rest = await client.fetch(json_request(path, data, api_key), data, notes)
        return [*parts, *rest.parts]

    try:
        whole = await after([])
        heads = itertools.accumulate([part] for part in whole[:-1])
        heads = [head for head in heads if head[-1].notes]
        heads = heads if everywhere else heads[:: -len(heads) // 4]
        runs = [whole, *await asyncio.gather(*map(after, heads))]
    finally:
        client.tunnel.close()
    return [b"".join(part.data for part in parts) for parts in runs]
