"""Disaggregated prefill and decode: a decode engine pulls blocks from a prefill engine."""

import secrets
import socket
import time
from typing import Any

from shadow_core.base.errors import ShadowError
from shadow_core.in_engine import keeper_link
from shadow_core.in_engine.streams import request

NAMES = ("NixlConnector", "NixlPullConnector")
PORT_FREE_WITHIN = 60.0


def prepare(config: Any) -> None:
    """A peer must tell engines apart, and a prefill engine's death must fail no request."""
    config.engine_id = f"{config.engine_id}-{secrets.token_hex(4)}"
    config.kv_load_failure_policy = "recompute"


def open_side_channel(connector: Any, ranks: dict[Any, Any]) -> None:
    """On the user's port, once the dead engine has let go of it. Peers try again by themselves."""
    side = connector.connector_scheduler
    address = side.side_channel_host, side.side_channel_port

    def listen() -> None:
        give_up = time.monotonic() + PORT_FREE_WITHIN
        family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        while True:
            try:
                socket.create_server(address, family=family).close()
                break
            except OSError as error:
                if time.monotonic() > give_up:
                    raise ShadowError(f"NIXL's side channel cannot listen: {error}") from None
                time.sleep(0.01)
        connector.set_xfer_handshake_metadata_pp_aware(ranks)

    keeper_link.connect().start_thread("shadow-side-channel", listen)


def pull_only_once(extra_args: dict[str, Any]) -> None:
    """After an earlier engine's pull, the prefill engine has given those blocks to others."""
    given = extra_args.get("kv_transfer_params")
    if isinstance(given, dict) and request.is_repeat.get():
        local = {name: value for name, value in given.items() if not name.startswith("remote_")}
        extra_args["kv_transfer_params"] = local | {"do_remote_prefill": False}
