"""Keeping Python's collector out of a takeover. It would go through every open answer's tokens."""

import gc
import threading

COLLECT_AFTER = 0.5


def put_off_collection() -> None:
    if gc.isenabled():
        gc.disable()
        try:
            threading.Timer(COLLECT_AFTER, gc.enable).start()
        except RuntimeError:  # no thread is to be had
            gc.enable()
