"""Models that are downloaded from the Hugging Face hub."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from shadow_core.base.errors import ShadowError, TransientError
from shadow_core.in_engine.hooks import Original

# By name, since the hub's client is built on one of several HTTP libraries.
_BROKE_OFF = {
    *("ConnectionError", "TimeoutError", "gaierror"),
    *("TransportError", "Timeout", "ChunkedEncodingError", "IncompleteRead"),
}
_TRY_AGAIN = (408, 429)


def commit_of(model: object, revision: str | None, token: object = None) -> str | None:
    """The commit that a name on the hub stands for now. None if there is no telling."""
    if not isinstance(model, str) or os.path.exists(model):
        return None
    for name in ("config.json", "params.json"):
        with suppress(Exception):  # whatever is wrong with the name, the engine will say
            from huggingface_hub import hf_hub_download

            given = token if isinstance(token, str) else None
            return Path(hf_hub_download(model, name, revision=revision, token=given)).parent.name
    return None


def is_offline() -> bool:
    return os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "true", "yes")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _is_the_hubs(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any("/huggingface_hub/" in frame.f_code.co_filename for frame, _ in frames)


def _may_pass(error: BaseException) -> bool:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(status, int):
        return status >= 500 or status in _TRY_AGAIN
    return not _BROKE_OFF.isdisjoint(kind.__name__ for kind in type(error).__mro__)


@contextmanager
def downloads() -> Iterator[None]:
    """A scope in which the engine may download. What the network did to it is no refusal."""
    try:
        yield
    except ShadowError:
        raise
    except Exception as error:
        causes = filter(_may_pass, filter(_is_the_hubs, _causes(error)))
        if is_offline() or (cause := next(causes, None)) is None:
            raise
        text = " ".join(f"{type(cause).__name__}: {cause}".split())
        raise TransientError(f"a download failed: {text[:1000]}") from None


def downloading(original: Original, *args: Any, **kwargs: Any) -> Any:
    """A hook's wrapper that only calls its target inside `downloads`."""
    with downloads():
        return original(*args, **kwargs)
