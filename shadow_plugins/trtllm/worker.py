"""The worker process. Its KV pool is made in C++, so it parks just before it makes the real one."""

import os
from typing import TYPE_CHECKING, Any

from shadow_core.base.errors import ShadowError
from shadow_core.in_engine import keeper_link, plugin
from shadow_core.in_engine.hooks import Original

if TYPE_CHECKING:
    from shadow_core.in_engine.memory.rank import Rank

_rank: "Rank | None" = None
_budget: int | None = None


def _join(loader: Any, checkpoint: str) -> "Rank":
    import torch

    from shadow_core.in_engine.memory.rank import Rank, checkpoint_stamp
    from shadow_core.in_engine.memory.tensors import device_name

    fingerprint = {"engine": plugin.hooks().engine, "model": checkpoint}
    fingerprint["checkpoint"] = str(checkpoint_stamp(checkpoint))
    for name in ("dtype", "revision", "quant_config"):
        fingerprint[name] = str(getattr(loader.llm_args, name, None))
    device = device_name("cuda" if torch.cuda.is_available() else "cpu")
    return Rank(keeper_link.connect(), device, 0, fingerprint)


def load_model(original: Original, loader: Any, checkpoint_dir: Any, *args: Any, **kw: Any) -> Any:
    global _rank
    _rank = _rank or _join(loader, str(checkpoint_dir))
    # Our pool covers one thread, and both engines must allocate in one order.
    os.environ["TRT_LLM_DISABLE_LOAD_WEIGHTS_IN_PARALLEL"] = "True"
    return _rank.load(lambda: original(loader, checkpoint_dir, *args, **kw), lambda pair: pair[0])


def kv_budget(
    original: Original,
    creator: Any,
    peak_memory: int,
    total_gpu_memory: int,
    fraction: float,
    allocated_bytes: int,
) -> int:
    global _budget
    if _rank is None:
        raise ShadowError("the hook on ModelLoader.load never fired")

    def measure() -> int:
        return int(original(creator, peak_memory, total_gpu_memory, fraction, allocated_bytes))

    _budget = _rank.kv_budget(measure, fixed=False, trial=allocated_bytes)
    return _budget


def build_kv(
    original: Original, creator: Any, resources: Any, estimating_kv_cache: bool = False
) -> Any:
    if not estimating_kv_cache:
        if _rank is None or _budget is None:
            raise ShadowError(
                "the hook on KvCacheCreator._cal_max_memory never fired: a shadow needs the KV "
                "size to be estimated, so unset TRTLLM_SKIP_KV_CACHE_ESTIMATION"
            )
        limit = creator._kv_cache_config.max_gpu_total_bytes  # the budget, or the user's if less
        _rank.park_until_promoted(min(_budget, limit or _budget))
    return original(creator, resources, estimating_kv_cache)
