"""vLLM's block pool as the journal sees it."""

import hashlib
import operator
import os
import struct
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from shadow_core.in_engine.kept_cache import Cache
from shadow_core.journal.rows import Changes, Journal, Units
from shadow_plugins.vllm import resume_points, versions
from shadow_plugins.vllm.prefixes import Prefixes

_PAYLOAD = struct.Struct("<I44p")  # tokens in the prefix that the block ends, and its hash


class BlockCache(Cache):
    width = _PAYLOAD.size // 8

    def __init__(self, core: Any, on_release: Callable[[], None] = lambda: None) -> None:
        from vllm.v1.core.kv_cache_utils import get_group_id

        self._core, self._group_of = core, get_group_id
        self._pool = core.scheduler.kv_cache_manager.block_pool
        managers = core.scheduler.kv_cache_manager.coordinator.single_type_managers
        self._block_sizes: list[int] = [manager.block_size for manager in managers]
        self._followed = [0] * len(managers)  # blocks of each group
        groups = core.scheduler.kv_cache_config.kv_cache_groups
        self.is_recurrent = any(versions.RECURRENT in versions.kinds_of(group) for group in groups)
        self.units: int = self._pool.num_gpu_blocks
        self.journal: Journal | None = None
        self.is_caching: bool = self._pool.enable_caching
        self.had_hashes = False  # whether the cache held a block when it was cleared
        self._quarantine: list[Any] = []
        self._on_release = on_release
        self.prefixes = Prefixes(core.scheduler)
        self.vouches = self.prefixes.is_possible
        # vLLM hashes a block when it schedules the step that will write it, so a hash waits here
        # for that step's end. A drafter writes later still: by the end of the step after.
        self._lag = int(core.vllm_config.speculative_config is not None)
        self._unwritten: dict[int, bytes] = {}
        self._fresh: list[tuple[int, bytes]] = []
        self._waiting: deque[tuple[int, list[tuple[int, bytes]]]] = deque()
        self._issued = self._finished = 0
        self._resume_points = resume_points.of(core.scheduler, self._lag)

    def clear(self, lineage: str) -> bool:
        if self._core.has_work():
            return False
        self.prefixes.let_go_of_all()
        self.had_hashes |= len(self._pool.cached_block_hash_to_block) > 0
        self._followed = [0] * len(self._followed)
        self._agree_on_hashes(lineage)
        return not self.is_caching or bool(self._core.scheduler.reset_prefix_cache())

    def _agree_on_hashes(self, lineage: str) -> None:
        """Some versions and algorithms seed their hashes at random in each process."""
        import vllm.v1.core.kv_cache_utils as kv_cache_utils
        from vllm.utils.hashing import get_hash_fn_by_name

        if self.is_caching and "PYTHONHASHSEED" not in os.environ:
            before = kv_cache_utils.NONE_HASH
            algorithm = self._core.vllm_config.cache_config.prefix_caching_hash_algo
            kv_cache_utils.init_none_hash(get_hash_fn_by_name(algorithm))
            if before != kv_cache_utils.NONE_HASH:
                kv_cache_utils.NONE_HASH = hashlib.sha256(lineage.encode()).digest()

    def _blocks(self, units: Units) -> list[Any]:
        blocks = self._pool.blocks
        return [blocks[unit] for unit in units.tolist() if not blocks[unit].is_null]

    def follow(self, changes: Changes) -> None:
        pool = self._pool
        changed = self._blocks(changes.units)
        self.prefixes.cut_at(changed)
        pool.touch(changed)
        for block in changed:
            if block.block_hash is not None:
                self._followed[self._group_of(block.block_hash)] -= 1
                pool._remove_cached_block_hashes(block)
        payloads = _PAYLOAD.iter_unpack(changes.payloads.tobytes())
        for unit, (tokens, key) in zip(changes.kept.tolist(), payloads, strict=True):
            pool._insert_block_hash(key, pool.blocks[unit], tokens)
            self._followed[self._group_of(key)] += 1
        # A prefix's end is evicted before its start, as when vLLM frees a request.
        changed.sort(key=lambda block: -(block.block_hash_num_tokens or 0))
        pool.free_blocks(changed)
        self.prefixes.extend_all()

    def urgent(self) -> Units:
        self.prefixes.hold_the_rest()
        return np.array(self.prefixes.ids(), np.intp)

    def drop(self, damaged: Units) -> None:
        self.prefixes.cut_at(blocks := self._blocks(damaged))
        for block in blocks:
            self._pool._remove_cached_block_hashes(block)

    def adopt(self, hot: Units) -> int:
        self._quarantine = self._blocks(hot)
        self._pool.touch(self._quarantine)
        # Windows and states have blocks for only some of the tokens.
        return max(map(operator.mul, self._followed, self._block_sizes), default=0)

    def release(self) -> None:
        self.prefixes.let_go_of_all()
        self._pool.free_blocks(self._quarantine)
        self._quarantine = []
        self._on_release()

    def claim(self, blocks: list[Any]) -> None:
        if self.journal is not None and blocks:
            units = [block.block_id for block in blocks]
            self.journal.claim(units)
            for unit in units:
                self._unwritten.pop(unit, None)

    def stage(self, key: bytes, block: Any, tokens: int | None) -> None:
        """vLLM may hash a part of a block too, and then goes on writing the block."""
        is_full = tokens and tokens % self._block_sizes[self._group_of(key)] == 0
        if self.journal is not None and is_full:
            payload = self._unwritten[block.block_id] = _PAYLOAD.pack(tokens, key)
            self._fresh.append((block.block_id, payload))

    def distrust_unwritten(self) -> None:
        self._unwritten.clear()

    def mark_resume_points(self, ended: set[str]) -> None:
        if self.journal is not None:
            for points in self._resume_points:
                points.step_finished(ended)

    def forget(self) -> None:
        if self.journal is not None:
            self._unwritten.clear()
            self.journal.forget()

    def step(self, issued: bool, finished: bool) -> None:
        self._issued += issued
        self._finished += finished
        if self._fresh:
            self._waiting.append((self._issued + self._lag, self._fresh))
            self._fresh = []
        while self._waiting and self._waiting[0][0] <= self._finished:
            staged = self._waiting.popleft()[1]
            # By identity: the block may have been taken again and given an equal hash since.
            if written := [
                (u, payload) for u, payload in staged if self._unwritten.get(u) is payload
            ]:
                assert self.journal is not None
                payloads = np.frombuffer(b"".join(self._unwritten.pop(u) for u, _ in written), "u8")
                self.journal.publish([u for u, _ in written], payloads.reshape(-1, self.width))
