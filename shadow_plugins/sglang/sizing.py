"""What SGLang decides by free memory, which a shadow lacks. All ranks must decide alike."""

from typing import Any

import numpy as np

from shadow_core.base.errors import OutOfMemory, ShadowError
from shadow_core.in_engine.hooks import Original
from shadow_plugins.sglang import ranks, versions, worker

MOST_REQUESTS = 4096  # SGLang's own limit, unless it is given one
_GIB = 2**30

_is_measuring = False


def check_balance(original: Original, **kwargs: Any) -> None:
    """Beside an engine little is free, so a small difference between GPUs is a large share."""
    if worker.rank.first:
        original(**kwargs)


def by_least_memory(original: Original, free: float, *args: Any) -> Any:
    """Ranks that chose differently would wait for each other for ever."""
    return original(min(ranks.connect().gather(free)), *args)


def kv_budget(original: Original, configurator: Any, free_gib: float, *args: Any) -> int:
    global _is_measuring
    rank, everyone = worker.rank, ranks.connect()
    if len({*everyone.gather(rank.first)}) > 1:  # measuring takes every rank, and free GPUs
        raise ShadowError("only some ranks' memory has outlived the engines: restart the worker")
    # SGLang sets this aside for one engine, whatever the model. Most models need far less.
    aside = min(int(free_gib * (1 - worker.mem_fraction) * _GIB), _working_memory(configurator))
    aside += _media_pool(configurator)
    _is_measuring = True
    budget = rank.kv_budget(lambda: original(configurator, free_gib, *args), False, aside)
    _is_measuring = False
    budget = min(everyone.gather(budget))
    return budget if configurator.mambaish_config is None else _less_states(configurator, budget)


def size_states(original: Original, configurator: Any, free_gib: float) -> Any:
    """Only the first engine measures, but each must size its pool of recurrent states."""
    return free_gib if _is_measuring else original(configurator, free_gib)


def _less_states(configurator: Any, budget: int) -> int:
    """The states are shared, but what SGLang counts with them, a drafter's scratch, is not."""
    from sglang.srt.runtime_context import get_schedule

    left = int(configurator._handle_max_mamba_cache(budget / _GIB) * _GIB)
    each = configurator.mambaish_config.mamba2_cache_params.mamba_cache_per_req
    private = max(budget - left - (get_schedule().max_mamba_cache_size + 1) * each, 0)
    if left <= private:
        raise OutOfMemory("too little memory beside the states: lower --max-mamba-cache-size")
    return int(left - private)


def _media_pool(configurator: Any) -> int:
    """Bytes that each engine's HTTP server keeps on the GPU, for images on their way."""
    from sglang.srt.environ import envs

    (transport,) = versions.resolved(configurator.server_args, ["mm_feature_transport"]).values()
    has_pool = configurator.model_config.is_multimodal and transport in ("cuda_ipc", "cuda_vmm")
    return int(envs.SGLANG_MM_FEATURE_CACHE_MB.get()) * 2**20 if has_pool else 0


def _working_memory(configurator: Any) -> int:
    """Bytes for a shadow's table of requests, and for the activations of its longest prefill.

    It has not run the model yet, so these are worked out: 16 bits for each of eight vectors of the
    model's width and four of its feed-forward layers', for each token.
    """
    names = ["chunked_prefill_size", "max_prefill_tokens", "max_running_requests", "tp_size"]
    chunk, longest, requests, ranks = versions.resolved(configurator.server_args, names).values()
    model = configurator.model_config
    sizes = model.hf_text_config.to_dict()

    def most(key: str, otherwise: int) -> int:  # some models have a value for each layer
        return int(np.max(sizes.get(key) or otherwise))

    experts = most("moe_intermediate_size", 0) * most("num_experts_per_tok", 1)
    widest = max(most("intermediate_size", 4 * model.hidden_size), experts)
    tokens = chunk if chunk and chunk > 0 else longest
    table = 4 * (requests or MOST_REQUESTS) * model.context_len
    return int(2 * tokens * (8 * model.hidden_size + 4 * widest // ranks) + table)
