"""The model runner's weights and KV memory."""

import inspect
import math
from typing import TYPE_CHECKING, Any

from shadow_core.in_engine import keeper_link, kv_layout, plugin
from shadow_core.in_engine.hooks import Original
from shadow_plugins.sglang import versions

if TYPE_CHECKING:
    from shadow_core.in_engine.memory.checksums import DeviceChecksums
    from shadow_core.in_engine.memory.rank import Rank
    from shadow_plugins.sglang.pools import Pool, Pools

_OF_MODEL = """
    model_path revision json_model_override_args dtype quantization load_format
    tp_size pp_size ep_size moe_dense_tp_size moe_a2a_backend
    dp_size attn_dp_size enable_dp_attention enable_dp_lm_head
"""
_OF_CACHE = """
    kv_cache_dtype page_size attention_backend max_total_tokens mamba_ssm_dtype linear_attn_backend
    speculative_algorithm speculative_draft_model_path
"""

rank: "Rank"
pools: list[Any] = []
states: list[Any] = []  # pools of recurrent states
_only_copies = False
mem_fraction = 1.0
place: versions.Place


def _device(kind: str, number: int) -> str:
    from shadow_core.in_engine.memory.tensors import device_name

    return device_name("cpu" if kind == "cpu" else f"{kind}:{number}")


def wait_for_turn(original: Original, **kwargs: Any) -> Any:
    """1.0 connects its ranks before it makes a model runner, which takes memory on their GPUs."""
    from sglang.srt.runtime_context import get_device

    keeper_link.connect().wait_for_turn(_device(kwargs["device"], get_device().gpu_id))
    return original(**kwargs)


def start(original: Original, *args: Any, **kwargs: Any) -> None:
    global rank, mem_fraction, place
    from shadow_core.in_engine.memory.rank import Rank, checkpoint_stamp

    given = inspect.signature(original).bind(*args, **kwargs).arguments
    if not given.get("is_draft_worker"):
        options = versions.resolved(given["server_args"], f"device {_OF_MODEL} {_OF_CACHE}".split())
        kind, model = options.pop("device"), given["model_config"]
        fingerprint = {name: str(value) for name, value in options.items()}
        commit = getattr(model.hf_config, "_commit_hash", None)  # gone from newer transformers
        fingerprint |= {"engine": plugin.hooks().engine, "commit": str(commit)}
        fingerprint["checkpoint"] = str(checkpoint_stamp(model.model_path))
        device = _device(kind, given["gpu_id"])
        place = versions.place_of(given)
        share = {"--mem-fraction-static": given["mem_fraction_static"]}
        rank = Rank(
            keeper_link.connect(), device, place.number, fingerprint, _OF_CACHE.split(), share
        )
        rank.takes_images, rank.replica = bool(model.is_multimodal), place.replica
        mem_fraction = given["mem_fraction_static"]
    original(*args, **kwargs)


def load_model(original: Original, **kwargs: Any) -> Any:
    global _only_copies
    # Quantised loaders and draft models keep Python values that come from what they read.
    _only_copies = kwargs["model_config"].quantization is None and not kwargs["is_draft_worker"]
    return rank.load(lambda: original(**kwargs), model_of=lambda loaded: loaded.model)


def load_weights(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    plugin.hooks().attach(model, read_checkpoint)
    try:
        return original(model, *args, **kwargs)
    finally:
        del model.load_weights


def read_checkpoint(original: Original, weights: Any) -> None:
    rank.read_checkpoint(lambda: original(weights), _only_copies)


def allocate_kv(original: Original, pool: Any, *args: Any, **kwargs: Any) -> Any:
    """A pool with an index comes here again for that, which in some layers is empty."""
    is_new = pool not in pools
    with rank.kv_allocation(lambda _: True, may_be_empty=not is_new):
        made = original(pool, *args, **kwargs)
    if is_new:
        pools.append(pool)
    return made


def allocate_states(original: Original, pool: Any, **kwargs: Any) -> None:
    """The states come first. What follows is a drafter's scratch, which each engine must have."""
    shape = kwargs["cache_params"].shape
    count = sum(math.prod(each) > 0 for each in (*shape.conv, shape.temporal))
    is_state = iter([True] * (1 if kwargs.get("envelope_layout") else count))
    with rank.kv_allocation(lambda _: next(is_state, False)):
        original(pool, **kwargs)
    if all(rank.kv.holds(tensor.data_ptr()) for tensor in _state_tensors([pool])):
        states.append(pool)


def sample(original: Original, sampler: Any, output: Any, info: Any, *args: Any, **kw: Any) -> Any:
    """On scratch, 32-bit states lie over 16-bit KV. torch's sampling asserts on what that gives."""
    if not (rank.kv.is_real or versions.is_greedy(info)):
        output.next_token_logits.nan_to_num_(nan=0, posinf=0, neginf=-math.inf)
    return original(sampler, output, info, *args, **kw)


def _state_tensors(of: list[Any]) -> list[Any]:
    return kv_layout.tensors_in([(p.mamba_cache.conv, p.mamba_cache.temporal) for p in of])


def layout(scheduler: Any) -> list[str]:
    """Each engine chooses its own kernels, and variables can change how they arrange a token."""
    backend = scheduler.tp_worker.model_runner.attn_backend
    kernel = "+".join(
        type(part).__name__ for part in vars(backend).get("attn_backend_list", [backend])
    )
    tensors = kv_tensors(pools) + _state_tensors(states)
    return kv_layout.describe((kernel, tensor) for tensor in tensors)


def kv_tensors(of: list[Any]) -> list[Any]:
    """In 1.0 a pool's index is a property."""
    names = [(pool, name) for pool in of for name in dir(pool) if name.endswith("_buffer")]
    return kv_layout.tensors_in([getattr(pool, name) for pool, name in names])


def watch_kv(of: "Pools") -> list[tuple["Pool", "DeviceChecksums"]]:
    """A draft model's pages are summed with those of the model's own that have their numbers."""
    windows = [of.window.allocator.get_kvcache()] if of.window else []
    full = kv_tensors([pool for pool in pools if pool not in windows])
    parts = []
    for pool, tensors in zip(
        of, (full, kv_tensors(windows) or _state_tensors(states)), strict=False
    ):
        rank.watch_kv(tensors, pool.units)
        parts.append((pool, rank.checksums))
    return parts
