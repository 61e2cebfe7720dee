"""The hierarchical cache's pages, from one engine to the next.

A page in host memory is known by a hash of its prefix. Those that earlier engines left stay out of
SGLang's tree until a request has that prefix, and are the first to go when room is needed.
"""

import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from shadow_core.base.logs import log
from shadow_core.in_engine import plugin
from shadow_core.in_engine.hooks import Original
from shadow_core.in_engine.memory.host_tier import HostTier, whole_on_all
from shadow_core.journal.rows import Units
from shadow_core.protocol.engine import OpenHostTier
from shadow_plugins.sglang import host_pool, keys, versions, worker
from shadow_plugins.sglang.ranks import Ranks

_LAST_HASH = "shadow_hash"  # on a node. A split leaves it true, since the node keeps its end.


class Hierarchy:
    """On every rank. Nothing is offloaded from a takeover until those pages have been checked."""

    def __init__(self, tree: Any, tier: HostTier, ranks: Ranks) -> None:
        self._tree, self._core, self._tier = tree, tree.tree_core, tier
        self._pool, self._page = host_pool.pool, int(tree.page_size)
        self._inherited: dict[bytes, int] = {}  # pages by their hashes, oldest first
        self._is_open = self._is_storing = False
        # Until it stores, each eviction would try to write back, and warn that it cannot.
        self._writes_back, tree.is_write_back = tree.is_write_back, False
        self._ranks, self._open_all = ranks, ranks.offer(self._open)
        self._inherit_all = ranks.offer(self._inherit)
        attach = plugin.hooks().attach
        attach(tree, Hierarchy.offload, self)
        attach(tree, Hierarchy.record, self)
        attach(self._pool, Hierarchy.claim, self)
        attach(self._pool, Hierarchy.clear, self)

    def open(self, order: OpenHostTier) -> None:
        self._open_all(order.after_fault)

    def _open(self, after_fault: bool) -> None:
        self._tier.open(worker.rank.origin_of_cache(), after_fault)
        self._is_open = True

    @property
    def is_due(self) -> bool:
        """Whether the leader should call `inherit`, in a meeting."""
        return self._is_open and not self._is_storing and self._tier.is_checked

    def inherit(self) -> None:
        self._inherit_all()

    def _inherit(self) -> None:
        if not all(self._ranks.gather(self._tier.is_checked)):
            return
        self._begin(whole_on_all(self._ranks.gather(self._tier.proven() or {})))
        everything = np.arange(self._pool.page_num)
        self._pool.slot_used[:] = True
        self._pool.free_slots = self._pool.free_slots[:0]
        self._pool.free(self._slots_in(np.setdiff1d(everything, [*self._inherited.values()])))
        if self._ranks.is_leader:
            log.info("offloading begins, with %d chunks of earlier engines", len(self._inherited))

    def _begin(self, inherited: dict[bytes, int]) -> None:
        self._inherited, self._is_storing = inherited, True
        self._tree.is_write_back = self._writes_back

    def _slots_in(self, pages: Units | list[int]) -> Any:
        import torch

        firsts = np.asarray(pages, np.int64)[:, None] * self._page
        return torch.from_numpy((firsts + np.arange(self._page)).ravel())

    def _pages_of(self, slots: Any) -> Units:
        pages: Units = slots[:: self._page].numpy() // self._page
        return pages

    def offload(self, original: Original, node: int, slots: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._is_storing:
            return None  # as when the pool is full
        if (lacking := (len(slots) - self._pool.available_size()) // self._page) > 0:
            oldest = [*itertools.islice(self._inherited, lacking)]
            self._pool.free(self._take(oldest))
        return original(node, slots, *args, **kwargs)

    def _take(self, hashes: list[bytes]) -> Any:
        return self._slots_in([self._inherited.pop(key) for key in hashes])

    def claim(self, original: Original, count: int) -> Any:
        if (slots := original(count)) is not None:
            self._tier.claim(self._pages_of(slots))
        return slots

    def record(self, original: Original, copy: int) -> None:
        """The copy has ended."""
        for node in map(self._core.node_by_id, self._tree.ongoing_write_through[copy][2]):
            if node.backuped:
                slots = node.component_data[0].host_value
                self._tier.written(self._pages_of(slots), self._hashes_in(node))
        original(copy)

    def clear(self, original: Original) -> None:
        original()
        if self._is_open:
            self._begin({})
            self._tier.forget()

    def _hashes_after(self, node: Any, key: Any) -> Iterator[bytes]:
        """Of each page of `key`, which goes on from the node."""
        above = []
        while node.parent is not None and _LAST_HASH not in vars(node):
            above.append(node)
            node = node.parent
        for each in reversed(above):
            self._hashes_in(each)
        start = ascii((host_pool.form, key.extra_key, versions.salt_of(key))).encode()
        last = vars(above[0] if above else node).get(_LAST_HASH, start)
        tokens = np.asarray(key.token_ids, np.int64)
        for first in range(0, len(key) - self._page + 1, self._page):
            page = tokens[first : first + self._page + key.is_bigram]
            yield (last := hashlib.sha256(last + page.tobytes()).digest())

    def _hashes_in(self, node: Any) -> list[bytes]:
        hashes = [*self._hashes_after(node.parent, node.key)]
        vars(node)[_LAST_HASH] = hashes[-1]
        return hashes

    def restore(self, request: Any) -> None:
        """Put the inherited pages of a new request's prefix into the tree."""
        if not self._inherited or (own := keys.key_of(request)) is None:
            return
        tokens = np.asarray(request.origin_input_ids + request.output_ids, np.int64)
        key = keys.radix_key(own, tokens, self._core.is_eagle).page_aligned(self._page)
        found = versions.match(self._tree, key).best_match_node
        path = [self._core.node_by_id(found)]
        while path[-1].parent is not None:
            path.append(path[-1].parent)
        for node in reversed(path[:-1]):  # which the takeover may have kept on the device
            if not node.backuped and self._may_back_up_below(node.parent):
                hashes = self._hashes_in(node)
                if all(map(self._inherited.__contains__, hashes)):
                    self._core.commit_backup(node.id, self._take(hashes), {})
                    self._announce(node.id)
        if self._may_back_up_below(path[0]):
            self._extend(path[0], key[sum(len(node.key) for node in path[:-1]) :])

    def _may_back_up_below(self, node: Any) -> bool:
        return bool(node.parent is None or node.backuped or self._writes_back)

    def _extend(self, node: Any, rest: Any) -> None:
        hashes = []
        for key in self._hashes_after(node, rest):
            if key not in self._inherited:
                break
            hashes.append(key)
        if hashes and rest.child_key(self._page) not in node.children:
            rest = rest[: len(hashes) * self._page]
            result = self._core.insert_host(node.id, rest, self._take(hashes), None)
            if versions.before_1_0():  # 1.0 announces it
                self._announce(result.inserted_host_node)

    def _announce(self, node: int) -> None:
        self._core.finish_write_through([node], -1)
