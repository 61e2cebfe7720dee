"""`--kv-offloading-size`, in each rank's worker: vLLM copies blocks to and from our host tier."""

from typing import TYPE_CHECKING, Any

from shadow_core.base.errors import ShadowError
from shadow_core.in_engine import plugin
from shadow_core.in_engine.hooks import Original
from shadow_core.journal.rows import Units
from shadow_plugins.vllm import versions, worker

if TYPE_CHECKING:
    from shadow_core.in_engine.memory.host_tier import HostTier

LABEL = "shadow_engine_label"  # on a store: the resets before it, and its chunks' keys

_tier: "HostTier"
_resets = 0
_copying: dict[int, tuple[Units, list[bytes], int]] = {}  # by job


def keep_ranks_apart(_original: Original, _spec: Any) -> bool:
    """Without its file in /dev/shm, vLLM gives each rank tensors of its own."""
    return False


def create_copier(original: Original, spec: Any, caches: Any) -> Any:
    global _tier
    from shadow_core.in_engine.memory.tensors import Columns

    length = spec.blocks_per_chunk * sum(tensor.page_size_bytes for tensor in caches.tensors)
    if not (count := versions.chunks_of(spec)):
        raise ShadowError(
            f"the memory for offloading must hold one chunk, of {length} bytes a rank"
        )
    _tier = worker.rank().offload_to_host(count, length)
    if worker.rank().on_gpu:
        _tier.pin()
    with Columns(_tier.chunks):
        copier = original(spec, caches)
    plugin.hooks().attach(copier, begin_store)
    plugin.hooks().attach(copier, end_copies)
    return copier


def begin_store(original: Original, job: int, source: Any, target: Any) -> Any:
    (resets, keys), units = vars(target)[LABEL], target.block_ids
    ticket = _tier.claim(units)
    if resets == _resets:
        _copying[job] = units, keys, ticket
    return original(job, source, target)


def end_copies(original: Original) -> Any:
    for result in (results := original()):
        if (store := _copying.pop(result.job_id, None)) and result.success:
            _tier.written(*store)
    return results


def open_tier(_worker: Any, after_fault: bool) -> None:
    _tier.open(worker.rank().origin_of_cache(), after_fault)


def proven(_worker: Any) -> dict[int, bytes] | None:
    return _tier.proven()


def forget(_worker: Any, resets: int) -> None:
    global _resets
    _resets = resets
    _tier.forget()
