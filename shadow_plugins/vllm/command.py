"""`vllm serve`: our flags, the options that we refuse, and the start of a worker."""

import argparse
import os
import re
import sys
from pathlib import Path
from typing import Any

from shadow_core.base import settings
from shadow_core.base.settings import IN_ENGINE_VARIABLE, Listen, Options
from shadow_core.in_engine import plugin
from shadow_core.in_engine.hooks import Original
from shadow_plugins.vllm import versions

_SWITCHES = """
    grpc grpc_port enable_elastic_ep enable_eplb enable_fault_tolerance
    ec_transfer_config ec_events_config
    weight_transfer_config enable_sleep_mode enable_cumem_allocator enable_extensible_kv_cache
    cpu_offload_gb offload_group_size calculate_kv_scales checkpoint_prepare_on_startup
    data_parallel_external_lb data_parallel_hybrid_lb data_parallel_multi_port_external_lb
    mm_encoder_only tokens_only skip_tokenizer_init
"""
_COUNTS = "prefill_context_parallel_size"
_VARIABLES = ("VLLM_USE_RUST_FRONTEND",)
# The options that name a file which an engine reads as it starts.
_FILES = """
    chat_template tool_parser_plugin reasoning_parser_plugin mm_encoder_fp8_scale_path
    log_config_file logging_config.pylogging_config_file
    structured_outputs_config.reasoning_parser_plugin
"""
_FILE_VARIABLES = "VLLM_LOGGING_CONFIG_PATH VLLM_MODEL_REDIRECT_PATH"


def unsupported(args: argparse.Namespace) -> dict[str, Any]:
    from shadow_plugins.vllm import connectors, kv_events

    given, found = vars(args), settings.in_use(args, _SWITCHES, _COUNTS)
    found |= {name: os.environ.get(name, "0") not in ("", "0") for name in _VARIABLES}
    found["VLLM_DP_SIZE above 1"] = os.environ.get("VLLM_DP_SIZE", "1") not in ("", "0", "1")
    found["--data-parallel-rank"] = given.get("data_parallel_rank") is not None
    starts_later = given.get("data_parallel_start_rank") is not None
    found["--data-parallel-start-rank without --headless"] = starts_later and not args.headless
    for name, refused in (
        ("distributed_executor_backend", ("ray", "external_launcher")),
        ("data_parallel_backend", ("ray",)),
        ("load_format", ("tensorizer", "modelexpress", "ipc_cache")),
    ):
        found[f"--{name.replace('_', '-')} {given.get(name)}"] = given.get(name) in refused
    return found | kv_events.unsupported(args) | connectors.unsupported(args)


def add_flags(original: Original, parser: argparse.ArgumentParser, *args: Any) -> Any:
    result = original(parser, *args)
    if parser.prog.endswith(" serve"):
        settings.add_flags(parser, plugin.hooks().errors)
    return result


def validate(original: Original, command: Any, args: argparse.Namespace) -> None:
    if IN_ENGINE_VARIABLE in os.environ:
        from shadow_plugins.vllm import server

        server.prepare(args)
        original(command, args)
        return
    original(command, args)
    with settings.refusals():
        if options := Options.from_flags(args):
            _become_worker(args, options)


def listen_of(args: argparse.Namespace) -> Listen:
    from shadow_core.in_engine import launch

    log_config, formatter = versions.logging_of(args)
    return Listen(
        host=args.host or "",
        port=args.port,
        uds=args.uds,
        certfile=args.ssl_certfile,
        keyfile=args.ssl_keyfile,
        ca_certs=args.ssl_ca_certs,
        cert_reqs=int(args.ssl_cert_reqs),
        ciphers=args.ssl_ciphers,
        refresh_certs=args.enable_ssl_refresh,
        root_path=args.root_path or "",
        keep_alive=int(os.environ.get("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "5")),
        max_header_bytes=args.h11_max_incomplete_event_size,
        json_logs=launch.logs_json(log_config) if log_config else formatter == "json",
    )


def drain_timeout(args: argparse.Namespace) -> float | None:
    """vLLM's default is 0 and ours is not, so a 0 counts only where the user wrote it."""
    from shadow_core.in_engine.snapshot import values_of

    written = [*sys.argv, *(Path(path).read_text("utf-8-sig") for path in values_of("--config"))]
    given = any(re.search(r"^(--)?shutdown[-_]timeout\b", text, re.M) for text in written)
    return args.shutdown_timeout if args.shutdown_timeout or given else None


def pinned(args: argparse.Namespace) -> dict[str, str]:
    """The options that hold every engine to the commits that the hub's names stand for now."""
    from shadow_core.in_engine import hub

    elsewhere = os.environ.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true")
    elsewhere |= "VLLM_MODEL_REDIRECT_PATH" in os.environ
    # With these, vLLM looks for the model's revision in another repository or cache too.
    elsewhere |= bool(args.hf_config_path or (args.download_dir and hub.is_offline()))
    elsewhere |= args.generation_config not in ("auto", "vllm")
    model, found = args.model_tag or args.model, {}
    if not elsewhere and (commit := hub.commit_of(model, args.revision, args.hf_token)):
        found["revision"] = commit
        if args.tokenizer not in (None, model) or args.tokenizer_revision:
            wanted = args.tokenizer_revision or args.revision or "main"
            own = hub.commit_of(args.tokenizer or model, wanted, args.hf_token)
            found["tokenizer_revision"] = own or wanted
    return found


def _become_worker(args: argparse.Namespace, options: Options) -> None:
    from shadow_core.in_engine import launch
    from shadow_core.in_engine.snapshot import Snapshot
    from shadow_plugins.vllm import kv_events, layout

    settings.refuse(unsupported(args))
    snapshot = Snapshot()
    snapshot.keep_named(args, _FILES, _FILE_VARIABLES)
    hooks, keys = plugin.checked(), args.api_key or [os.environ.get("VLLM_API_KEY")]
    listen, drain = listen_of(args), drain_timeout(args)
    snapshot.pinned = pinned(args)
    launch.become_worker(
        hooks,
        options,
        listen,
        keys[0],
        drain_timeout=drain,
        snapshot=snapshot,
        kv_events=kv_events.settings_of(args),
        peers=layout.peers_of(args),
        servers=layout.servers_of(args),
    )
