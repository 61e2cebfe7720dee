"""What `doctor` can tell of an SGLang command without running it."""

import argparse
import json
from typing import Any
from unittest import mock

from shadow_plugins.sglang import command

STARTS = ("sglang serve", "python -m sglang.launch_server")
# What `cache.unkeepable` and `worker.kv_budget` will make of each family of models. Any other
# keeps its cache. For the unknown, SGLang chooses a tree or a page size by the model and the GPU.
FAMILIES = {
    "recurrent state": "refused",
    "chunked attention": "cold",
    "cross-attention": "unknown",
    "layers of different cache sizes": "cold",
    "compressed attention": "cold",
    "sparse attention": "cold",
    "sliding windows": "unknown",
    "latent attention": "unknown",
}
COST = {
    "gpu_bytes": int(1.86 * 2**30),
    "kv_share": 1 - 704_306 / 809_583,
    "spare_host_bytes": None,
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
    if args.speculative_algorithm:
        return "cold", "it is not kept with speculative decoding"
    if (args.page_size or 1) > 1:
        return "cold", "it is kept only with a page size of 1"
    if args.attention_backend not in (None, "fa3", "flashinfer", "torch_native", "triton"):
        return "unknown", f"{args.attention_backend} may need a page size above 1"
    return None


def describe(args: argparse.Namespace) -> dict[str, Any]:
    return {
        "unsupported": command.unsupported(args),
        "listen": command.listen_of(args),
        "model": args.model_path,
        "revision": args.revision,
        "overrides": json.loads(args.json_model_override_args),
        "cache": _cache(args),
    }
