"""What `doctor` can tell of a `vllm serve` command without running it."""

import argparse
from typing import Any

from shadow_plugins.vllm import command, layout

STARTS = ("vllm serve",)
# What `keepable.why_not` will make of each family of models. Any other keeps its cache.
FAMILIES = {
    "chunked attention": "cold",
    "cross-attention": "cold",
    "compressed attention": "cold",
    "sparse attention": "unknown",
}
COST = {
    "gpu_bytes": int(1.58 * 2**30),
    "kv_share": 1 - 790_576 / 814_368,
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
    doubts_states = args.speculative_config or given.get("use_replayssm")
    doubts_states = doubts_states or given.get("mamba_cache_mode") == "all"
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
