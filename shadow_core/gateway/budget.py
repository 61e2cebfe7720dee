"""The memory that open requests may take."""

import ctypes

MAX_BODY = 512 << 20
MAX_NOTES = 64 << 20
MAX_BUFFERED_REPLY = 64 << 20
MAX_MEMORY = 4 << 30  # of bodies, notes and replies, over all requests
TRIM_AFTER = 32 << 20

_libc = ctypes.CDLL(None)


class Budget:
    def __init__(self) -> None:
        self._used = self._peak = 0

    def charge(self, size: int) -> bool:
        """False once the limit is passed. The bytes count all the same."""
        self._used += size
        return self._used <= MAX_MEMORY

    def refund(self, size: int) -> None:
        """Call once the bytes have been freed."""
        self._peak = max(self._peak, self._used)
        self._used -= size
        if self._peak - self._used > TRIM_AFTER:  # malloc would keep them for itself
            self._peak = self._used
            _libc.malloc_trim(0)
