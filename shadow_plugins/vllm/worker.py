"""Each rank's weights and KV memory."""

import copy
from typing import TYPE_CHECKING, Any

import numpy as np

from shadow_core.base.errors import ShadowError
from shadow_core.in_engine import hub, keeper_link, kv_layout, plugin
from shadow_core.in_engine.hooks import Original
from shadow_core.journal.rows import Units
from shadow_plugins.vllm import keepable, layout, rank_connector, replicas, versions

if TYPE_CHECKING:
    from shadow_core.in_engine.memory.rank import Rank

UNSUMMED = "shadow_engine_unsummed"  # on a step: the blocks to sum before it runs
# The keys of the fingerprint that leave the target model's weights as they are.
_CACHE_KEYS = ("KV dtype", "block size", "attention backend", "prefix hash", "speculation", "draft")

_rank: "Rank"
_worker: Any


def rank() -> "Rank":
    return _rank


def _fingerprint(config: Any) -> dict[str, Any]:
    from shadow_core.in_engine.memory.rank import checkpoint_stamp

    model, cache, draft = config.model_config, config.cache_config, config.speculative_config
    return {
        "engine": plugin.hooks().engine,
        "model": model.model,
        "revision": getattr(model.hf_config, "_commit_hash", None) or model.revision,
        "checkpoint": checkpoint_stamp(model.model),
        "overrides": repr(model.hf_overrides) if isinstance(model.hf_overrides, dict) else None,
        "dtype": str(model.dtype),
        "quantization": model.quantization,
        "load format": str(config.load_config.load_format),
        "tensor parallel size": config.parallel_config.tensor_parallel_size,
        "pipeline parallel size": config.parallel_config.pipeline_parallel_size,
        "data parallel size": config.parallel_config.data_parallel_size,
        "expert parallel": config.parallel_config.enable_expert_parallel,
        "KV context parallelism": [
            config.parallel_config.decode_context_parallel_size,
            config.parallel_config.cp_kv_cache_interleave_size,
        ],
        "KV dtype": cache.cache_dtype,
        "block size": cache.block_size,
        "attention backend": str(config.attention_config.backend),
        "prefix hash": cache.enable_prefix_caching and cache.prefix_caching_hash_algo,
        "speculation": draft and f"{draft.method} {draft.model} {draft.num_speculative_tokens}",
        "draft": draft and draft.model and checkpoint_stamp(draft.model),
    }


def init_device(original: Original, wrapper: Any) -> None:
    global _rank, _worker
    import torch
    from vllm.platforms import current_platform

    from shadow_core.in_engine.memory.rank import Rank
    from shadow_core.in_engine.memory.tensors import device_name

    worker, link = wrapper.worker, keeper_link.connect()
    _worker = worker
    with link.guard():
        replica = replicas.index_of(worker.vllm_config)
        earlier = replica * worker.parallel_config.world_size  # ranks, of other replicas
        device = torch.device(current_platform.device_type)
        if device.type == "cuda":
            if ids := worker.parallel_config.assigned_physical_gpu_ids:
                from vllm.platforms.interface import set_assigned_physical_gpu_ids

                set_assigned_physical_gpu_ids(ids)
            visible = current_platform.logical_device_id_to_visible_device_id
            device = torch.device(
                "cuda", visible(layout.first_device(worker.parallel_config) + worker.local_rank)
            )
        number, fingerprint = earlier + worker.rank, _fingerprint(worker.vllm_config)
        share = {"--gpu-memory-utilization": worker.cache_config.gpu_memory_utilization}
        _rank = Rank(link, device_name(device), number, fingerprint, _CACHE_KEYS, share)
        _rank.replica = replica
        _rank.takes_images = worker.vllm_config.model_config.is_multimodal_model
        original(wrapper)
        if device_name(worker.device) != _rank.device:
            raise ShadowError(f"vLLM chose {worker.device}, but our pages are on {device}")
        plugin.hooks().attach(worker, kv_budget, worker)


def request_memory(original: Original, snapshot: Any, *args: Any, **kwargs: Any) -> Any:
    """vLLM refuses to start beside a full GPU, which is where every shadow starts."""
    roomy = copy.copy(snapshot)
    roomy.free_memory = snapshot.total_memory
    requested = original(roomy, *args, **kwargs)
    if _rank.first and not args[0].kv_cache_memory_bytes:
        _rank.require_free(requested, "--gpu-memory-utilization")
    return requested


def load_model(original: Original, *args: Any, **kwargs: Any) -> Any:
    with keeper_link.connect().guard(), hub.downloads():
        return _rank.load(lambda: original(*args, **kwargs))


def load_weights(original: Original, loader: Any, model: Any, model_config: Any) -> None:
    # Quantised loaders and draft models keep Python values that come from what they read.
    plain = model_config.quantization is None and model_config.runner_type != "draft"
    _rank.read_checkpoint(lambda: original(loader, model, model_config), only_copies=plain)


def kv_budget(worker: Any, measure: Original) -> int:
    config = worker.cache_config
    budget = _rank.kv_budget(measure, fixed=bool(config.kv_cache_memory_bytes))
    if not _rank.first:
        config.kv_cache_memory_bytes = budget
        measure()  # with the size given, it only compiles and runs the model once
    return budget


def allocate_kv(original: Original, worker: Any, kv_cache_config: Any) -> None:
    sizes = [tensor.size for tensor in kv_cache_config.kv_cache_tensors]
    if not sizes:  # an encoder
        return original(worker, kv_cache_config)  # type: ignore[no-any-return]
    link = keeper_link.connect()
    reason = keepable.why_not(worker.vllm_config, kv_cache_config.kv_cache_groups)
    with link.guard():
        _rank.defer_kv(reason)
        with _rank.kv_allocation({*sizes, sum(sizes)}.__contains__):  # a connector may want one
            original(worker, kv_cache_config)
        if link.kv == "shared":
            parts = [] if reason else _parts(worker, kv_cache_config)
            _rank.agree("KV layout", reason or kv_layout.describe(parts))
            _rank.agree("block sizes", versions.block_sizes(kv_cache_config.kv_cache_groups))
            _rank.watch_kv(
                kv_layout.tensors_in([kv for _, kv in parts]), kv_cache_config.num_blocks
            )


def _parts(worker: Any, kv_cache_config: Any) -> list[tuple[str, Any]]:
    """Each engine chooses its own kernels, and variables can change how they arrange a block."""
    layers = worker.vllm_config.compilation_config.static_forward_context
    return [
        (layers[name].get_attn_backend().get_name(), getattr(layers[name], "kv_cache", None))
        for group in kv_cache_config.kv_cache_groups
        for name in group.layer_names
        if name in layers
    ]


def execute(original: Original, worker: Any, step: Any, *args: Any, **kwargs: Any) -> Any:
    with keeper_link.connect().guard():
        rank_connector.hide(worker)
        if _rank.host_tier and step.total_num_scheduled_tokens:
            _rank.host_tier.step_finished()
        if units := vars(step).get(UNSUMMED):
            _rank.checksums.record(np.array(units, np.intp))
        return original(worker, step, *args, **kwargs)


def find_damage(_worker: Any, units: Units) -> Units:
    return _rank.checksums.damaged(units)


def wipe(_worker: Any, units: Units) -> None:
    _rank.checksums.wipe(units)


def skip_draws(generator: Any, count: int) -> None:
    """Put a seeded request's generator where sampling this many tokens leaves it."""
    import torch

    sample = _worker.model_runner.sampler.topk_topp_sampler
    size = _worker.vllm_config.model_config.get_vocab_size()
    for _ in range(1 if _rank.on_gpu else count):
        sample(torch.zeros(1, size, device=_worker.device), {0: generator}, None, None)
    if _rank.on_gpu:
        generator.set_offset(count * generator.get_offset())
