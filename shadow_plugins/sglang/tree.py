"""Keeping a parked engine's radix tree like the active engine's.

Each prefix holds a lock on its path. A prefix that changes is unlocked, evicted and inserted anew,
so that a growing answer stays one node.
"""

from array import array
from typing import Any, NamedTuple

import numpy as np

from shadow_core.journal.rows import Mask, Units
from shadow_core.journal.token_slots import Leaf, Prefix, TokenSlots
from shadow_plugins.sglang import versions


class _Planted(NamedTuple):
    node: Any
    lock: Any
    slots: Units
    is_borrowed: bool  # some are another prefix's slots, which hold the same tokens


class ParkedTree:
    def __init__(self, tree: Any, allocator: Any) -> None:
        self._tree, self._allocator = tree, allocator
        self._planted: dict[Leaf, _Planted] = {}
        self._users = np.zeros(allocator.size + 1, np.int32)

    def update(self, followed: TokenSlots, changed: Units) -> None:
        from sglang.srt.mem_cache.base_prefix_cache import EvictParams

        leaves = followed.leaves()
        for leaf, planted in list(self._planted.items()):
            if leaf not in leaves or (
                planted.is_borrowed and np.isin(planted.slots, changed).any()
            ):
                self._unlock(self._planted.pop(leaf))
                self._users[planted.slots] -= 1
        self._allocator.free_pages = self._allocator.free_pages[:0]  # `finish` works them out
        self._tree.evict(EvictParams(num_tokens=self._tree.evictable_size()))
        new = {leaf: followed.prefix_to(leaf) for leaf in leaves if leaf not in self._planted}
        if new:
            parts = [prefix.slots for prefix in new.values()]
            values = self.on_device(np.concatenate(parts)).split([*map(len, parts)])
            for (leaf, prefix), value in zip(new.items(), values, strict=True):
                self._planted[leaf] = planted = self._plant(prefix, value)
                self._users[planted.slots] += 1

    def on_device(self, slots: Units) -> Any:
        import torch

        return torch.from_numpy(slots).to(self._allocator.device)

    def _plant(self, prefix: Prefix, value: Any) -> _Planted:
        from sglang.srt.mem_cache.base_prefix_cache import InsertParams, MatchPrefixParams
        from sglang.srt.mem_cache.radix_cache import RadixKey

        tokens = array("q", prefix.tokens.astype(np.int64).tobytes())
        key = RadixKey(tokens, f"{prefix.key:032x}" if prefix.key else None)
        # With prev_prefix_len, the slots of a prefix that the tree has are not freed.
        result = self._tree.insert(InsertParams(key=key, value=value, prev_prefix_len=len(value)))
        node, slots = result.last_device_node, prefix.slots
        if result.prefix_len or node is None:
            found = self._tree.match_prefix(MatchPrefixParams(key=key))
            node, slots = found.last_device_node, versions.slots_of(self._tree, found).cpu().numpy()
        lock = self._tree.inc_lock_ref(node).to_dec_params()
        return _Planted(node, lock, slots, not np.array_equal(slots, prefix.slots))

    def _unlock(self, planted: _Planted) -> None:
        self._tree.dec_lock_ref(planted.node, planted.lock)

    def finish(self) -> Mask:
        """Leave the tree to SGLang. Returns the slots that are in it."""
        while self._planted:
            self._unlock(self._planted.pop(next(iter(self._planted))))
        return self._users > 0
