"""Requests that changed the engine's state, kept so that its successor can be given them too."""

import json
from dataclasses import dataclass

import aiohttp

from shadow_core.base.folder import Folder, read_json, write_json
from shadow_core.base.logs import log
from shadow_core.protocol.engine_http import BASE

REPLAY_TIMEOUT = aiohttp.ClientTimeout(total=120)


@dataclass(frozen=True)
class Change:
    """A route that makes, or removes, the thing that the body's `key` field names."""

    key: str
    removes: bool = False


def _standing(folder: Folder, lineage: str) -> dict[str, list[str]]:
    saved = read_json(folder.changes)
    return dict(saved["changes"]) if saved and saved["lineage"] == lineage else {}


def record(folder: Folder, lineage: str, route: str, change: Change, body: bytes) -> None:
    """One entry for each thing that exists, so the file is bounded by what the engine holds."""
    standing, fields = _standing(folder, lineage), json.loads(body)
    name = str(fields.get(change.key))
    standing.pop(name, None)
    if not change.removes:
        standing[name] = [route, fields]
    write_json(folder.changes, {"lineage": lineage, "changes": standing})


async def replay(
    folder: Folder, lineage: str, session: aiohttp.ClientSession, key: str | None
) -> None:
    headers = {"Authorization": f"Bearer {key}"} if key else None
    for name, (route, fields) in _standing(folder, lineage).items():
        async with session.post(
            BASE + route, json=fields, headers=headers, timeout=REPLAY_TIMEOUT
        ) as response:
            if not response.ok:  # requests that need it will be refused by name
                log.error("%r is lost: %s now says %r", name, route, await response.text())
