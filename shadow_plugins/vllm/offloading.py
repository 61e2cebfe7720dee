"""`--kv-offloading-size`, in the engine core: which chunks vLLM's manager knows of.

Nothing is offloaded from a takeover until the dead engine is gone and its chunks are checked.
"""

import argparse
import itertools
import os
import time
from collections.abc import Callable, Iterable
from typing import Any

from shadow_core.base.errors import ShadowError
from shadow_core.base.logs import log
from shadow_core.in_engine import plugin
from shadow_core.in_engine.hooks import Original
from shadow_core.in_engine.memory.host_tier import whole_on_all
from shadow_core.monitoring.heartbeat import TICK
from shadow_core.protocol.engine import OpenHostTier
from shadow_plugins.vllm import offloaded_chunks, versions

NAME = "OffloadingConnector"
ADOPTED_AT_ONCE = 1000  # a few milliseconds' work


def unsupported(args: argparse.Namespace, configs: list[dict[str, Any]]) -> dict[str, Any]:
    extras = [c.get("kv_connector_extra_config") or {} for c in configs]
    kinds = {extra.get("spec_name") for extra in extras} - {None, "CPUOffloadingSpec"}
    found = {f"the offloading spec {kind}": True for kind in kinds}
    if args.kv_offloading_size is not None and args.kv_offloading_backend == "native":
        simple = "VLLM_USE_SIMPLE_KV_OFFLOAD"
        found[simple] = os.environ.get(simple, "0") not in ("", "0")
    return found


class Offloading:
    def __init__(self, core: Any, connector: Any, report: Callable[[list[bytes]], None]) -> None:
        """`report` is told the keys of all that was adopted."""
        self._ask, self._report = core.model_executor.collective_rpc, report
        self._manager = connector.connector_scheduler.manager
        self._resets = 0
        self._is_open = self._is_storing = False
        self._ask_at = 0.0
        self._proofs: list[dict[int, bytes] | None] = []  # of each rank
        self._unadopted: dict[bytes, int] | None = None
        self._adopted: list[bytes] = []
        self._prepare = self._manager.prepare_store
        plugin.hooks().attach(self._manager, Offloading.prepare_store, self)
        plugin.hooks().attach(self._manager, Offloading.reset, self)

    def prepare_store(self, original: Original, keys: Any, *args: Any, **kwargs: Any) -> Any:
        store = original(keys if self._is_storing else [], *args, **kwargs)
        if store is not None:
            vars(store.store_spec)[offloaded_chunks.LABEL] = self._resets, [*store.keys_to_store]
        return store

    def reset(self, original: Original) -> None:
        original()
        self._resets += 1
        self._unadopted, self._adopted = {}, []
        if self._is_open:
            self._ask(offloaded_chunks.forget, args=(self._resets,))
        if self._is_storing:
            self._report([])

    def open(self, order: OpenHostTier) -> None:
        ranks = self._ask(offloaded_chunks.open_tier, args=(order.after_fault,))
        self._proofs, self._is_open = [None] * len(ranks), True
        if self._resets:
            self._ask(offloaded_chunks.forget, args=(self._resets,))
        self.turn()

    def turn(self) -> None:
        if self._is_storing or not self._is_open:
            return
        if self._unadopted is None and time.monotonic() > self._ask_at:
            self._ask_at = time.monotonic() + TICK
            self._hear(self._ask(offloaded_chunks.proven))
        if self._unadopted:
            self._adopt(dict(itertools.islice(self._unadopted.items(), ADOPTED_AT_ONCE)))
        if self._unadopted == {}:
            self._is_storing = True
            self._report(self._adopted)
            log.info("offloading begins, with %d chunks of earlier engines", len(self._adopted))
            self._adopted = []

    def _hear(self, answers: list[dict[int, bytes] | None]) -> None:
        """Each rank gives its proof once."""
        pairs = zip(self._proofs, answers, strict=True)
        self._proofs = [answer if earlier is None else earlier for earlier, answer in pairs]
        if len(proofs := [p for p in self._proofs if p is not None]) == len(self._proofs):
            self._unadopted, self._proofs = whole_on_all(proofs), []
            self._put_in_line(self._unadopted.values())

    def _put_in_line(self, chunks: Iterable[int]) -> None:
        """The manager hands out its free list from the end, once it has no unused chunk."""
        wanted = [*chunks]
        others = set(range(versions.use_up_chunks(self._manager))).difference(wanted)
        self._manager._free_list[:] = [*sorted(others, reverse=True), *reversed(wanted)]

    def _adopt(self, chunks: dict[bytes, int]) -> None:
        """As a store with nothing to copy, which neither a threshold nor a subscriber sees."""
        from vllm.v1.kv_offload.base import ReqContext

        manager, keys, context = self._manager, [*chunks], ReqContext("shadow-engine")
        usual, manager.counts, manager.events = (manager.counts, manager.events), None, None
        store = self._prepare(keys, context, **versions.cause_of_store())
        if store.keys_to_store != keys or store.store_spec.block_ids.tolist() != [*chunks.values()]:
            raise ShadowError(
                "vLLM hands out chunks for offloading in an order that we do not know"
            )
        manager.complete_store(keys, context, **versions.cause_of_store())
        manager.counts, manager.events = usual
        self._adopted += keys
        assert self._unadopted is not None
        for key in keys:
            del self._unadopted[key]
