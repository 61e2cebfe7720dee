"""All that differs between the versions of SGLang."""

import argparse
import functools
import importlib.metadata
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest import mock

from shadow_core.in_engine.hooks import Original

CHECKED = ("0.5.17", "1.0.1")

UNIFIED = "sglang.srt.mem_cache.unified_radix_cache:UnifiedRadixCache"
# The method by which a tree takes in a finished request.
FINISH = f"{UNIFIED}.cache_finished_req|{UNIFIED}.checkpoint"
WINDOW_PROTECTED = f"{UNIFIED}.swa_protected_size|{UNIFIED}.window_protected_size"
_COMPONENTS = "sglang.srt.mem_cache.unified_cache.components"
STATE_CACHED = (
    f"{_COMPONENTS}.mamba_component:MambaComponent.cleanup_after_caching_req"
    f"|{_COMPONENTS}.mamba:MambaComponent.cleanup_after_caching_req"
)
READ_CONFIG = (
    "sglang.srt.server_args_config_parser:ConfigArgumentMerger._parse_yaml_config"
    "|sglang.srt.utils.server_args_config_parser:ConfigArgumentMerger._parse_yaml_config"
)


@functools.cache
def before_1_0() -> bool:
    return importlib.metadata.version("sglang").startswith("0.")


def admin_key(args: argparse.Namespace) -> str | None:
    variable = None if before_1_0() else os.environ.get("SGLANG_ADMIN_API_KEY")
    return args.admin_api_key or variable or None


def resolved(server_args: Any, names: list[str]) -> dict[str, Any]:
    """Options, with what SGLang chose for those left out. 1.0 keeps its choices apart."""
    chosen = server_args.resolved_dict() if hasattr(server_args, "resolved_dict") else {}
    return {name: chosen.get(name, getattr(server_args, name, None)) for name in names}


def skip_freezing(_original: Original, *_: Any, **__: Any) -> None:
    """1.0 asks for it on the public address, where the active engine would get the request."""


def tokenized(tokenize: Original, tokens: list[int]) -> tuple[Any, ...]:
    """What `_tokenize_texts` returns for a plain text. 1.0 adds a mask of special tokens."""
    masked = "return_special_tokens_mask" in tokenize.__code__.co_varnames
    return (tokens, None, None) if masked else (tokens, None)


def detokenize_from(request: Any, context: int, sent: int) -> None:
    """Leave a request as if its first `sent` tokens had gone out, the last from `context`."""
    request.send_token_offset = sent
    if before_1_0():
        request.surr_and_decode_ids = request.output_ids[context:sent]
        request.surr_offset, request.read_offset, request.cur_decode_ids_len = context, sent, sent


def couples_replicas(args: argparse.Namespace) -> bool:
    return bool(args.enable_dp_attention if before_1_0() else args.attn_dp_size > 1)


def replicas_in(args: argparse.Namespace) -> int:
    return int(max(args.dp_size, 1 if before_1_0() else args.attn_dp_size))


class Place(NamedTuple):
    number: int  # of the rank, in the whole engine
    replica: int
    stages: int  # of a replica
    width: int  # the ranks of a stage


def place_of(runner_arguments: dict[str, Any]) -> Place:
    from sglang.srt.runtime_context import get_parallel

    own = runner_arguments.get("ps") or get_parallel()
    apart = (own.dp_rank or 0) * (own.attn_dp_size == 1)  # whole copies of the engine before it
    number = (apart * own.pp_size + own.pp_rank) * own.tp_size + own.tp_rank
    width = own.tp_size // own.attn_dp_size
    return Place(number, number // (width * own.pp_size), own.pp_size, width)


def events_option(scheduler: Any) -> str | None:
    option: str | None = scheduler.kv_events_publisher.kv_events_config
    return option


def is_overlapped(scheduler: Any) -> bool:
    """Whether the model runs on a stream of its own, a step ahead of its results."""
    from sglang.srt.runtime_context import get_schedule

    return bool(scheduler.enable_overlap if before_1_0() else get_schedule().launches_before_result)


def can_keep(tree: Any) -> bool:
    """1.0's `RadixCache` is for models that have only sliding windows."""
    return type(tree).__name__ in ("UnifiedRadixCache", *["RadixCache"] * before_1_0())


def choose_hierarchy(args: argparse.Namespace) -> None:
    """The one tree that both versions have, and a size that free memory does not decide."""
    if before_1_0():
        os.environ["SGLANG_ENABLE_UNIFIED_RADIX_TREE"] = "1"
    else:
        args.hicache_host_memory_fraction = None
    os.environ["SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND"] = "python"


def ample_host_memory() -> AbstractContextManager[Any]:
    """While a pool of the hierarchical cache is made."""
    from sglang.srt.mem_cache.pool_host import base

    if before_1_0():
        return mock.patch.object(base, "HICACHE_HOST_MEMORY_RESERVE_BYTES", -(2**62))
    return base.host_memory_budget_scope((2**62, 0))  # type: ignore[no-any-return]


def no_room_for_answers() -> AbstractContextManager[Any]:
    """While the scheduler admits requests."""
    module = "schedule_policy" if before_1_0() else "scheduler_components.prefill_admission"
    return mock.patch(f"sglang.srt.managers.{module}.CLIP_MAX_NEW_TOKENS", 1)


def put_first(queue: Any, is_first: Callable[[Any], bool]) -> None:
    ordered = sorted(queue, key=is_first, reverse=True)
    if before_1_0():
        queue[:] = ordered
    else:
        queue.reorder(ordered)


def queue_like(queue: Any) -> Any:
    return [] if before_1_0() else type(queue)(queue.kind)


def enqueue(queue: Any, request: Any) -> None:
    if before_1_0():
        queue.append(request)
    else:
        from sglang.srt.managers.scheduler_components.request_list import move

        move([request], queue)


def role_of(scheduler: Any) -> str | None:
    """In disaggregated serving."""
    role: str = scheduler.disaggregation_mode.value
    return None if role == "null" else role


def is_greedy(sampling: Any) -> bool:
    """Of a whole batch."""
    return bool(sampling.is_all_greedy if before_1_0() else sampling.facts.all_greedy)


def has_bigram_keys(tree: Any) -> bool:
    return bool(getattr(getattr(tree, "tree_core", tree), "is_eagle", False))


def insert(tree: Any, key: Any, slots: Any, window_start: int, state: Any) -> Any:
    """Layers with a sliding window lack the slots before `window_start`."""
    from sglang.srt.mem_cache.base_prefix_cache import InsertParams
    from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

    # With prev_prefix_len, the slots of a prefix that the tree has are not freed.
    params = InsertParams(key=key, value=slots, mamba_value=state, prev_prefix_len=len(slots))
    if hasattr(params, "swa_evicted_seqlen"):
        params.swa_evicted_seqlen = window_start
    elif window_start:
        params.set_evicted_seqlen(ComponentType.SWA, window_start)
    return tree.insert(params)


def state_component(tree: Any) -> Any:
    from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

    return tree.components[ComponentType.MAMBA]


def has_more_than_states(pool: Any) -> bool:
    """In 1.0 some models keep other things by a state's slot."""
    return bool(getattr(pool, "_slot_siblings", ()))


def match(tree: Any, key: Any) -> Any:
    """The longest cached prefix, which then counts as just used."""
    from sglang.srt.mem_cache.base_prefix_cache import MatchPrefixParams

    return tree.match_prefix(MatchPrefixParams(key=key))


def path_to(tree: Any, node: Any, key: Any) -> Any:
    """The slots of a node and all above it. A match would stop short where a window is lacking."""
    if hasattr(tree, "tree_core"):
        return tree.tree_core.collect_full_device_indices(node, tree.root_node_handle())
    return match(tree, key).device_indices


def attends_ahead(request: Any) -> bool:
    return bool(getattr(request, "bidir_prefix_len", -1) >= 0)


def salt_of(request: Any) -> Any:
    """0.5 has made it part of `extra_key` already."""
    return getattr(request, "cache_salt", None)


def choose_media_transport(args: argparse.Namespace) -> None:
    """1.0's default. 0.5's gives each engine a pool on the GPU, which a standby cannot use."""
    is_chosen = "SGLANG_USE_CUDA_IPC_TRANSPORT" in os.environ
    if before_1_0() and not (is_chosen or args.keep_mm_feature_on_device):
        args.mm_feature_transport = args.mm_feature_transport or "cpu"


def hash_media(processor: Any, made: Any) -> None:
    """As the scheduler would, unless it is to do so on the GPU, which gives other hashes."""
    from sglang.srt.environ import envs

    if not before_1_0():
        processor.finalize_cache_identities(made)
    for item in made.mm_items if envs.SGLANG_MM_BUFFER_SIZE_MB.get() <= 0 else ():
        if item.is_valid():
            item.set_pad_value()


def key_media_by_tokens(request: Any) -> None:
    """For a few models 1.0 puts digests of images in its keys, for which the journal has no room.

    Have it tell them apart as it does for every other model: by their tokens, or else by a salt.
    """
    if hasattr(request, "media_prefix_identity") and (
        request.media_prefix_identity.boundaries or request.mm_cache_proof is not None
    ):
        request.media_prefix_enabled = False
        request.bind_multimodal_cache_namespace()


def kv_of(request: Any) -> Any:
    """What has a request's row in the table of slots, its state's slot and the length of its KV."""
    return request if "req_pool_idx" in vars(request) else request.kv


def count_penalties(orchestrator: Any, row: int, request: Any, overlapped: bool) -> None:
    """In 0.5 a request's penalties start from nothing at each prefill. Later versions replay them.

    With overlap scheduling, 0.5 counts each token a step late, starting from the prompt's last.
    """
    import torch

    history = list(request.output_ids)
    if overlapped:
        history = [request.origin_input_ids[-1], *history[:-1]]
    ids = torch.tensor(history, device=orchestrator.device)
    for kind in orchestrator.penalizers.values():
        if (penalty := getattr(kind, "frequency_penalties", None)) is not None:
            counted = kind.cumulated_frequency_penalties[row]
            counted.index_add_(0, ids, penalty[row].expand(len(ids)))
        if (penalty := getattr(kind, "presence_penalties", None)) is not None:
            kind.cumulated_presence_penalties[row, ids] = penalty[row]
        if (penalty := getattr(kind, "repetition_penalties", None)) is not None:
            kind.cumulated_repetition_penalties[row, ids] = penalty[row]
        if getattr(kind, "len_output_tokens", None) is not None:
            kind.len_output_tokens[row] = len(history)
