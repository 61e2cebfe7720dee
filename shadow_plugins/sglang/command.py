"""SGLang's command line: our flags, the options that we refuse, and the start of a worker."""

import argparse
import os
from typing import Any

from shadow_core.base import settings
from shadow_core.base.settings import IN_ENGINE_VARIABLE, Listen, Options
from shadow_core.in_engine import plugin
from shadow_core.in_engine.hooks import Original

_SWITCHES = """
    grpc_mode smg_grpc_mode grpc_port enable_http2 use_ray encoder_only language_only
    enable_memory_saver enable_weights_cpu_backup cuda_graph_persistence torchao_config
    enable_hierarchical_cache enable_lmcache enable_flexkv enable_hisparse enable_unified_memory
    kv_events_config enable_eplb enable_pdmux dllm_algorithm cpu_offload_gb
    nccl_port dist_init_addr delete_ckpt_after_loading skip_tokenizer_init
    incremental_streaming_output checkpoint_engine_wait_weights_before_ready
"""
_COUNTS = """
    tp_size tensor_parallel_size dp_size data_parallel_size pp_size pipeline_parallel_size
    nnodes tokenizer_worker_num detokenizer_worker_num
"""
_VARIABLES = ("SGLANG_RUST_SERVER", "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING")


def unsupported(args: argparse.Namespace) -> dict[str, Any]:
    found = settings.in_use(args, _SWITCHES, _COUNTS)
    found |= {name: os.environ.get(name, "").lower() in ("1", "true") for name in _VARIABLES}
    for name, usual in (
        ("disaggregation_mode", "null"),
        ("weight_cache_mode", "off"),
        ("startup_weight_load_mode", "serial"),
    ):
        value = getattr(args, name, None)
        found[f"--{name.replace('_', '-')} {value}"] = value not in (None, usual)
    return found


def add_flags(original: Original, parser: argparse.ArgumentParser) -> Any:
    result = original(parser)
    settings.add_flags(parser, plugin.hooks().errors)
    return result


def read_flags(original: Original, cls: Any, args: argparse.Namespace) -> Any:
    if IN_ENGINE_VARIABLE in os.environ:
        # The public address and its TLS are the gateway's, and the keeper does the warm-up.
        args.skip_server_warmup, args.enable_ssl_refresh = True, False
        args.ssl_keyfile = args.ssl_certfile = args.ssl_ca_certs = args.ssl_keyfile_password = None
        from shadow_core.in_engine import keeper_link

        with keeper_link.connect().explain("SGLang"):
            return original(cls, args)
    with settings.refusals():
        if options := Options.from_flags(args):
            _become_worker(args, options)
    return original(cls, args)


def _become_worker(args: argparse.Namespace, options: Options) -> None:
    from shadow_core.in_engine import launch

    settings.refuse(unsupported(args))
    listen = Listen(
        host=args.host,
        port=args.port,
        certfile=args.ssl_certfile,
        keyfile=args.ssl_keyfile,
        key_password=args.ssl_keyfile_password,
        ca_certs=args.ssl_ca_certs,
        refresh_certs=args.enable_ssl_refresh,
    )
    launch.become_worker(plugin.checked(), options, listen, args.api_key, args.admin_api_key)
