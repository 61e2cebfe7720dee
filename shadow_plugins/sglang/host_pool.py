"""`--enable-hierarchical-cache`: its options, and its pool in the host memory of all engines."""

import argparse
import math
from typing import Any

from shadow_core.base.errors import ShadowError
from shadow_core.in_engine.hooks import Original
from shadow_plugins.sglang import versions, worker

# Where each layout has its pages, counted from the last dimension.
_AXES = {"layer_first": -3, "page_first": -4, "page_first_direct": -5, "page_head": -5}

pool: Any = None
form = ""  # all that decides where a page's bytes lie


def unsupported(args: argparse.Namespace) -> dict[str, Any]:
    if not args.enable_hierarchical_cache:
        return {}
    layout, mode = args.hicache_mem_layout, getattr(args, "hicache_host_memory_mode", None)
    return {
        "--hicache-storage-backend": args.hicache_storage_backend,
        f"--hicache-mem-layout {layout}": layout not in (None, *_AXES),
        f"--hicache-host-memory-mode {mode}": mode not in (None, "cache"),
        "--enable-hierarchical-cache with --pp-size": args.pp_size > 1,
    }


def make(original: Original, made: Any, *args: Any, **kwargs: Any) -> None:
    """SGLang would ask for free memory, which a shadow does not need. GMS says if it is lacking."""
    global pool
    if pool is not None:
        raise _too_many_pools()
    pool = made
    with versions.ample_host_memory():
        original(made, *args, **kwargs)


def allocate(_original: Original, _allocator: Any, dims: Any, dtype: Any, device: str) -> Any:
    """SGLang pins it."""
    global form
    import torch

    if pool is None or worker.rank.host_tier is not None:
        raise _too_many_pools()
    axis = _AXES.get(pool.layout)
    if axis is None or dims[axis] not in (pool.size, pool.page_num):
        raise ShadowError(f"the hierarchical cache's layout {pool.layout} is not one that we know")
    parts, size = math.prod(dims[:axis]), math.prod(dims) * dtype.itemsize
    tier = worker.rank.offload_to_host(pool.page_num, size // pool.page_num, parts)
    form = f"{pool.layout} {[*dims]} {dtype}"
    return torch.from_numpy(tier.chunks).flatten().view(dtype).view(*dims)


def _too_many_pools() -> ShadowError:
    return ShadowError(
        "--enable-hierarchical-cache cannot be used with --shadow-engine where it needs several"
        " pools, as for sliding windows, recurrent state, sparse attention or a draft model"
    )
