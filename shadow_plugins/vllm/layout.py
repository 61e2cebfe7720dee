"""The hosts and API servers that a command asks for, and one engine's place among them."""

import argparse
import os
from typing import Any

from shadow_core.base import ports
from shadow_core.base.errors import ShadowError
from shadow_core.base.peers import Peers, Share
from shadow_core.in_engine.hooks import Original

_RPC_PORT = 29550  # vLLM's own default


def peers_of(args: argparse.Namespace) -> Peers | None:
    """Without --nnodes the head does not know how many hosts there are, but only their replicas."""
    replicas, local = args.data_parallel_size, args.data_parallel_size_local
    if args.nnodes > 1:
        if args.headless != (args.node_rank > 0):
            raise ShadowError("with --nnodes, every host but that of --node-rank 0 is --headless")
        share = Share(args.node_rank, 1, args.nnodes)
        return Peers(args.master_addr, args.master_port, share, not args.headless)
    local = replicas if local is None else local
    if not args.headless and local >= replicas:
        return None
    address, port = args.data_parallel_address or args.master_addr, args.data_parallel_rpc_port
    share = Share(args.data_parallel_start_rank or 0, local, replicas)
    return Peers(address, port or _RPC_PORT, share, not args.headless)


def servers_of(args: argparse.Namespace) -> int:
    """A stored response is one server's own, so a client would find it only by chance."""
    if args.headless:
        return 0
    if args.api_server_count is not None and args.api_server_count < 1:
        raise ShadowError("give --headless, not --api-server-count 0")
    has_state = any(
        os.environ.get(name, "").strip().lower() in ("1", "true")
        for name in ("VLLM_ENABLE_RESPONSES_API_STORE", "VLLM_ALLOW_RUNTIME_LORA_UPDATING")
    )
    return 1 if has_state else int(args.api_server_count or args.data_parallel_size)


def take_own_ports(args: argparse.Namespace, first: int) -> None:
    """The user's port is where the supervisors meet."""
    if first:
        args.master_port, args.data_parallel_rpc_port = first, first + 1


def choose_port(original: Original, start_port: int | None = None, **kwargs: Any) -> Any:
    if start_port is None and "VLLM_PORT" not in os.environ:
        return ports.claim()
    return original(start_port, **kwargs)


def first_device(config: Any) -> int:
    """Of a worker's replica, among those of this host."""
    if config.nnodes_within_dp > 1:
        return 0
    local = config.data_parallel_rank_local
    return int((config.data_parallel_index if local is None else local) * config.world_size)
