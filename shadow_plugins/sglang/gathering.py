"""After a takeover, the scheduler takes the returning requests in one batch.

It would begin with the first to arrive, and the others would wait out that step and then their own.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from shadow_core.in_engine.hooks import Original
from shadow_plugins.sglang import resume, versions

FIRST_WITHIN = 0.03  # of the first request of any kind
QUIET = 0.004  # with no request for this long after it, all have come
LONGEST = 0.12
_LOOK_EVERY = 0.001
_EXPECTED_WITHIN = 1.0

_expected_until = 0.0
_has_joined = _are_waiting = False  # of returning requests, in the scheduler's queue
_uncached: list[Callable[[], None]] = []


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


def note_queued(request: Any) -> None:
    global _has_joined, _are_waiting
    if resume.past_of(request):
        _has_joined = _are_waiting = True


def _is_returning(request: Any) -> bool:
    return not request.retraction_count and resume.past_of(request) is not None


@contextmanager
def admitting(scheduler: Any) -> Iterator[None]:
    """SGLang admits a request only with room for its answer, and asks less for those that run.

    So a full engine could not take its own requests back until some had ended. It also asks less
    for them the longer it has been busy. A shadow has been idle, and would keep new requests out.
    """
    global _has_joined, _are_waiting
    _are_waiting = _are_waiting and any(map(_is_returning, scheduler.waiting_queue))
    if _are_waiting and _has_joined:
        versions.put_first(scheduler.waiting_queue, _is_returning)
        scheduler.running_batch.batch_is_full = _has_joined = False
        scheduler.new_token_ratio_tracker.current = scheduler.new_token_ratio_tracker.min
    with versions.no_room_for_answers() if _are_waiting else nullcontext():
        yield


def cache_prefill(original: Original, request: Any, *args: Any, **kwargs: Any) -> None:
    """0.5 puts each of a batch's requests in its tree before it sends a token to any."""
    cache = partial(original, request, *args, **kwargs)
    if _is_returning(request):
        _uncached.append(cache)
    else:
        cache()


def cache_the_returned() -> None:
    """Call once a batch's tokens are sent, and before anything else uses its requests."""
    while _uncached:
        _uncached.pop(0)()
