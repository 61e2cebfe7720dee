"""What `doctor` can tell of an SGLang command without running it."""

import argparse
import json
from typing import Any
from unittest import mock

from shadow_plugins.sglang import command, keepable

STARTS = ("sglang serve", "python -m sglang.launch_server")
# What `keepable.why_not` will make of each family of models. Any other keeps its cache.
FAMILIES = {
    "cross-attention": "unknown",
    "compressed attention": "refused",
    "sparse attention and recurrent state": "cold",
    "recurrent state and sliding windows": "cold",
}
_STATES_IN_DOUBT = (
    "enable_int8_mamba_checkpoint enable_linear_replayssm enable_linear_replayssm_spec"
)
COST = {
    "gpu_bytes": int(3.64 * 2**30),  # its room, which comes out of the KV cache
    "kv_share": 1 - 804_002 / 830_868,
    "spare_host_bytes": int(2.31 * 2**30),
    "measured_with": "SGLang 0.5.17 and an 8B model on one H200",
}


def parse(words: list[str]) -> argparse.Namespace:
    from sglang.srt import plugins, server_args

    plugins.load_plugins()
    if words and not words[0].startswith("-"):
        words = ["--model-path", *words]
    # The real one would start the worker, or else look at the GPU.
    with mock.patch.object(server_args.ServerArgs, "from_cli_args", lambda args: args):
        return server_args.prepare_server_args(words)  # type: ignore[no-any-return]


def _cache(args: argparse.Namespace) -> tuple[str, str] | None:
    if args.disable_radix_cache:
        return "off", "the radix cache is turned off"
    if args.disaggregation_mode == "decode" and not args.disaggregation_decode_enable_radix_cache:
        return "off", keepable.DECODING_WITHOUT
    drafter = str(args.speculative_algorithm or "").upper()
    if drafter not in ("", "NEXTN", *keepable.DRAFTERS):  # NEXTN is EAGLE
        return "cold", f"it is not kept with {drafter} speculative decoding"
    if "fp4" in args.kv_cache_dtype or args.kv_cache_dtype == "mxfp8":
        return "cold", f"it is not kept with --kv-cache-dtype {args.kv_cache_dtype}"
    if args.enable_page_major_kv_layout:
        return "cold", "it is not kept with --enable-page-major-kv-layout"
    return None


def describe(args: argparse.Namespace) -> dict[str, Any]:
    doubts_states = args.pp_size > 1 or any(map(vars(args).get, _STATES_IN_DOUBT.split()))
    cold = ["recurrent state"] if doubts_states else []
    if args.disaggregation_mode != "null":
        cold = ["recurrent state", "sliding windows", "sparse attention"]
    return {
        "unsupported": command.unsupported(args),
        "listen": command.listen_of(args),
        "peers_of": command.peers_of,
        "model": args.model_path,
        "revision": args.revision,
        "overrides": json.loads(args.json_model_override_args),
        "cache": _cache(args),
        "families": dict.fromkeys(cold, "cold"),
    }
