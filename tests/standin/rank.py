"""The stand-in on a follower: one rank, which takes part in each of the head's steps."""

import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

from shadow_core.in_engine import keeper_link
from shadow_core.in_engine.hooks import Hooks
from tests.standin.scheduler import Device, misbehave


def write_for_ever(device):
    """As a GPU that is never told to stop. The pages say who wrote them last."""
    while True:
        device.kv[0] = os.getpid()
        time.sleep(0.001)


def main(args):
    keeper_link.install(Hooks("shadow-engine", [], []))
    me, has_parked = keeper_link.connect(), threading.Event()
    me.before_parking(has_parked.set)
    with me.guard():
        device = Device(me, args)
        writer = threading.Thread(target=write_for_ever, args=[device], daemon=True)
        while (head := socket.socket()).connect_ex(
            ("127.0.0.1", keeper_link.settings().first_port)
        ):
            time.sleep(0.02)
        with suppress(OSError):
            while head.recv(1):
                if has_parked.is_set():
                    if not writer.is_alive():
                        writer.start()
                    device.kv[0] = os.getpid()
                    time.sleep(0.003)
                    if device.kv[0] != os.getpid():
                        Path(f"{args['quirks']}.foul").touch()
                if (fault := Path(f"{args['quirks']}.rank")).exists():
                    text = fault.read_text()
                    fault.unlink()
                    misbehave(None, text)
                head.sendall(b".")
        time.sleep(3600)  # as a collective that waits for its timeout
