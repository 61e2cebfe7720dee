"""One rank's radix tree and pools as the journal sees them.

Page numbers live on the GPU. So that the scheduler does not wait for it, pages are published from
copies that arrive later.
"""

import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from shadow_core.base.errors import ShadowError
from shadow_core.base.logs import log
from shadow_core.in_engine import metrics, plugin
from shadow_core.in_engine.hooks import Original
from shadow_core.journal.rows import Changes, Journal, Units
from shadow_core.journal.token_slots import Prefix, TokenSlots, Written
from shadow_plugins.sglang import keys, versions
from shadow_plugins.sglang.checkpoints import Checkpoints
from shadow_plugins.sglang.pools import Pool, Pools
from shadow_plugins.sglang.ranks import Ranks
from shadow_plugins.sglang.tree import ParkedTree

PUBLISH_EVERY = 32  # tokens of a running request, or a page; a takeover recomputes about so many


class _Copy(NamedTuple):
    done: Any  # a CUDA event
    firsts: Any
    tokens: Any
    key: int
    start: int
    as_of: int
    after: int  # the steps that must have finished


class PageCache:
    """Only the leader's is given the journal."""

    def __init__(self, scheduler: Any, ranks: Ranks) -> None:
        """`ranks` take their pages at one moment: those of a replica, or of one of its stages."""
        self._scheduler, self._ranks, self._tree = scheduler, ranks, scheduler.tree_cache
        states = self._tree.req_to_token_pool.mamba_allocator if scheduler.is_hybrid_ssm else None
        self.pools = Pools(scheduler.token_to_kv_pool_allocator, states)
        self._checkpoints: Checkpoints | None = None
        self._issued = self._finished = 0
        # A draft model's KV at each position depends on the next token too.
        self._span = self.pools.page + versions.has_bigram_keys(self._tree)
        self.journal: Journal | None = None
        self._lengths: dict[int, int] = {}
        self._has_claimed = False
        self.taken = 0  # a checksum of all pages that have been claimed
        self._forget()
        self.units, self.width = self._slots.units, self._slots.width

    def watch(self) -> None:
        """Hook SGLang's objects, which must be of kinds that can be kept."""
        attach, pools, tree = plugin.hooks().attach, self.pools, self._tree
        pools.watch(self._claim)
        for pool in pools:
            if pool.page > 1:
                attach(pool.allocator, Pool.free_behind_claims, pool)
        attach(tree, Pool.count_full if pools.second else Pool.count_protected, pools.full)
        if pools.window:
            attach(tree, Pool.count_window, pools.window)
        if pools.states:
            self._checkpoints = Checkpoints(self._scheduler, pools, pools.states)
            attach(tree, Pool.count_states, pools.states)
            attach(tree, Checkpoints.count_evictable, self._checkpoints)
            attach(pools.states.allocator, Checkpoints.allocate, self._checkpoints)
            attach(self._scheduler, Checkpoints.limit_admissions, self._checkpoints)
            attach(versions.state_component(tree), PageCache.copy_inserted, self)
        else:
            attach(tree, PageCache.copy_and_finish, self)
        attach(tree, PageCache.reset_both, self)
        attach(self._scheduler.flush_wrapper, PageCache.flush_unless_fenced, self)

    def check_hooks(self) -> None:
        """By now the keeper's requests have taken pages and ended, and the cache was flushed."""
        if not self._has_claimed:
            raise ShadowError("SGLang took KV pages in a way that our hooks do not cover")
        require = plugin.hooks().require_fired
        require(PageCache.reset_both)
        require(PageCache.copy_inserted if self.pools.states else PageCache.copy_and_finish)
        if self.pools.states:
            require(Checkpoints.allocate)
        if self.pools.page > 1:
            require(Pool.free_behind_claims)

    def _forget(self) -> None:
        second = self.pools.second
        self._slots = TokenSlots(self.pools.full.units, second.units if second else 0, self._span)
        self._parked = ParkedTree(self._tree, self.pools, self._slots)
        self._copies: deque[_Copy] = deque()
        self.pools.forget()
        if self._checkpoints:
            self._checkpoints.forget()

    def is_idle(self) -> bool:
        return bool(self._scheduler.is_fully_idle())

    def clear(self) -> bool:
        return bool(self._scheduler.flush_cache(False))

    def reset_both(self, original: Original) -> None:
        original()
        self._forget()
        if self.journal is not None:
            self.journal.forget()

    def flush_unless_fenced(self, original: Original, *args: Any, **kwargs: Any) -> bool:
        """A flush frees every page, so it is refused, as when busy, while some are hot."""
        is_fenced = any(len(pool.quarantine) for pool in self.pools)
        return not is_fenced and bool(original(*args, **kwargs))

    def follow(self, changes: Changes) -> None:
        self._parked.follow(changes)

    def plant_all(self) -> None:
        self._parked.plant_all()

    def followed_tokens(self) -> int:
        return self._slots.followed_slots() * self.pools.page

    def adopt(self, hot: Units) -> None:
        self.pools.adopt(self._parked.finish(), hot)
        metrics.forget()  # of evictions

    def release(self) -> None:
        self.pools.release()
        self._scheduler.running_batch.batch_is_full = False

    def _claim(self, units: Units) -> None:
        """No rank goes on before the leader has claimed them. One journal must be true of all."""
        self._has_claimed = True
        if self.journal is not None:
            self._slots.claim(self.journal, units)
        self.taken = zlib.crc32(units.tobytes(), self.taken)
        agreed = len({*self._ranks.gather(self.taken)}) == 1
        if not agreed and self.journal is not None:
            log.error("the ranks chose different KV pages, so a takeover will lose the cache")
            self.journal.invalidate()
            self.journal = None
            self._copies.clear()

    def step_issued(self, batch: Any) -> None:
        self._issued += 1
        if self._checkpoints:
            self._checkpoints.follow_step(batch)

    @contextmanager
    def results_of(self, requests: list[Any]) -> Iterator[None]:
        """A request that gains a token in this scope has had the KV of all before it written."""
        if self.journal is not None:
            self._lengths = {id(request): len(request.output_ids) for request in requests}
        yield
        self._finished += 1
        if self._lengths and self._checkpoints:
            for request in requests:
                if whole := self._checkpoints.newly_whole(request):
                    start = max(whole.start - self.pools.page, 0)
                    self._copy(request, self._row_of(request)[start : whole.end], start, whole.slot)
        elif self._lengths:
            self._copy_due(requests)
        self._lengths = {}

    def _copy_due(self, requests: list[Any]) -> None:
        """Answers that began together fall due together, and the device would wait for us.

        So a step takes only twice its share of them, besides new prompts.
        """
        gained = sum(len(request.output_ids) for request in requests) - sum(self._lengths.values())
        room = 1 + 2 * gained // PUBLISH_EVERY
        for request in requests:
            is_due = len(request.output_ids) >= vars(request).get("shadow_due", 0)
            if is_due and not request.finished():
                has_begun = self._lengths[id(request)] > 0
                if (room or not has_begun) and self._copy_answer(request):
                    room -= has_begun

    def copy_and_finish(self, original: Original, request: Any, *args: Any, **kwargs: Any) -> Any:
        if request.finished():
            self._copy_answer(request)
        return original(request, *args, **kwargs)

    def copy_inserted(self, original: Original, req: Any, *args: Any, **kwargs: Any) -> Any:
        """Pages are of use only up to a recurrent state, and one in the tree never changes."""
        params: Any = kwargs.get("insert_params")
        result: Any = kwargs.get("insert_result")
        is_new = result is not None and not result.mamba_exist and params.mamba_value is not None
        if is_new and self.journal is not None and keys.key_of(req) is not None and len(params.key):
            path = versions.path_to(self._tree, result.last_device_node, params.key)
            self._copy(req, path, 0, params.mamba_value, after=self._issued)
        return original(req, *args, **kwargs)

    def _row_of(self, request: Any) -> Any:
        return self._tree.req_to_token_pool.req_to_token[versions.kv_of(request).req_pool_idx]

    def _copy_answer(self, request: Any) -> bool:
        generated, page = len(request.output_ids), self.pools.page
        if generated <= self._lengths.get(id(request), generated) or keys.key_of(request) is None:
            return False
        prompt = len(request.origin_input_ids)
        end = min(prompt + generated - 1, versions.kv_of(request).kv_committed_len) // page
        retractions, copied = vars(request).get("shadow_copied", (0, 0))
        copied *= retractions == request.retraction_count
        request.shadow_copied = request.retraction_count, end
        request.shadow_due = end * page + max(PUBLISH_EVERY, page) + 1 - prompt
        if end > copied:
            start = max(copied - 1, 0) * page
            self._copy(request, self._row_of(request)[start : end * page], start)
        return bool(end > copied)

    def _copy(self, request: Any, row: Any, start: int, state: Any = None, after: int = 0) -> None:
        """`row` has the slots of whole pages of the request's tokens, from the token `start`."""
        import torch

        firsts, page, key = self.pools.firsts_in(row, state), self.pools.page, keys.key_of(request)
        assert key is not None
        copy, done = firsts.to("cpu", non_blocking=True, copy=True), None
        if firsts.is_cuda:
            (done := torch.cuda.Event()).record()
        tokens = request.origin_input_ids + request.output_ids
        tokens = tokens[start : start + len(row) - page + self._span]
        self._copies.append(
            _Copy(done, copy, tokens, key, start // page, self._slots.claims, after)
        )

    def _has_arrived(self, copy: _Copy) -> bool:
        return copy.after <= self._finished and (copy.done is None or copy.done.query())

    def publish(self) -> None:
        written = []
        while self._copies and self._has_arrived(self._copies[0]):
            copy = self._copies.popleft()
            tokens = np.asarray(copy.tokens, np.intp)
            rows = np.lib.stride_tricks.sliding_window_view(tokens, self._span)[:: self.pools.page]
            prefix = Prefix(copy.key, rows, *self.pools.units_at(copy.firsts.numpy()))
            written.append(Written(prefix, copy.start, copy.as_of))
        if self.journal is not None:
            self._slots.publish(self.journal, written)
