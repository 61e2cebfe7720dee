"""In the HTTP server: a standby fetches, prepares and hashes its images before it is promoted.

SGLang prepares them on the GPU, where a parked engine may take only a little memory. What does not
fit is left until the takeover.
"""

import copy
from contextvars import ContextVar
from typing import Any

from shadow_core.base.logs import log
from shadow_core.in_engine import plugin
from shadow_core.in_engine.hooks import Original
from shadow_core.in_engine.memory.allowance import Allowance
from shadow_core.in_engine.streams import frontend
from shadow_plugins.sglang import versions

ROOM = 256 * 2**20  # on the GPU

_allowance = Allowance(ROOM)
_processor: Any = None


class _Stop(BaseException):
    """SGLang must not go on with a standby."""


class Media:
    """What SGLang's processor has made of one request."""

    def __init__(self) -> None:
        self.is_early = False
        self.made: Any = None

    async def prepare(self, manager: Any, request: Any) -> None:
        if not (request.contains_mm_input() and _can_prepare(manager)):
            return
        self.is_early, shortages = True, _allowance.shortages()
        try:
            (early := copy.deepcopy(request)).normalize_batch_and_arguments()
            if early.batch_size == 1:
                await manager._tokenize_one_request(early if early.is_single else early[0])
        except _Stop:
            # Short of memory it decodes a JPEG on the CPU, to pixels that the cache does not have.
            if _allowance.shortages() > shortages:
                self.made = None
        except Exception as error:
            log.debug("a standby's images are left until the takeover: %.300r", error)
        finally:
            self.is_early = False


current: ContextVar[Media | None] = ContextVar("media", default=None)


def _can_prepare(manager: Any) -> bool:
    """The other transports put features in a pool, from which only a scheduler frees them."""
    global _processor
    if _processor is None and manager.mm_processor is not None:
        (transport,) = versions.resolved(manager.server_args, ["mm_feature_transport"]).values()
        if transport == "cpu":
            _processor = manager.mm_processor
            plugin.hooks().attach(_processor, process)
    return _processor is not None and frontend.is_parked() and _allowance.impose()


async def process(original: Original, *args: Any, **kwargs: Any) -> Any:
    media = current.get()
    if media is not None and media.is_early:
        if (made := await original(*args, **kwargs)) is not None:
            versions.hash_media(_processor, made)
        media.made = made
        raise _Stop
    _allowance.lift()
    if media is None or media.made is None:
        return await original(*args, **kwargs)
    made, media.made = media.made, None
    return made
