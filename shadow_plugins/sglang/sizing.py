"""What SGLang decides by free memory, which a shadow lacks. All ranks must decide alike."""

from typing import Any

from shadow_core.base.errors import OutOfMemory, ShadowError
from shadow_core.in_engine.hooks import Original
from shadow_plugins.sglang import ranks, versions, worker

MOST_ASIDE = 0.15  # of the GPU; a user who sets aside more is leaving it for something else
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
    # A shadow needs what SGLang sets aside for one engine's activations and graphs.
    aside = int(free_gib * min(1 - worker.mem_fraction, MOST_ASIDE) * _GIB)
    _is_measuring = True
    budget = rank.kv_budget(lambda: original(configurator, free_gib, *args), False, aside)
    _is_measuring = False
    budget = min(everyone.gather(budget))
    return budget if configurator.mambaish_config is None else _less_states(configurator, budget)


def size_states(original: Original, configurator: Any, free_gib: float) -> Any:
    """Only the first engine measures, but each must size its pool of recurrent states."""
    return free_gib if _is_measuring else original(configurator, free_gib)


def _less_states(configurator: Any, budget: int) -> int:
    """Each engine has a pool of states to itself. They keep their usual ratio to the KV."""
    (ratio,) = versions.resolved(configurator.server_args, ["mamba_full_memory_ratio"]).values()
    for_one = budget / _GIB * (1 + ratio) / (1 + 2 * ratio)
    states = for_one - configurator._handle_max_mamba_cache(for_one)
    if (left := budget - int(2 * states * _GIB)) <= 0:
        raise OutOfMemory("too little memory for two engines' states: lower --max-mamba-cache-size")
    return left
