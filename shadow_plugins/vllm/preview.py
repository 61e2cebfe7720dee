"""What `doctor` can tell of a `vllm serve` command without running it."""

import argparse
from typing import Any

from shadow_plugins.vllm import command, layout, versions

STARTS = ("vllm serve",)
# What `keepable.why_not` will make of each family of models. Any other keeps its cache.
FAMILIES = {
    "cross-attention": "cold",
    "attention compressed in pairs": "cold",
    "sparse attention and recurrent state": "cold",
}
COST = {
    "gpu_bytes": int(3.17 * 2**30),  # its room, which comes out of the KV cache
    "kv_share": 1 - 795_136 / 818_048,
    "spare_host_bytes": int(1.44 * 2**30),
    "measured_with": "vLLM 0.26 and an 8B model on one H200",
}


def parse(words: list[str]) -> argparse.Namespace:
    from vllm.entrypoints.cli import serve
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser(prog="vllm")
    serve.ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    args: argparse.Namespace = parser.parse_args(["serve", *words])
    serve.validate_parsed_serve_args(args)  # not `validate`, whose hook would start the worker
    return args


def describe(args: argparse.Namespace) -> dict[str, Any]:
    is_off, given = args.enable_prefix_caching is False, vars(args)
    doubts_states = bool(given.get("use_replayssm")) or given.get("mamba_cache_mode") == "all"
    doubts_states |= bool(args.speculative_config) and versions.mislabels_drafted_states()
    return {
        "unsupported": command.unsupported(args),
        "listen": command.listen_of(args),
        "peers_of": layout.peers_of,
        "model": args.hf_config_path or args.model_tag or args.model,
        "revision": args.revision,
        "overrides": args.hf_overrides,
        "cache": ("off", "prefix caching is turned off") if is_off else None,
        "families": {"recurrent state": "cold"} if doubts_states else {},
    }
