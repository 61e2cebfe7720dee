"""All that differs between the versions of SGLang."""

import argparse
import importlib.metadata
import os
from typing import Any

from shadow_core.in_engine.hooks import Original

CHECKED = ("0.5.17", "1.0.1")

# The trees that can be kept, and the method by which each takes in a finished request.
_FINISH = {"RadixCache": "cache_finished_req", "UnifiedRadixCache": "checkpoint"}
FINISH = (
    "sglang.srt.mem_cache.radix_cache:RadixCache.cache_finished_req"
    "|sglang.srt.mem_cache.unified_radix_cache:UnifiedRadixCache.checkpoint"
)
READ_CONFIG = (
    "sglang.srt.server_args_config_parser:ConfigArgumentMerger._parse_yaml_config"
    "|sglang.srt.utils.server_args_config_parser:ConfigArgumentMerger._parse_yaml_config"
)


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


def is_plain_tree(tree: Any) -> bool:
    """0.5's `RadixCache`, or 1.0's `UnifiedRadixCache` with only one kind of cache in it."""
    known = hasattr(tree, _FINISH.get(type(tree).__name__, ""))
    return known and len(getattr(tree, "components", ())) <= 1


def slots_of(tree: Any, match: Any) -> Any:
    """Those of a prefix that the tree has matched. 1.0 gathers them only when asked."""
    if hasattr(match, "device_indices"):
        return match.device_indices
    return tree.path_device_indices(match.last_device_node)


def attends_ahead(request: Any) -> bool:
    return bool(getattr(request, "bidir_prefix_len", -1) >= 0)


def salt_of(request: Any) -> Any:
    """0.5 has made it part of `extra_key` already."""
    return getattr(request, "cache_salt", None)


def is_keyed_on_media(request: Any) -> bool:
    """From 1.0 the tree also keys on the identities of media, for which the journal has no room."""
    return hasattr(request, "media_prefix_identity") and request.multimodal_inputs is not None


def row_of(request: Any) -> Any:
    """A request's row in the table of its tokens' slots."""
    return (request if "req_pool_idx" in vars(request) else request.kv).req_pool_idx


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
