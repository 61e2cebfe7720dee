"""Making a crash end its process at once."""

import ctypes
import faulthandler

from shadow_core.base.processes import CRASH_SIGNALS


def drop_handlers() -> None:
    """Libraries bring their own. That of xgrammar's tvm_ffi looks up symbols for two seconds, and
    takes the place of the one that prints Python's stack.
    """
    was_enabled = faulthandler.is_enabled()
    faulthandler.disable()
    for number in CRASH_SIGNALS:
        ctypes.CDLL(None).signal(number, None)  # Python does not know of these handlers
    if was_enabled:
        faulthandler.enable(2)
