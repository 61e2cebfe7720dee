"""Settings of torch's allocator under which weights cannot be shared."""

import os

from shadow_core.base.errors import ShadowError


def check_allocator() -> None:
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        value = "".join(os.environ.get(name, "").lower().split())
        for setting in ("expandable_segments:True", "backend:cudaMallocAsync"):
            if setting.lower() in value:
                raise ShadowError(f"{name}={setting} keeps weights out of shared pages; remove it")
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") not in ("", "0"):
        raise ShadowError("PYTORCH_NO_CUDA_MEMORY_CACHING keeps weights out of shared pages")
