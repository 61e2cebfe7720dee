"""Keeping a parked engine's radix tree like the active engine's.

Each prefix holds a lock on its path. A prefix that changes is unlocked, evicted and inserted anew,
so that a growing answer stays one node.
"""

from typing import Any, NamedTuple

import numpy as np

from shadow_core.journal.rows import Changes, Mask, Units
from shadow_core.journal.token_slots import Leaf, Prefix, TokenSlots
from shadow_plugins.sglang import keys, versions
from shadow_plugins.sglang.pools import Pools


class _Planted(NamedTuple):
    locks: list[tuple[Any, Any]]  # each a node, and what unlocks it
    pages: Units  # on its path in the tree
    own: Units  # in the journal
    is_borrowed: bool  # some on its path are another prefix's, which hold the same tokens


class ParkedTree:
    def __init__(self, tree: Any, pools: Pools, followed: TokenSlots) -> None:
        self._tree, self._pools, self._followed = tree, pools, followed
        self._planted: dict[Leaf, _Planted] = {}
        self._users = np.zeros(followed.units, np.int32)
        self._under = np.zeros(followed.units, np.intp)  # of a state: the tree's page that it ends

    def follow(self, changes: Changes) -> None:
        from sglang.srt.mem_cache.base_prefix_cache import EvictParams

        paired_anew, changed, stale = np.zeros((3, self._followed.units), bool)
        paired_anew[repaired := self._followed.follow(changes)] = True
        changed[repaired] = changed[changes.units] = True
        lost = self._under[changes.units]  # such a state may be on another prefix's pages
        stale[lost], self._under[changes.units] = True, 0
        leaves, has_stale = self._followed.leaves(), lost.any()
        for leaf, planted in list(self._planted.items()):
            if (
                leaf not in leaves
                or (planted.is_borrowed and changed[planted.pages].any())
                or (len(repaired) and paired_anew[planted.own].any())
                or (has_stale and stale[planted.pages].any())
            ):
                self._unlock(self._planted.pop(leaf))
                self._users[planted.pages] -= 1
        self._pools.drop_free_lists()
        self._tree.evict(EvictParams(num_tokens=self._tree.evictable_size()))
        for leaf in leaves:
            if leaf not in self._planted:
                self._planted[leaf] = planted = self._plant(self._followed.prefix_to(leaf))
                self._users[planted.pages] += 1

    def _runs(self, prefix: Prefix) -> list[list[int]]:
        """The ranges of its pages that every layer has, or that a recurrent state ends.

        SGLang inserts one such at a time.
        """
        if self._pools.states is not None:
            return [[0, last + 1] for last in np.flatnonzero(prefix.peers).tolist()]
        if self._pools.window is None:
            return [[0, len(prefix.slots)]]
        edges = np.flatnonzero(np.diff(prefix.peers != 0, prepend=False, append=False))
        return [*edges.reshape(-1, 2).tolist()]

    def _plant(self, prefix: Prefix) -> _Planted:
        if not (runs := self._runs(prefix)):
            return _Planted([], prefix.slots[:0], prefix.slots, False)
        page, pages = self._pools.page, prefix.slots[: runs[-1][1]]
        unused = self._users[pages] == 0
        self._pools.pair(pages[unused], prefix.peers[: len(pages)][unused])
        value, is_bigram = self._pools.slots_in(pages), prefix.tokens.shape[1] > page
        is_shared, with_states, locks = False, [], []
        for start, end in runs:
            tokens = np.append(prefix.tokens[:end, :page], prefix.tokens[end - 1, page:])
            key = keys.radix_key(prefix.key, tokens, is_bigram)
            state = self._pools.state_in(prefix.peers[end - 1 : end])
            result = versions.insert(self._tree, key, value[: end * page], start * page, state)
            with_states += [end - 1] * (state is not None and not result.mamba_exist)
            is_shared |= result.prefix_len > 0
            # 1.0 drops a path's earlier states unless they are locked, but a stream may need one.
            if state is not None or end == len(pages):
                node = result.last_device_node
                locks.append((node, self._tree.inc_lock_ref(node).to_dec_params()))
        found = pages
        if is_shared:
            found = versions.path_to(self._tree, node, key)[::page].cpu().numpy() // page
            spare = pages[unused & (found != pages)]
            self._pools.pair(spare, np.zeros_like(spare))
        self._under[prefix.peers[with_states]] = found[with_states]
        return _Planted(locks, found, prefix.slots, not np.array_equal(found, pages))

    def _unlock(self, planted: _Planted) -> None:
        for lock in planted.locks:
            self._tree.dec_lock_ref(*lock)

    def pages(self) -> int:
        return int(np.count_nonzero(self._users))

    def finish(self) -> Mask:
        """Leave the tree to SGLang. Returns the units that are in it."""
        self._followed.stop_following()
        while self._planted:
            self._unlock(self._planted.pop(next(iter(self._planted))))
        used = self._users > 0
        if (states := self._pools.states) is not None:
            used[self._tree.all_mamba_values_flatten().long().cpu().numpy() + states.first] = True
        else:
            used[self._followed.peers_of(np.flatnonzero(used))] = True
        return used
