"""SGLang's radix tree and slot allocator as the journal sees them.

Slot numbers live on the GPU. So that the scheduler seldom waits for it, slots are claimed well
ahead of their use, and published from copies that arrive later.
"""

import hashlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from shadow_core.in_engine import metrics, plugin
from shadow_core.in_engine.hooks import Original
from shadow_core.in_engine.kept_cache import Cache
from shadow_core.journal import token_slots
from shadow_core.journal.rows import Changes, Journal, Units
from shadow_core.journal.token_slots import Prefix, TokenSlots
from shadow_plugins.sglang import versions
from shadow_plugins.sglang.tree import ParkedTree

PUBLISH_EVERY = 32  # tokens of a running request; a takeover recomputes fewer than this
CLAIM_AHEAD = 8192


def unkeepable(scheduler: Any) -> str | None:
    tree, allocator = scheduler.tree_cache, scheduler.token_to_kv_pool_allocator
    kinds = type(tree).__name__, type(allocator).__name__
    known = versions.is_plain_tree(tree)
    if not known or kinds[1] != "TokenToKVPoolAllocator" or tree.disable or allocator.need_sort:
        return f"only a plain radix cache with a page size of 1 is kept, not {' on '.join(kinds)}"
    if not scheduler.spec_algorithm.is_none():
        return "the cache is not kept with speculative decoding"
    return None


def give_key(request: Any) -> None:
    """Fold all that parts a new request's prefixes from others' into the journal's 128 bits."""
    if versions.attends_ahead(request):
        return  # its KV depends on later tokens too, and it has a key of SGLang's making
    parts = request.extra_key, versions.salt_of(request)
    if parts != (None, None):
        request.extra_key = hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]
    embedded = request.input_embeds is not None or request.positional_embed_overrides is not None
    if not (embedded or versions.is_keyed_on_media(request)):
        request.cache_salt, request.shadow_key = None, int(request.extra_key or "0", 16)


class _Copy(NamedTuple):
    done: Any  # a CUDA event
    slots: Any
    tokens: Any
    key: int
    start: int
    as_of: int


class SlotCache(Cache):
    width = token_slots.WIDTH

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._tree, self._allocator = scheduler.tree_cache, scheduler.token_to_kv_pool_allocator
        self.units: int = self._allocator.size + 1  # slot 0 takes padding
        self.journal: Journal | None = None
        self._lengths: dict[int, int] = {}
        self._quarantine: Any = ()
        self._forget()
        if unkeepable(scheduler) is None:
            attach = plugin.hooks().attach
            attach(self._allocator, SlotCache.claim_and_alloc, self)
            attach(self._tree, SlotCache.reset_both, self)
            attach(self._tree, SlotCache.copy_and_finish, self)
            attach(self._tree, SlotCache.count_protected, self)
            attach(scheduler.flush_wrapper, SlotCache.flush_unless_fenced, self)

    def _forget(self) -> None:
        self._slots = TokenSlots(self.units)
        self._parked = ParkedTree(self._tree, self._allocator)
        self._copies: deque[_Copy] = deque()
        self._ahead = 0  # slots at the front of the free list that are claimed already

    def clear(self, lineage: str) -> bool:
        return bool(self._scheduler.is_fully_idle() and self._scheduler.flush_cache(False))

    def count_protected(self, original: Original) -> int:
        """SGLang checks that every slot is accounted for."""
        return int(original()) + len(self._quarantine)

    def reset_both(self, original: Original) -> None:
        original()
        self._forget()
        if self.journal is not None:
            self.journal.forget()

    def flush_unless_fenced(self, original: Original, *args: Any, **kwargs: Any) -> bool:
        """A flush frees every slot, so it is refused, as when busy, while some are hot."""
        return not len(self._quarantine) and bool(original(*args, **kwargs))

    def follow(self, changes: Changes) -> None:
        self._slots.follow(changes)
        self._parked.update(self._slots, changes.units)

    def adopt(self, hot: Units) -> int:
        self._slots.stop_following()
        free, hot = ~self._parked.finish(), hot[hot != 0]
        free[0] = free[hot] = False
        self._quarantine = self._parked.on_device(hot)
        self._allocator.free_pages = self._parked.on_device(np.flatnonzero(free))
        metrics.forget()  # of evictions
        return int(self._tree.evictable_size())

    def release(self) -> None:
        self._allocator.free(self._quarantine)
        self._scheduler.running_batch.batch_is_full = False
        self._quarantine = ()

    def claim_and_alloc(self, original: Original, count: int) -> Any:
        if self.journal is not None and count > self._ahead:
            ahead = min(CLAIM_AHEAD, self.units // 32)
            slots = self._allocator.free_pages[self._ahead : count + ahead].cpu().numpy()
            self._slots.claim(self.journal, slots)
            self._ahead += len(slots)
        if (taken := original(count)) is not None:
            self._ahead = max(self._ahead - count, 0)
        return taken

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

        generated = len(request.output_ids)
        key = None if request.skip_radix_cache_insert else vars(request).get("shadow_key")
        if generated <= self._lengths.get(id(request), generated) or key is None:
            return
        end = len(request.origin_input_ids) + generated - 1
        retractions, copied = vars(request).get("shadow_copied", (0, 0))
        start = max(copied - 1, 0) if retractions == request.retraction_count else 0
        request.shadow_copied = request.retraction_count, end
        request.shadow_due = generated + PUBLISH_EVERY
        row = self._tree.req_to_token_pool.req_to_token[versions.row_of(request), start:end]
        slots, done = row.to("cpu", non_blocking=True, copy=True), None
        if row.is_cuda:
            (done := torch.cuda.Event()).record()
        tokens = (request.origin_input_ids + request.output_ids)[start:end]
        self._copies.append(_Copy(done, slots, tokens, key, start, self._slots.claims))

    def publish(self) -> None:
        while self._copies and (self._copies[0].done is None or self._copies[0].done.query()):
            copy = self._copies.popleft()
            assert self.journal is not None
            prefix = Prefix(copy.key, np.asarray(copy.tokens), copy.slots.numpy().astype(np.intp))
            self._slots.publish(self.journal, prefix, copy.start, copy.as_of)
