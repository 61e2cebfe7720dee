"""Gives a plain model the pool that $POOL names, since a CPU has no kernels for sparse attention.

So the index is never read. It is there to be shared, checked and damaged.
"""

import os

_CONFIGURATOR = "sglang.srt.mem_cache.kv_cache_configurator:KVCacheConfigurator"
_LATENT = "sglang.srt.models.deepseek_v2:DeepseekV2AttentionMLA"


def _latent_with_an_index(_, configurator, max_total_num_tokens, **options):
    from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool

    model, sizes = configurator.model_config, (max_total_num_tokens, configurator.pool_page_size)
    rank, rope = model.kv_lora_rank, model.qk_rope_head_dim
    latent = rank, configurator.kv_cache_dtype, rope
    return DSATokenToKVPool(*sizes, *latent, 2, "cpu", 128, False, rank + rope)


def _absorb(original, *args):
    """torch's attention cannot read a latent cache in any other way."""
    return type(original(*args)).MLA


def _plain_with_an_index(_, configurator, max_total_num_tokens, **options):
    from sglang.srt.mem_cache.memory_pool import MiniMaxSparseKVPool

    model, sizes = configurator.model_config, (max_total_num_tokens, configurator.pool_page_size)
    heads = model.get_num_kv_heads(1), model.head_dim, 32
    layers = {"dense_layer_ids": [], "sparse_layer_ids": [0, 1], "start_layer": 0, "end_layer": 2}
    layers["disable_value_sparse_layer_ids"] = [1]
    return MiniMaxSparseKVPool(*sizes, configurator.kv_cache_dtype, *heads, device="cpu", **layers)


def place_of(pool, slot):
    """A part of the pool that belongs to this slot: in its index, if it has one."""
    if hasattr(pool, "index_k_pool"):
        return pool.index_k_pool.k_buffer[-1][slot]
    if hasattr(pool, "index_k_with_scale_buffer"):
        return pool.index_k_with_scale_buffer[-1][slot // pool.page_size]
    return pool.v_buffer[-1][slot]


WRAPPERS = {
    "deepseek": {
        f"{_CONFIGURATOR}._build_mla_kv_pool": _latent_with_an_index,
        f"{_LATENT}.dispatch_attn_forward_method": _absorb,
    },
    "minimax": {f"{_CONFIGURATOR}._build_mha_kv_pool": _plain_with_an_index},
}.get(os.environ.get("POOL"), {})
