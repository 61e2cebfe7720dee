"""Where a running answer can be continued from, in a cache that does not keep every token.

Of a sliding window or a recurrent state, vLLM 0.32 and later cache only what ends a prompt, so a
successor would compute each answer again. These are the hashes that it leaves out, for an answer's
last two block boundaries that a hit may end at: the client may not have the tokens of the last.
"""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from shadow_plugins.vllm import versions


@dataclass
class _Trail:
    end: int = -1  # of the last point, in blocks
    preemptions: int = -1
    decoded_from: int = 0  # since the last of those, the request has only decoded from this token
    hashed: deque[tuple[int, Any, Any]] = field(default_factory=deque)  # place, block and hash


class ResumePoints:
    """For one group of layers."""

    def __init__(self, scheduler: Any, group: int, is_recurrent: bool, lag: int) -> None:
        self._requests, self._pool = scheduler.requests, scheduler.kv_cache_manager.block_pool
        managers = scheduler.kv_cache_manager.coordinator.single_type_managers
        self._manager = managers[group]
        self._group, self._is_recurrent, self._lag = group, is_recurrent, lag
        self._size: int = self._manager.block_size
        self._spacing = math.lcm(*(each.block_size for each in managers))  # of points, in tokens
        self._trails: dict[str, _Trail] = {}

    def step_finished(self, ended: Iterable[str]) -> None:
        for id in ended:
            if trail := self._trails.pop(id, None):
                self._retire(trail, self._first_needed(trail.end))
        # vLLM's own count of the blocks that are fit to cache, whether or not it cached them.
        for id, end in self._manager.num_cached_block.items():
            if (trail := self._trails.get(id)) is None:
                trail = self._trails[id] = _Trail()
            if end > trail.end and (request := self._requests.get(id)):
                self._advance(request, trail, end)

    def _advance(self, request: Any, trail: _Trail, end: int) -> None:
        computed = request.num_computed_tokens - request.num_in_flight_tokens
        if not request.num_output_tokens or computed < request.num_tokens - 1:
            return
        if trail.preemptions != request.num_preemptions:
            trail.preemptions, trail.decoded_from = request.num_preemptions, computed
        first = max(self._first_needed(end), trail.end)
        if self._is_recurrent:  # a step that reads a prompt saves a state only where it ends
            first = max(first, -(-trail.decoded_from // self._size) - 1)
        blocks = self._manager.req_to_blocks[request.request_id]
        for place in range(first, end):
            if not (block := blocks[place]).is_null and block.block_hash is None:
                self._pool.cache_full_blocks(
                    request=request,
                    blocks=blocks,
                    num_cached_blocks=place,
                    num_full_blocks=place + 1,
                    block_size=self._size,
                    kv_cache_group_id=self._group,
                )
                trail.hashed.append((place, block, block.block_hash))
        self._retire(trail, self._first_needed(end, points_back=1))
        trail.end = end

    def _first_needed(self, end: int, points_back: int = 0) -> int:
        """With a drafter, a hit gives up its last block of the largest size."""
        point = end * self._size // self._spacing - self._lag - points_back
        tokens = max(point, 0) * self._spacing
        return max(int(self._manager.get_num_skipped_tokens(tokens)) // self._size, 0)

    def _retire(self, trail: _Trail, before: int) -> None:
        """Freed with no hash, a block is the next to be used, so these evict nothing more."""
        while trail.hashed and trail.hashed[0][0] < before:
            _, block, key = trail.hashed.popleft()
            if block.block_hash == key and not block.ref_cnt:
                self._pool.touch([block])
                self._pool._maybe_evict_cached_block(block)
                self._pool.free_blocks([block])


def of(scheduler: Any, lag: int) -> list[ResumePoints]:
    manager = scheduler.kv_cache_manager
    if not manager.block_pool.enable_caching or manager.coordinator.retention_interval is None:
        return []
    return [
        ResumePoints(scheduler, number, versions.RECURRENT in kinds, lag)
        for number, group in enumerate(scheduler.kv_cache_config.kv_cache_groups)
        if (kinds := versions.kinds_of(group)) & {versions.RECURRENT, "SlidingWindow"}
    ]
