"""`--mm-processor-cache-type shm`: processed images and audio, in a ring of shared memory."""

import os
import secrets
from typing import Any

from shadow_core.in_engine.hooks import Original
from shadow_core.in_engine.streams import frontend


def keep_ring_apart() -> None:
    """Two engines cannot both make a ring of the name that the user gave."""
    os.environ["VLLM_OBJECT_STORAGE_SHM_BUFFER_NAME"] = f"vllm-media-{secrets.token_hex(8)}"


def put(original: Original, *args: Any, **kwargs: Any) -> Any:
    """An item stays until every rank has read it, and no rank reads most standbys'.

    When the ring is full, vLLM sends an item with its request.
    """
    if frontend.is_parked():
        raise MemoryError("the engine is parked")
    return original(*args, **kwargs)
