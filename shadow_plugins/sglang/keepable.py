"""Which of SGLang's caches can outlive an engine."""

from typing import Any

from shadow_plugins.sglang import versions
from shadow_plugins.sglang.pools import allocators_of

# Those that keep nothing for a prefix but KV, at the same slots as the model's own.
DRAFTERS = ("EAGLE", "EAGLE3", "FROZEN_KV_MTP", "NGRAM", "STANDALONE")
DECODING_WITHOUT = "a decode engine needs --disaggregation-decode-enable-radix-cache"
# Other subclasses have more to them, and are not kept.
_ALLOCATORS = ("TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator", "SWATokenToKVPoolAllocator")
_INDEXED = {"DSATokenToKVPool", "MHATokenToKOnlyPool"}  # a page has its part of the index
_POOLS = {"MHATokenToKVPool", "MLATokenToKVPool", "SWAKVPool", *_INDEXED}


def why_not(
    scheduler: Any, shared_pools: list[Any], shared_states: list[Any], stages: int = 1
) -> str | None:
    """The shared pools are those whose memory is ours: the model's, and any draft model's."""
    tree, allocator = scheduler.tree_cache, scheduler.token_to_kv_pool_allocator
    parts = allocators_of(allocator)
    if tree.disable and versions.role_of(scheduler) == "decode":
        return DECODING_WITHOUT
    if tree.disable:
        return "the radix cache is turned off"
    has_states = bool(scheduler.is_hybrid_ssm)
    if has_states and (option := _puts_states_in_doubt(tree.req_to_token_pool, shared_states)):
        return f"recurrent state is not kept with {option}"
    if versions.role_of(scheduler) and (has_states or len(parts) > 1):
        return "recurrent state and sliding windows are not kept in disaggregation"
    if has_states and stages > 1:
        return "recurrent state is not kept in a pipeline"
    if (drafter := getattr(scheduler.spec_algorithm, "name", None)) not in ("NONE", *DRAFTERS):
        return f"the cache is not kept with {drafter} speculative decoding"
    components = len(getattr(tree, "components", [tree]))
    if not versions.can_keep(tree) or components != len(parts) + has_states or components > 2:
        return f"this model's {type(tree).__name__} is not kept"
    for each in (allocator, *parts):
        if type(each).__name__ not in _ALLOCATORS or each.need_sort:
            return f"the pages of a {type(each).__name__} are not kept"
    own = [pool for part in parts for pool in _attention_in(part.get_kvcache())]
    for pool in (*_attention_in(allocator.get_kvcache()), *own, *shared_pools):
        if type(pool).__name__ not in _POOLS:
            return f"a {type(pool).__name__} is not kept"
        if getattr(pool, "is_quantized_kv_cache", False):  # every step writes its workspace
            return "the cache is not kept with this --kv-cache-dtype"
        if getattr(pool, "index_kpool", 1) != 1:  # each request has the end of it
            return "an index of pooled keys is not kept"
        if type(pool).__name__ in _INDEXED and (has_states or versions.role_of(scheduler)):
            return "sparse attention is not kept with recurrent state, or in disaggregation"
    if any(pool not in shared_pools for pool in own):
        return "a KV cache of this type is not kept"
    if any(pool.size != parts[0].size for pool in shared_pools if pool not in own):
        return "the draft model's KV cache is not the size of the model's"
    return None


def _attention_in(pool: Any) -> list[Any]:
    if type(pool).__name__ == "MiniMaxSparseKVPool":
        return [each for each in (pool.main_pool, pool.index_kv_pool, pool.index_k_pool) if each]
    return [pool.full_kv_pool if type(pool).__name__ == "HybridLinearKVPool" else pool]


def _puts_states_in_doubt(table: Any, shared_states: list[Any]) -> str | None:
    """With these, a slot of the model's pool is not the whole of a state."""
    pool = table.mamba_pool
    if table.mamba_ckpt_pool is not None:
        return "--enable-int8-mamba-checkpoint"
    if pool.mamba_cache.replayssm_g is not None:
        return "ReplaySSM"
    is_plain = type(table.mamba_allocator).__name__ == "MambaSlotAllocator"
    if not is_plain or shared_states != [pool] or versions.has_more_than_states(pool):
        return "this model's pools of states"
    return None
