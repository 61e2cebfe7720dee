"""A command that is run for a reload starts nothing: it describes itself to the supervisor."""

import functools
import os
import socket

from shadow_core.base.processes import path_for_others
from shadow_core.base.settings import RELOAD_VARIABLE, Spec
from shadow_core.protocol.reload import HoldFile, Propose
from shadow_core.protocol.transport import Channel


@functools.cache
def _supervisor() -> Channel | None:
    fd = os.environ.get(RELOAD_VARIABLE)
    return None if fd is None else Channel(socket.socket(fileno=int(fd)))


def hold(fd: int) -> str:
    """Where every engine of this command can read the file."""
    supervisor = _supervisor()
    return path_for_others(fd) if supervisor is None else supervisor.call(HoldFile(), [fd])[0]


def submit_if_reloading(spec: Spec) -> None:
    if (supervisor := _supervisor()) is not None:
        supervisor.send(Propose(spec))
        os._exit(0)
