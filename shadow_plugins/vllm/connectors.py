"""KV connectors. vLLM builds one as usual, but it sees neither scratch pages nor our own requests.

Only those are accepted of which we know that nothing but the engine's processes write its pages.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

from shadow_core.in_engine import keeper_link, plugin
from shadow_core.in_engine.hooks import Original
from shadow_plugins.vllm import file_store, nixl
from shadow_plugins.vllm.cache import BlockCache

_KNOWN = (*nixl.NAMES, file_store.NAME)

# In each rank's worker, until it is connected:
_agent: Any = None
_postponed: list[Callable[[], None]] = []


def unsupported(args: argparse.Namespace) -> dict[str, Any]:
    config = args.kv_transfer_config
    if config is None or config.kv_connector is None:
        return {}
    return {
        f"the KV connector {config.kv_connector}": config.kv_connector not in _KNOWN,
        "kv_connector_module_path": config.kv_connector_module_path,
    }


def create(original: Original, *args: Any, **kwargs: Any) -> Any:
    global _agent
    connector = original(*args, **kwargs)
    if type(connector).__name__ == file_store.NAME:
        file_store.watch(connector)
    if connector.role.name == "SCHEDULER":
        plugin.hooks().attach(connector, introduce_ranks)
    else:
        _agent = connector
        plugin.hooks().attach(connector, register, every=True)
        if nixl.is_named(connector._kv_transfer_config):
            keeper_link.connect().wait_for_device = None  # a network card may go on by itself
    return connector


def register(original: Original, *args: Any, **kwargs: Any) -> None:
    """A network card keeps to the pages that were behind an address when it was registered."""
    if _agent is None:
        original(*args, **kwargs)
    else:
        _postponed.append(functools.partial(original, *args, **kwargs))


def introduce_ranks(original: Original, ranks: dict[Any, Any]) -> None:
    """At the start they have nothing to tell a peer, and the active engine has the port."""
    if ranks:
        original(ranks)


def hide(worker: Any) -> None:
    """Before each step, since the second model runner shows it again after a dummy one."""
    if _agent is not None:
        _show(worker, None)


def _show(worker: Any, agent: Any) -> None:
    from vllm.distributed.kv_transfer import kv_transfer_state

    if own := getattr(worker.model_runner, "kv_connector", None):
        own.set_disabled(agent is None)
    kv_transfer_state._KV_CONNECTOR_AGENT = agent


def _connect_rank(worker: Any) -> None:
    global _agent
    from vllm.config import set_current_vllm_config

    agent, _agent = _agent, None
    _show(worker, agent)
    with set_current_vllm_config(worker.vllm_config):
        while _postponed:
            _postponed.pop(0)()


def note_load_errors(cache: BlockCache, result: Any) -> None:
    """vLLM computes those blocks again, and all after them, under the hashes that they have."""
    if (output := result.kv_connector_output) and output.invalid_block_ids:
        cache.distrust_unwritten()


class Connection:
    """In an engine core that has a connector."""

    def __init__(self, core: Any, cache: BlockCache) -> None:
        self._core, self._cache, self._scheduler = core, cache, core.scheduler
        self._connector, self._scheduler.connector = core.scheduler.connector, None
        self._lent: dict[str, list[int]] = {}  # blocks, by the request that a peer reads them for
        self._ranks: dict[Any, Any] = {}
        self._is_promoted = False
        plugin.hooks().attach(self._scheduler, Connection.lend, self)
        plugin.hooks().attach(self._scheduler, Connection.take_back, self)

    def connect(self) -> None:
        """Call once the KV pages are real."""
        executor = self._core.model_executor
        executor.collective_rpc(_connect_rank)
        for rank in executor.get_kv_connector_handshake_metadata() or ():
            self._ranks |= rank or {}
        self._scheduler.connector = self._connector

    def promoted(self) -> None:
        if self._ranks and not self._is_promoted:
            self._is_promoted = True
            nixl.open_side_channel(self._connector, self._ranks)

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
