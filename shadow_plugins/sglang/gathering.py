"""After a takeover, the scheduler takes the returning requests in one batch.

It would begin with the first to arrive, and the others would wait out that step and then their own.
"""

import time
from typing import Any

from shadow_core.in_engine.hooks import Original

QUIET = 0.012  # with no request for this long, all have come
LONGEST = 0.12
_LOOK_EVERY = 0.001
_EXPECTED_WITHIN = 1.0

_expected_until = 0.0


def expect_requests() -> None:
    global _expected_until
    _expected_until = time.monotonic() + _EXPECTED_WITHIN


def pull(original: Original, receiver: Any) -> Any:
    global _expected_until
    requests = original(receiver)
    if requests and _expected_until:
        began = last = now = time.monotonic()
        is_burst, _expected_until = began < _expected_until, 0.0
        while is_burst and now < min(last + QUIET, began + LONGEST):
            time.sleep(_LOOK_EVERY)
            requests += (more := original(receiver))
            now = time.monotonic()
            last = now if more else last
    return requests
