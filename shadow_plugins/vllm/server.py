"""The API server's start, its routes, and ending the engine at its first fatal error."""

import argparse
from typing import Any

from shadow_core.in_engine import hub, identity, keeper_link, metrics, snapshot
from shadow_core.in_engine.hooks import Original
from shadow_core.in_engine.streams import frontend
from shadow_core.in_engine.streams.routes import USUAL, Answers, Change, Events, Routes, Stored
from shadow_plugins.vllm import connectors, layout, media, versions

_REFUSED = """
    /sleep /wake_up /pause /resume /collective_rpc /scale_elastic_ep /release_kv_cache_memory
    /init_weight_transfer_engine /start_weight_update /start_draft_weight_update /update_weights
    /finish_weight_update /update_weight_version /weight_checker
    /checkpoint/prepare /checkpoint/restore /adapters
"""

_SHAPE_ANSWERS = """
    served_model_name tool_call_parser reasoning_parser lora_modules mm_processor_kwargs
"""
_MAKE_IDS = "entrypoints/ parser/ tool_parsers/ renderers/chat_utils"

ROUTES = Routes(
    continued=USUAL | {"/v1/responses/*": Answers(clock=None)},
    ids_from=[f"/vllm/{part}" for part in _MAKE_IDS.split()],
    refused=set(_REFUSED.split()),
    replayed={
        "/v1/load_lora_adapter": Change("lora_name"),
        "/v1/unload_lora_adapter": Change("lora_name", removes=True),
    },
    stored=Stored(
        "vllm.entrypoints.openai.responses.serving:OpenAIServingResponses",
        tables=["msg_store"],
        events=Events(
            source="responses_stream_generator",
            writer="_run_background_request_stream",
            reader="responses_background_stream_generator",
        ),
    ),
)


def prepare(args: argparse.Namespace) -> None:
    """Turn the user's options into those of one engine of the worker."""
    link = keeper_link.connect()
    with link.guard():
        snapshot.restore(args)
        versions.give_up_kv_mapping(args)
        args.api_server_count = layout.servers_of(args)
        layout.take_own_ports(args, keeper_link.settings().first_port)
        folders = [args.model_tag or args.model, args.tokenizer, args.hf_config_path]
        folders += [args.generation_config, *(lora.path for lora in args.lora_modules or ())]
        options = {name: str(getattr(args, name, None)) for name in _SHAPE_ANSWERS.split()}
        identity.check(link, identity.describe(options, snapshot.named_files(args), folders))
        if args.middleware or args.otlp_traces_endpoint:
            frontend.refuse_standbys("--middleware" if args.middleware else "tracing")
        metrics.keep_apart(needed=args.api_server_count > 1)
        connectors.prepare(args)
        media.keep_ring_apart()
        link.before_parking(metrics.forget)


def run(original: Original, args: argparse.Namespace) -> None:
    link = keeper_link.connect()
    # The public address and its TLS are the gateway's.
    args.uds = link.folder.http_socket(link.engine)
    args.ssl_keyfile = args.ssl_certfile = args.ssl_ca_certs = None
    args.enable_ssl_refresh = False
    with link.explain("vLLM"), hub.downloads():
        original(args)


def propagate_error(_original: Original, _processor: Any, error: Exception) -> None:
    """vLLM would send each client an error. A death lets the shadow continue them."""
    keeper_link.connect().fail(error)
