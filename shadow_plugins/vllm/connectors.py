"""KV connectors. vLLM builds one as usual, but it sees neither scratch pages nor our own requests.

Only those are accepted of which we know that nothing but the engine's processes write its pages.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

from shadow_core.in_engine import keeper_link, plugin
from shadow_core.in_engine.hooks import Original
from shadow_core.in_engine.keeper_link import Dispatch, KeeperLink
from shadow_core.protocol.engine import Connect, OpenHostTier
from shadow_plugins.vllm import file_store, lmcache, nixl, offloading, rank_connector
from shadow_plugins.vllm.cache import BlockCache

_SEVERAL = "MultiConnector"
_KNOWN = (*nixl.NAMES, file_store.NAME, offloading.NAME, lmcache.NAME)


def _parts_of_config(config: dict[str, Any]) -> list[dict[str, Any]]:
    if config.get("kv_connector") != _SEVERAL:
        return [config] * bool(config.get("kv_connector"))
    parts = (config.get("kv_connector_extra_config") or {}).get("connectors") or ()
    return [each for part in parts for each in _parts_of_config(part)]


def _configs(args: argparse.Namespace) -> list[dict[str, Any]]:
    return _parts_of_config(vars(args.kv_transfer_config)) if args.kv_transfer_config else []


def _parts(connector: Any, *names: str) -> list[Any]:
    if (name := type(connector).__name__) == _SEVERAL:
        return [each for part in connector._connectors for each in _parts(part, *names)]
    return [connector] * (name in names)


def unsupported(args: argparse.Namespace) -> dict[str, Any]:
    configs = _configs(args)
    names = [config["kv_connector"] for config in configs]
    found: dict[str, Any] = {f"the KV connector {name}": name not in _KNOWN for name in names}
    modules = {config.get("kv_connector_module_path") for config in configs}
    found["kv_connector_module_path"] = modules - {None, "", lmcache.MODULE}
    found[f"more than one {offloading.NAME}"] = names.count(offloading.NAME) > 1
    given = [vars(args.kv_transfer_config)] if args.kv_transfer_config else []
    return found | offloading.unsupported(args, configs) | lmcache.unsupported(configs or given)


def prepare(args: argparse.Namespace) -> None:
    names = {config["kv_connector"] for config in _configs(args)}
    if names.intersection(nixl.NAMES):
        nixl.prepare(args.kv_transfer_config)
    if lmcache.NAME in names or lmcache.is_backend(args):
        lmcache.prepare()


def create(original: Original, *args: Any, **kwargs: Any) -> Any:
    connector = original(*args, **kwargs)
    for store in _parts(connector, file_store.NAME):
        file_store.watch(store)
    if connector.role.name == "SCHEDULER":
        plugin.hooks().attach(connector, introduce_ranks)
        return connector
    rank_connector.withhold(connector)
    for agent in _parts(connector, *nixl.NAMES):
        plugin.hooks().attach(agent, rank_connector.register, every=True)
        keeper_link.connect().wait_for_device = None  # a network card may go on by itself
    for client in _parts(connector, *lmcache.CLASSES):
        rank_connector.postpone(functools.partial(lmcache.stay_registered, client))
    return connector


def introduce_ranks(original: Original, ranks: dict[Any, Any]) -> None:
    """At the start they have nothing to tell a peer, and the active engine has the port."""
    if ranks:
        original(ranks)


def note_load_errors(cache: BlockCache, result: Any) -> None:
    """vLLM computes those blocks again, and all after them, under the hashes that they have."""
    if (output := result.kv_connector_output) and output.invalid_block_ids:
        cache.distrust_unwritten()


class Connection:
    """In an engine core that has a connector."""

    def __init__(self, core: Any, cache: BlockCache, report: Callable[[list[bytes]], None]) -> None:
        self._core, self._cache, self._scheduler = core, cache, core.scheduler
        self._connector, self._scheduler.connector = core.scheduler.connector, None
        self._lent: dict[str, list[int]] = {}  # blocks, by the request that a peer reads them for
        self._ranks: dict[Any, Any] = {}
        self._is_promoted = False
        offloaders = _parts(self._connector, offloading.NAME)
        self._offloading = (
            offloading.Offloading(core, offloaders[0], report) if offloaders else None
        )
        plugin.hooks().attach(self._scheduler, Connection.lend, self)
        plugin.hooks().attach(self._scheduler, Connection.take_back, self)

    def take_orders(self, link: KeeperLink, dispatch: Dispatch) -> None:
        link.offer(Connect, self._connect, dispatch)
        if self._offloading:
            link.offer(OpenHostTier, self._offloading.open, dispatch)

    def turn(self) -> None:
        if self._offloading:
            self._offloading.turn()

    def _connect(self, _: Connect) -> None:
        executor = self._core.model_executor
        executor.collective_rpc(rank_connector.connect)
        for rank in executor.get_kv_connector_handshake_metadata() or ():
            self._ranks |= rank or {}
        self._scheduler.connector = self._connector

    def promoted(self) -> None:
        if self._ranks and not self._is_promoted:
            self._is_promoted = True
            for agent in _parts(self._connector, *nixl.NAMES):
                nixl.open_side_channel(agent, self._ranks)

    def lend(self, original: Original, request: Any, *args: Any, **kwargs: Any) -> Any:
        is_kept, *rest = original(request, *args, **kwargs)
        if is_kept and (journal := self._cache.journal) is not None:
            groups = self._scheduler.kv_cache_manager.get_block_ids(request.request_id)
            lent = self._lent[request.request_id] = [block for group in groups for block in group]
            journal.lend(lent, 1)
        return is_kept, *rest

    def take_back(self, original: Original, request: Any) -> None:
        if (lent := self._lent.pop(request.request_id, None)) and self._cache.journal is not None:
            self._cache.journal.lend(lent, -1)
        original(request)
