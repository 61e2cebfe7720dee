"""SGLang's command line: our flags, the options that we refuse, and the start of a worker."""

import argparse
import os
from typing import Any

from shadow_core.base import settings
from shadow_core.base.errors import ShadowError
from shadow_core.base.peers import Peers, Share
from shadow_core.base.settings import IN_ENGINE_VARIABLE, Listen, Options
from shadow_core.in_engine import plugin
from shadow_core.in_engine.hooks import Original
from shadow_plugins.sglang import versions

_SWITCHES = """
    grpc_mode smg_grpc_mode grpc_port enable_http2 use_ray encoder_only language_only
    enable_memory_saver enable_weights_cpu_backup cuda_graph_persistence torchao_config
    enable_lmcache enable_flexkv enable_hisparse enable_unified_memory
    enable_eplb enable_pdmux dllm_algorithm cpu_offload_gb
    delete_ckpt_after_loading skip_tokenizer_init
    incremental_streaming_output checkpoint_engine_wait_weights_before_ready
    enable_paged_experts enable_unified_cache_external_linker gated_launch_port
    remote_instance_weight_loader_start_seed_via_transfer_engine
    enable_prefill_cp enable_prefill_context_parallel enable_dsa_prefill_context_parallel
    enable_kv_cache_sharding enable_dsa_cache_layer_split elastic_ep_backend ep_join_mode
"""
_COUNTS = """
    moe_dp_size attn_cp_size dcp_size dwdp_size dense_dwdp_size shared_experts_dwdp_size
    tokenizer_worker_num detokenizer_worker_num
"""
_VARIABLES = ("SGLANG_RUST_SERVER", "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING")
# The options that name a file which an engine reads as it starts.
_FILES = """
    chat_template completion_template quantization_param_path watermark_config deepep_config
    decrypted_config_file decrypted_draft_config_file init_expert_location speculative_token_map
    speculative_adaptive_config speculative_ngram_external_corpus_path
    speculative_dspark_sps_table_path speculative_dspark_confidence_sts_path
"""
_LOG_CONFIG = "SGLANG_LOGGING_CONFIG_PATH"


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "y", "yes")


def unsupported(args: argparse.Namespace) -> dict[str, Any]:
    from shadow_plugins.sglang import disaggregation, host_pool, kv_events

    found = settings.in_use(args, _SWITCHES, _COUNTS) | kv_events.unsupported(args)
    found |= host_pool.unsupported(args) | disaggregation.unsupported(args)
    found["--pp-size with DP attention"] = args.pp_size > 1 and versions.couples_replicas(args)
    found |= {name: _is_on(name) for name in _VARIABLES}
    found["SGLANG_GRPC_PORT"] = os.environ.get("SGLANG_GRPC_PORT")
    for name, usual in (
        ("decoupled_spec_role", "null"),
        ("weight_cache_mode", "off"),
        ("load_publish_endpoint", "off"),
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
        from shadow_plugins.sglang import server

        return server.read_options(original, cls, args)
    with settings.refusals():
        if options := Options.from_flags(args):
            _become_worker(args, options)
    return original(cls, args)


def listen_of(args: argparse.Namespace) -> Listen:
    """--fastapi-root-path adds no route: the server only tells its application of the prefix."""
    from shadow_core.in_engine import launch

    return Listen(
        host=args.host,
        port=args.port,
        certfile=args.ssl_certfile,
        keyfile=args.ssl_keyfile,
        key_password=args.ssl_keyfile_password,
        ca_certs=args.ssl_ca_certs,
        refresh_certs=args.enable_ssl_refresh,
        keep_alive=int(os.environ.get("SGLANG_TIMEOUT_KEEP_ALIVE", "5")),
        json_logs=launch.logs_json(os.environ.get(_LOG_CONFIG)),
    )


def peers_of(args: argparse.Namespace) -> Peers | None:
    if args.nnodes <= 1:
        return None
    host, _, port = (args.dist_init_addr or "").strip().rpartition(":")
    if not (host and port.isdecimal()):
        raise ShadowError("--nnodes needs --dist-init-addr HOST:PORT")
    share, health = Share(args.node_rank, 1, args.nnodes), ("/health", "/health_generate", "/ping")
    return Peers(host.strip("[]"), int(port), share, args.node_rank == 0, health)


def pinned(args: argparse.Namespace) -> dict[str, str]:
    """The option that holds every engine to the commit that the hub's name stands for now."""
    from shadow_core.in_engine import hub

    # With these, SGLang looks for the model's revision in another repository or cache too.
    tokenizer = args.tokenizer_path or args.model_path
    elsewhere = tokenizer != args.model_path and not os.path.exists(tokenizer)
    if elsewhere or _is_on("SGLANG_USE_MODELSCOPE") or (args.download_dir and hub.is_offline()):
        return {}
    return {"revision": commit} if (commit := hub.commit_of(args.model_path, args.revision)) else {}


def _become_worker(args: argparse.Namespace, options: Options) -> None:
    from shadow_core.in_engine import launch
    from shadow_core.in_engine.snapshot import Snapshot
    from shadow_plugins.sglang import kv_events

    settings.refuse(unsupported(args))
    snapshot = Snapshot()
    snapshot.keep_named(args, _FILES, _LOG_CONFIG)
    hooks, listen = plugin.checked(), listen_of(args)
    snapshot.pinned = pinned(args)
    launch.become_worker(
        hooks,
        options,
        listen,
        args.api_key,
        versions.admin_key(args),
        drain_timeout=0 if _is_on("SGLANG_FORCE_SHUTDOWN") else None,
        snapshot=snapshot,
        kv_events=kv_events.settings_of(args),
        peers=peers_of(args),
    )
