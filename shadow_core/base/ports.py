"""Ports for one engine's own processes.

Two engines would work out the same ones. And a port that is merely free now would not stay so while
the spare waits to open it.
"""

import secrets
import socket
from contextlib import ExitStack, suppress
from itertools import chain

from shadow_core.base.errors import ShadowError

BLOCK = 16  # for an engine that derives several from one
# Above are the engines' defaults, and from 32768 those that Linux gives to outgoing connections.
RANGE = range(20_000, 29_000)

_claims: list[ExitStack] = []


def claim(count: int = 1) -> int:
    """The first of `count` free ports in a row. No other engine takes them while we live."""
    firsts = RANGE[: len(RANGE) - count + 1]
    start = secrets.randbelow(len(firsts))
    for first in chain(firsts[start:], firsts[:start]):
        with suppress(OSError), ExitStack() as held:
            for port in range(first, first + count):
                held.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0shadow-engine {port}")
                socket.create_server(("", port)).close()
            _claims.append(held.pop_all())
            return first
    raise ShadowError(f"too few ports are free between {RANGE.start} and {RANGE.stop}")
