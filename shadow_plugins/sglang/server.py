"""The HTTP server's start and its routes."""

import argparse
from typing import Any

from shadow_core.base import ports
from shadow_core.in_engine import hub, identity, keeper_link, metrics, snapshot
from shadow_core.in_engine.hooks import Original
from shadow_core.in_engine.streams import frontend
from shadow_core.in_engine.streams.routes import USUAL, Answers, Change, Routes, Stored
from shadow_plugins.sglang import disaggregation, versions

_REFUSED = """
    /update_weights_from_disk /update_weights_from_tensor /update_weights_from_distributed
    /update_weights_from_ipc /init_weights_update_group /update_weight_version /weights_checker
    /release_memory_occupation /resume_memory_occupation /pause_generation /continue_generation
    /load_lora_adapter_from_tensors /open_session /set_internal_state /add_external_corpus
    /begin_weight_update /end_weight_update /plugin_weight_update /hicache/storage-backend
"""
_SHAPE_ANSWERS = "served_model_name tool_call_parser reasoning_parser lora_paths mm_process_config"

ROUTES = Routes(
    continued=USUAL | {"/generate": Answers(clock=None)},
    ids_from=("/sglang/srt/entrypoints/",),
    refused=set(_REFUSED.split()),
    replayed={
        "/load_lora_adapter": Change("lora_name"),
        "/unload_lora_adapter": Change("lora_name", removes=True),
    },
    stored=Stored(
        "sglang.srt.entrypoints.openai.serving_responses:OpenAIServingResponses",
        tables=["msg_store", "call_store"],
    ),
)


def _take_own_ports(args: argparse.Namespace) -> None:
    """The user's, or those that follow from the public one, would be every engine's."""
    host = str(args.dist_init_addr).strip().rpartition(":")[0]
    args.nccl_port = args.dist_init_addr = None
    if first := keeper_link.settings().first_port:
        args.dist_init_addr = f"{host}:{first}"
    elif versions.couples_replicas(args):
        args.dist_init_addr = f"127.0.0.1:{ports.claim(ports.BLOCK)}"


def choose_ports(original: Original, *args: Any, **kwargs: Any) -> Any:
    chosen = original(*args, **kwargs)
    chosen.nccl_port = ports.claim()
    return chosen


def leave_health_to_supervisor(_original: Original, *_: Any) -> None:
    """On a follower, where each engine would open the one port for it."""


def read_options(original: Original, cls: Any, args: argparse.Namespace) -> Any:
    """Turn the user's options into those of one engine of the worker."""
    link = keeper_link.connect()
    with link.explain("SGLang"), hub.downloads():
        snapshot.restore(args)
        folders = [args.model_path, args.tokenizer_path, args.speculative_draft_model_path]
        folders += [str(lora).rpartition("=")[2] for lora in args.lora_paths or ()]
        options = {name: str(getattr(args, name, None)) for name in _SHAPE_ANSWERS.split()}
        identity.check(link, identity.describe(options, snapshot.named_files(args), folders))
        if args.enable_trace:
            frontend.refuse_standbys("tracing")
        _take_own_ports(args)
        disaggregation.take_role(args)
        versions.choose_media_transport(args)
        if args.enable_hierarchical_cache:
            versions.choose_hierarchy(args)
        metrics.keep_apart(needed=args.enable_metrics)
        link.before_parking(metrics.forget)
        # The public address and its TLS are the gateway's, and the keeper does the warm-up.
        args.skip_server_warmup, args.enable_ssl_refresh = True, False
        args.ssl_keyfile = args.ssl_certfile = args.ssl_ca_certs = args.ssl_keyfile_password = None
        return original(cls, args)
