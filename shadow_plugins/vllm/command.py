"""`vllm serve`: our flags, the options that we refuse, and the start of a worker."""

import argparse
import os
from typing import Any

from shadow_core.base import settings
from shadow_core.base.settings import IN_ENGINE_VARIABLE, Listen, Options
from shadow_core.in_engine import plugin
from shadow_core.in_engine.hooks import Original

_SWITCHES = """
    grpc grpc_port headless enable_elastic_ep enable_eplb enable_fault_tolerance
    kv_transfer_config kv_events_config kv_offloading_size ec_transfer_config ec_events_config
    weight_transfer_config enable_sleep_mode enable_cumem_allocator enable_extensible_kv_cache
    cpu_offload_gb offload_group_size calculate_kv_scales checkpoint_prepare_on_startup
    data_parallel_external_lb data_parallel_hybrid_lb data_parallel_multi_port_external_lb
    mm_encoder_only tokens_only skip_tokenizer_init
"""
_COUNTS = """
    api_server_count data_parallel_size pipeline_parallel_size nnodes
    prefill_context_parallel_size decode_context_parallel_size
"""
_VARIABLES = ("VLLM_USE_RUST_FRONTEND", "VLLM_ENABLE_RESPONSES_API_STORE")


def unsupported(args: argparse.Namespace) -> dict[str, Any]:
    given, found = vars(args), settings.in_use(args, _SWITCHES, _COUNTS)
    found |= {name: os.environ.get(name, "0") not in ("", "0") for name in _VARIABLES}
    found["--data-parallel-rank"] = given.get("data_parallel_rank") is not None
    for name, refused in (
        ("distributed_executor_backend", ("ray", "external_launcher")),
        ("load_format", ("tensorizer", "modelexpress", "ipc_cache")),
        ("mm_processor_cache_type", ("shm",)),
    ):
        found[f"--{name.replace('_', '-')} {given.get(name)}"] = given.get(name) in refused
    return found


def add_flags(original: Original, parser: argparse.ArgumentParser, *args: Any) -> Any:
    result = original(parser, *args)
    if parser.prog.endswith(" serve"):
        settings.add_flags(parser, plugin.hooks().errors)
    return result


def validate(original: Original, command: Any, args: argparse.Namespace) -> None:
    original(command, args)
    if IN_ENGINE_VARIABLE in os.environ:
        if hasattr(args, "enable_extensible_kv_cache"):
            args.enable_extensible_kv_cache = False  # on by default; it maps KV pages itself
        return
    with settings.refusals():
        if options := Options.from_flags(args):
            _become_worker(args, options)


def _become_worker(args: argparse.Namespace, options: Options) -> None:
    from shadow_core.in_engine import launch

    settings.refuse(unsupported(args))
    listen = Listen(
        host=args.host or "",
        port=args.port,
        uds=args.uds,
        certfile=args.ssl_certfile,
        keyfile=args.ssl_keyfile,
        ca_certs=args.ssl_ca_certs,
        cert_reqs=int(args.ssl_cert_reqs),
        ciphers=args.ssl_ciphers,
        refresh_certs=args.enable_ssl_refresh,
    )
    keys = args.api_key or [os.environ.get("VLLM_API_KEY")]
    launch.become_worker(plugin.checked(), options, listen, keys[0])
