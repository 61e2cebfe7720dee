"""Ports for one engine's own processes, where each engine would work out the same ones."""

import random
import socket
from contextlib import suppress

from shadow_core.base.errors import ShadowError

COUNT = 16
_FIRSTS = range(20_000, 32_000, COUNT)  # Linux gives outgoing connections those from 32768

_claims: list[socket.socket] = []


def claim() -> int:
    """The first of `COUNT` free ports. No other engine takes them while we live."""
    for first in random.SystemRandom().sample(_FIRSTS, len(_FIRSTS)):
        with suppress(OSError):
            for port in range(first, first + COUNT):
                socket.create_server(("", port)).close()
            held = socket.socket(socket.AF_UNIX)
            held.bind(f"\0shadow-engine ports {first}")
            _claims.append(held)
            return first
    raise ShadowError(f"no {COUNT} ports in a row are free from {_FIRSTS.start} to {_FIRSTS.stop}")
