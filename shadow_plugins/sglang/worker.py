"""The model runner's weights and KV memory."""

import inspect
from typing import TYPE_CHECKING, Any

from shadow_core.base.errors import ShadowError
from shadow_core.in_engine import keeper_link, kv_layout, plugin
from shadow_core.in_engine.hooks import Original
from shadow_plugins.sglang import versions

if TYPE_CHECKING:
    from shadow_core.in_engine.memory.rank import Rank

_OF_CACHE = """
    kv_cache_dtype page_size attention_backend max_total_tokens
    speculative_algorithm speculative_draft_model_path
"""
_SHAPING = "model_path revision json_model_override_args dtype quantization load_format" + _OF_CACHE

MOST_ASIDE = 0.15  # of the GPU; a user who sets aside more is leaving it for something else

rank: "Rank"
_pools: list[Any] = []
_only_copies = False
_mem_fraction = 1.0


def start(original: Original, *args: Any, **kwargs: Any) -> None:
    global rank, _mem_fraction
    from shadow_core.in_engine.memory.rank import Rank, checkpoint_stamp
    from shadow_core.in_engine.memory.tensors import device_name

    given = inspect.signature(original).bind(*args, **kwargs).arguments
    if not given.get("is_draft_worker"):
        options = versions.resolved(given["server_args"], ["device", *_SHAPING.split()])
        kind, model = options.pop("device"), given["model_config"]
        fingerprint = {name: str(value) for name, value in options.items()}
        commit = getattr(model.hf_config, "_commit_hash", None)  # gone from newer transformers
        fingerprint |= {"engine": plugin.hooks().engine, "commit": str(commit)}
        fingerprint["checkpoint"] = str(checkpoint_stamp(model.model_path))
        device = "cpu" if kind == "cpu" else f"{kind}:{given['gpu_id']}"
        share = {"--mem-fraction-static": given["mem_fraction_static"]}
        link = keeper_link.connect()
        rank = Rank(link, device_name(device), 0, fingerprint, _OF_CACHE.split(), share)
        rank.takes_images = bool(model.is_multimodal)
        _mem_fraction = given["mem_fraction_static"]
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


def kv_budget(original: Original, configurator: Any, free_gib: float, *args: Any) -> int:
    if getattr(configurator, "mambaish_config", None) is not None:
        raise ShadowError("on SGLang, a model with recurrent state cannot have a shadow")
    # A shadow needs what SGLang sets aside for one engine's activations and graphs.
    aside = int(free_gib * min(1 - _mem_fraction, MOST_ASIDE) * 2**30)
    return rank.kv_budget(lambda: original(configurator, free_gib, *args), False, aside)


def allocate_kv(original: Original, pool: Any) -> None:
    with rank.kv_allocation(lambda _: True):
        original(pool)
    _pools.append(pool)


def layout(scheduler: Any) -> list[str]:
    """Each engine chooses its own kernels, and variables can change how they arrange a token."""
    kernel = type(scheduler.tp_worker.model_runner.attn_backend).__name__
    return kv_layout.describe((kernel, tensor) for tensor in kv_tensors())


def kv_tensors() -> list[Any]:
    return kv_layout.tensors_in(
        [value for pool in _pools for name, value in vars(pool).items() if name.endswith("_buffer")]
    )
