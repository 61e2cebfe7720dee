"""After a takeover, the scheduler takes the returning requests in one batch.

It would begin with the first to arrive, and the others would wait out that step and then their own.
"""

import time
from typing import Any

from shadow_core.in_engine.hooks import Original
from shadow_plugins.sglang import resume

FIRST_WITHIN = 0.03  # of the first request of any kind
QUIET = 0.004  # with no request for this long after it, all have come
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
        began, more = time.monotonic(), requests
        until, _expected_until = min(began + FIRST_WITHIN, _expected_until), 0.0
        while (now := time.monotonic()) < until:
            if any(map(resume.past_of, more)):
                until = min(now + QUIET, began + LONGEST)
            time.sleep(_LOOK_EVERY)
            more = original(receiver)
            requests = requests + more
    return requests
