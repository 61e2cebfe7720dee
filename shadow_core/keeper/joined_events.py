"""What a joined engine needs for KV events, which a supervisor would have seen to."""

import asyncio
from collections.abc import Callable

from shadow_core.base.errors import ShadowError
from shadow_core.base.folder import Folder
from shadow_core.monitoring.roster import SCAN_INTERVAL, Roster
from shadow_core.protocol.control import State
from shadow_core.protocol.kv_events import SOCKET


async def check_settings(others: Roster, ours: State) -> None:
    """Subscribers hear one worker, and would be left with a picture that nobody keeps true."""
    await others.meet()
    for other in others.engines.values():
        if other.started < ours.started and other.kv_events != ours.kv_events:
            raise ShadowError(
                f"--kv-events-config differs from {other.id}'s; stop both engines to change it"
            )


async def wait_for_relay(folder: Folder, progress: Callable[[str, bool], None]) -> None:
    while not folder.is_claimed(SOCKET):
        progress("waiting for `shadow-engine relay`, to publish KV events", True)
        await asyncio.sleep(SCAN_INTERVAL)
