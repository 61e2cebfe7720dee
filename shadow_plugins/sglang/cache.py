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
from shadow_plugins.sglang.pools import Pool, Pools
from shadow_plugins.sglang.ranks import Ranks
from shadow_plugins.sglang.tree import ParkedTree

PUBLISH_EVERY = 32  # tokens of a running request, or a page; a takeover recomputes fewer than this


class _Copy(NamedTuple):
    done: Any  # a CUDA event
    firsts: Any
    tokens: Any
    key: int
    start: int
    as_of: int


class PageCache:
    """Only the leader's is given the journal."""

    def __init__(self, scheduler: Any, ranks: Ranks) -> None:
        self._scheduler, self._ranks, self._tree = scheduler, ranks, scheduler.tree_cache
        self.pools = Pools(scheduler.token_to_kv_pool_allocator)
        # A draft model's KV at each position depends on the next token too.
        self._span = self.pools.page + versions.has_bigram_keys(self._tree)
        self.journal: Journal | None = None
        self._lengths: dict[int, int] = {}
        self._has_claimed = False
        self._forget()
        self.units, self.width = self._slots.units, self._slots.width

    def watch(self) -> None:
        """Hook SGLang's objects, which must be of kinds that can be kept."""
        attach, full, window = plugin.hooks().attach, self.pools.full, self.pools.window
        self.pools.watch(self._claim)
        for pool in self.pools if self.pools.page > 1 else ():
            attach(pool.allocator, Pool.free_behind_claims, pool)
        attach(self._tree, Pool.count_full if window else Pool.count_protected, full)
        if window:
            attach(self._tree, Pool.count_window, window)
        attach(self._tree, PageCache.reset_both, self)
        attach(self._tree, PageCache.copy_and_finish, self)
        attach(self._scheduler.flush_wrapper, PageCache.flush_unless_fenced, self)

    def check_hooks(self) -> None:
        """By now the keeper's requests have taken pages and ended, and the cache was flushed."""
        if not self._has_claimed:
            raise ShadowError("SGLang took KV pages in a way that our hooks do not cover")
        plugin.hooks().require_fired(PageCache.copy_and_finish)
        plugin.hooks().require_fired(PageCache.reset_both)
        if self.pools.page > 1:
            plugin.hooks().require_fired(Pool.free_behind_claims)

    def _forget(self) -> None:
        window = self.pools.window
        self._slots = TokenSlots(self.pools.full.units, window.units if window else 0, self._span)
        self._parked = ParkedTree(self._tree, self.pools, self._slots)
        self._copies: deque[_Copy] = deque()
        self.pools.forget()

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

    def followed_tokens(self) -> int:
        return self._parked.pages() * self.pools.page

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
        agreed = len({*self._ranks.gather(zlib.crc32(units.tobytes()))}) == 1
        if not agreed and self.journal is not None:
            log.error("the ranks chose different KV pages, so a takeover will lose the cache")
            self.journal.invalidate()
            self.journal = None
            self._copies.clear()

    @contextmanager
    def results_of(self, requests: list[Any]) -> Iterator[None]:
        """A request that gains a token in this scope has had the KV of all before it written."""
        if self.journal is not None:
            self._lengths = {id(request): len(request.output_ids) for request in requests}
        yield
        for request in requests if self._lengths else ():
            due = len(request.output_ids) >= vars(request).get("shadow_due", 0)
            if due and not request.finished():
                self._copy(request)
        self._lengths = {}

    def copy_and_finish(self, original: Original, request: Any, *args: Any, **kwargs: Any) -> Any:
        if request.finished():
            self._copy(request)
        return original(request, *args, **kwargs)

    def _copy(self, request: Any) -> None:
        import torch

        generated, key, page = len(request.output_ids), keys.key_of(request), self.pools.page
        if generated <= self._lengths.get(id(request), generated) or key is None:
            return
        prompt, kv = len(request.origin_input_ids), versions.kv_of(request)
        end = min(prompt + generated - 1, kv.kv_committed_len) // page
        retractions, copied = vars(request).get("shadow_copied", (0, 0))
        copied *= retractions == request.retraction_count
        request.shadow_copied = request.retraction_count, end
        request.shadow_due = end * page + max(PUBLISH_EVERY, page) + 1 - prompt
        if end <= copied:
            return
        start = max(copied - 1, 0)
        table = self._tree.req_to_token_pool.req_to_token
        firsts = self.pools.firsts_in(table[kv.req_pool_idx, start * page : end * page])
        copy, done = firsts.to("cpu", non_blocking=True, copy=True), None
        if firsts.is_cuda:
            (done := torch.cuda.Event()).record()
        tokens = request.origin_input_ids + request.output_ids
        tokens = tokens[start * page : (end - 1) * page + self._span]
        self._copies.append(_Copy(done, copy, tokens, key, start, self._slots.claims))

    def publish(self) -> None:
        written = []
        while self._copies and (self._copies[0].done is None or self._copies[0].done.query()):
            copy = self._copies.popleft()
            tokens = np.asarray(copy.tokens, np.intp)
            rows = np.lib.stride_tricks.sliding_window_view(tokens, self._span)[:: self.pools.page]
            prefix = Prefix(copy.key, rows, *self.pools.units_at(copy.firsts.numpy()))
            written.append(Written(prefix, copy.start, copy.as_of))
        if self.journal is not None:
            self._slots.publish(self.journal, written)
