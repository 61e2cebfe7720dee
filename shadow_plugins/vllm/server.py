"""The API server's start, its routes, and ending the engine at its first fatal error."""

import argparse
from typing import Any

from shadow_core.in_engine import keeper_link
from shadow_core.in_engine.hooks import Original
from shadow_core.in_engine.streams import frontend
from shadow_core.in_engine.streams.frontend import Change

_REFUSED = """
    /sleep /wake_up /pause /resume /collective_rpc /scale_elastic_ep /release_kv_cache_memory
    /init_weight_transfer_engine /start_weight_update /start_draft_weight_update /update_weights
    /finish_weight_update /update_weight_version /weight_checker
    /checkpoint/prepare /checkpoint/restore /adapters
"""

ROUTES = frontend.Routes(
    continued={"/v1/completions", "/v1/chat/completions"},
    refused=set(_REFUSED.split()),
    replayed={
        "/v1/load_lora_adapter": Change("lora_name"),
        "/v1/unload_lora_adapter": Change("lora_name", removes=True),
    },
)


async def run_server(original: Original, args: argparse.Namespace, **options: Any) -> None:
    me = keeper_link.connect()
    # The public address and its TLS are the gateway's.
    args.uds = me.folder.http_socket(me.engine)
    args.ssl_keyfile = args.ssl_certfile = args.ssl_ca_certs = None
    args.enable_ssl_refresh = False
    with me.explain("vLLM"):
        await original(args, **options)


def propagate_error(_original: Original, _processor: Any, error: Exception) -> None:
    """vLLM would send each client an error. A death lets the shadow continue them."""
    keeper_link.connect().fail(error)
