"""Keeping a parked engine's radix tree like the active engine's.

Each prefix holds a lock on its path. A prefix that changes is unlocked, evicted and inserted anew,
so that a growing answer stays one node.

The tree's slots are on the GPU, and each turn that we get there is taken from the active engine.
So changes are planted in rounds, which wait for the GPU as little as they can. Rounds are counted
in looks at the journal, since every rank must have the same tree.
"""

from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np

from shadow_core.journal.rows import Changes, Mask, Units
from shadow_core.journal.token_slots import Leaf, Prefix, TokenSlots
from shadow_plugins.sglang import keys, versions
from shadow_plugins.sglang.pools import Pools

ROUND = 25  # looks
GROWTH = 512  # tokens that an open answer gains before it is planted again
IN_ORDER = 64  # the newest prefixes at rest, which are kept newer than all before them
AT_REST = 3  # rounds without growth, after which it has probably ended


class _Growth(NamedTuple):
    """Of a segment, in pages."""

    planted: int
    seen: int
    since: int  # the round in which it was first seen so


class _Planted(NamedTuple):
    locks: list[tuple[Any, Any]]  # each a node, and what unlocks it
    pages: Units  # on its path in the tree
    own: Units  # in the journal
    is_borrowed: bool  # some on its path are another prefix's, which hold the same tokens
    key: Any = None


class ParkedTree:
    def __init__(self, tree: Any, pools: Pools, followed: TokenSlots) -> None:
        self._tree, self._pools, self._followed = tree, pools, followed
        self._planted: dict[Leaf, _Planted] = {}
        self._users = np.zeros(followed.units, np.int32)
        self._under = np.zeros(followed.units, np.intp)  # of a state: the tree's page that it ends
        self._growth: dict[int, _Growth] = {}
        self._looks, self._is_whole, self._keeps_order = 0, True, True
        # The units that this has happened to since the last round.
        self._paired_anew, self._changed, self._stale = np.zeros((3, followed.units), bool)

    def follow(self, changes: Changes) -> None:
        self._paired_anew[repaired := self._followed.follow(changes)] = True
        self._changed[repaired] = self._changed[changes.units] = True
        lost = self._under[changes.units]  # such a state may be on another prefix's pages
        self._stale[lost[lost != 0]], self._under[changes.units] = True, 0
        if self._looks % ROUND == 0:
            leaves = self._leaves()
            self._replant(leaves, due := self._due(leaves), due)
        self._looks, self._is_whole = self._looks + 1, False

    def plant_all(self) -> None:
        """Later calls follow a check of the cache, which cuts little but the open answers."""
        if not self._is_whole:
            self._replant(leaves := self._leaves(), leaves, anew=())
            self._is_whole, self._keeps_order = True, False

    def _leaves(self) -> dict[int, int]:
        return dict(self._followed.leaves().keys())

    def _due(self, leaves: dict[int, int]) -> dict[int, int]:
        """The end of each segment that is to be planted as it is now."""
        earlier, self._growth, now = self._growth, {}, self._looks // ROUND
        for number, end in leaves.items():
            planted, seen, since = earlier.get(number, (end, end, now))
            since = since if end == seen else now
            if not 0 <= (end - planted) * self._pools.page < GROWTH or now >= since + AT_REST:
                planted = end
            self._growth[number] = _Growth(planted, end, since)
        return {n: end for n, end in leaves.items() if self._growth[n].planted == end}

    def _replant(self, leaves: dict[int, int], due: dict[int, int], anew: Container[int]) -> None:
        """Those that are due and have grown are only added to, unless they are to be `anew`."""
        from sglang.srt.mem_cache.base_prefix_cache import EvictParams

        has_peers, has_stale = self._paired_anew.any(), self._stale.any()
        for (number, end), planted in list(self._planted.items()):
            if (
                leaves.get(number, 0) < end
                or (leaves[number] > end and number in anew)
                or (planted.is_borrowed and self._changed[planted.pages].any())
                or (has_peers and self._paired_anew[planted.own].any())
                or (has_stale and self._stale[planted.pages].any())
            ):
                self._unlock(self._planted.pop((number, end)))
                self._users[planted.pages] -= 1
        self._paired_anew[:] = self._changed[:] = self._stale[:] = False
        self._pools.drop_free_lists()
        self._tree.evict(EvictParams(num_tokens=self._tree.evictable_size()))
        newest = {*[leaf for leaf in due.items() if leaf in self._planted][-IN_ORDER:]}
        is_overtaken = False
        for number, end in due.items():
            if (leaf := (number, end)) not in self._planted:
                self._planted[leaf] = planted = self._plant(self._followed.prefix_to(leaf))
                self._users[planted.pages] += 1
                is_overtaken = self._keeps_order
            elif is_overtaken and leaf in newest and self._planted[leaf].locks:
                # SGLang evicts in the order of use, and an older prefix has just been planted.
                versions.match(self._tree, self._planted[leaf].key)

    def _key(self, prefix: Prefix, end: int) -> Any:
        page = self._pools.page
        tokens = np.append(prefix.tokens[:end, :page], prefix.tokens[end - 1, page:])
        return keys.radix_key(prefix.key, tokens, is_bigram=prefix.tokens.shape[1] > page)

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
        value = self._pools.slots_in(pages)
        shared, inserted, with_states, locks = 0, 0, [], []
        for start, end in runs:
            key, state = self._key(prefix, end), self._pools.state_in(prefix.peers[end - 1 : end])
            result = versions.insert(self._tree, key, value[: end * page], start * page, state)
            with_states += [end - 1] * (state is not None and not result.mamba_exist)
            if result.prefix_len > inserted * page:
                shared = result.prefix_len // page
            inserted = end
            # 1.0 drops a path's earlier states unless they are locked, but a stream may need one.
            if state is not None or end == len(pages):
                node = result.last_device_node
                locks.append((node, self._tree.inc_lock_ref(node).to_dec_params()))
        found = pages
        if unused[:shared].any():  # so the tree has other pages for those tokens
            found = versions.path_to(self._tree, node, key)[::page].cpu().numpy() // page
            spare = pages[unused & (found != pages)]
            self._pools.pair(spare, np.zeros_like(spare))
        self._under[prefix.peers[with_states]] = found[with_states]
        return _Planted(locks, found, prefix.slots, not np.array_equal(found, pages), key)

    def _unlock(self, planted: _Planted) -> None:
        for lock in planted.locks:
            self._tree.dec_lock_ref(*lock)

    def finish(self) -> Mask:
        """Leave the tree to SGLang. Returns the units that are in it."""
        self.plant_all()
        self._followed.stop_following()
        while self._planted:
            self._unlock(self._planted.pop(next(iter(self._planted))))
        used = self._users > 0
        if (states := self._pools.states) is not None:
            used[self._tree.all_mamba_values_flatten().long().cpu().numpy() + states.first] = True
        elif self._pools.window is not None:
            used[self._followed.peers_of(np.flatnonzero(used))] = True
        return used
