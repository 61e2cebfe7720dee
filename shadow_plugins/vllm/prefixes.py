"""The cached blocks of each standby, found and held while the engine is parked.

A takeover then need not look them up, and its first allocations cannot evict them. Which blocks of
a window or a state are needed changes as an answer grows, so those are found at the takeover.
"""

from typing import Any

from shadow_core.in_engine.hooks import Original
from shadow_plugins.vllm import versions

_FULL = {"FullAttention", "MLAAttention"}
LEFT_TO_VLLM = 2  # of a prefix's last blocks, since with a drafter it gives one up


class Prefixes:
    def __init__(self, scheduler: Any) -> None:
        self._pool = scheduler.kv_cache_manager.block_pool
        self._longest_hit = scheduler.kv_cache_manager.coordinator.find_longest_cache_hit
        groups = scheduler.kv_cache_config.kv_cache_groups
        self._is_full = len(groups) == 1 and versions.kinds_of(groups[0]) <= _FULL
        # With context parallelism a block has more tokens than any one rank keeps of it.
        managers = scheduler.kv_cache_manager.coordinator.single_type_managers
        self._block_size: int = managers[0].block_size if self._is_full else 1
        self.is_possible = bool(groups) and self._pool.enable_caching
        self._unfound: dict[int, Any] = {}  # requests, by the same key as below
        # By the identity of a request's list of hashes: that list, its blocks, and their ids.
        self._held: dict[int, tuple[list[Any], list[Any], list[int]]] = {}

    def hold(self, request: Any) -> None:
        hashes = request.block_hashes
        if self.is_possible and self._is_full:
            self._extend(*self._held.setdefault(id(hashes), (hashes, [], [])))
        elif self.is_possible:
            self._unfound[id(hashes)] = request

    def hold_the_rest(self) -> None:
        while self._unfound:
            key, request = self._unfound.popitem()
            groups = self._longest_hit(request.block_hashes, request.num_tokens - 1)[0]
            blocks = [block for group in groups for block in group if not block.is_null]
            self._pool.touch(blocks)
            self._held[key] = request.block_hashes, blocks, [block.block_id for block in blocks]

    def _extend(self, hashes: list[Any], blocks: list[Any], ids: list[int]) -> None:
        while len(blocks) < len(hashes):
            if not (found := self._pool.get_cached_block(hashes[len(blocks)], [0])):
                return
            self._pool.touch(found)
            blocks += found
            ids.append(found[0].block_id)

    def extend_all(self) -> None:
        for held in self._held.values():
            self._extend(*held)

    def cut_at(self, changed: list[Any]) -> None:
        """Call before these blocks lose their hashes."""
        if lost := {block.block_id for block in changed if block.ref_cnt}:
            for _, blocks, ids in self._held.values():
                if not lost.isdisjoint(ids):
                    end = next(n for n, id in enumerate(ids) if id in lost)
                    self._pool.free_blocks(reversed(blocks[end:]))
                    del blocks[end:], ids[end:]

    def ids(self) -> list[int]:
        return [id for _, _, ids in self._held.values() for id in ids]

    def let_go(self, request: Any) -> None:
        self._unfound.pop(id(request.block_hashes), None)
        if held := self._held.pop(id(request.block_hashes), None):
            self._pool.free_blocks(reversed(held[1]))

    def let_go_of_all(self) -> None:
        self._unfound.clear()
        while self._held:
            self._pool.free_blocks(reversed(self._held.popitem()[1][1]))

    def find(self, original: Original, hashes: Any, most: int, *total: int) -> tuple[Any, Any]:
        """vLLM's longest cache hit, and its blocks that were not held. `total` is a length too."""
        held = self._held[id(hashes)][1] if self._is_full and id(hashes) in self._held else []
        known = max(min(len(held), most // self._block_size) - LEFT_TO_VLLM, 0)
        if not known:
            return (hit := original(hashes, most, *total)), hit[0]
        skipped = known * self._block_size
        lengths = (length - skipped for length in (most, *total))
        (blocks,), length, *rest = original(hashes[known:], *lengths)
        return ((held[:known] + blocks,), skipped + length, *rest), (blocks,)
