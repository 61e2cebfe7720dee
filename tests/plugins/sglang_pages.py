"""Run by SGLang's Python: random work on its real trees and allocators, through many takeovers.

No model runs. In place of KV, each slot is given a hash of all that its KV would depend on, and
every hit is checked against that.
"""

import random
import sys
from array import array
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from sglang.srt import runtime_context
from sglang.srt.mem_cache import registry
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import EvictParams, InsertParams, MatchPrefixParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.common import evict_from_tree_cache
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, ReqToTokenPool
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from shadow_core.in_engine import plugin
from shadow_core.in_engine.hooks import Hooks
from shadow_core.journal.rows import Journal
from shadow_plugins.sglang import cache, checkpoints, keepable, keys, patches, pools, versions
from shadow_plugins.sglang import tree as parked
from shadow_plugins.sglang.ranks import Ranks
from tests.plugins.sglang_cpu.sglang_cpu_aids import allocate_without_triton

ROWS, LONGEST, WINDOW = 3, 64, 6
MODULES = (cache.__name__, checkpoints.__name__, pools.__name__)  # whose hooks are installed


class Context(SimpleNamespace):
    def __getattr__(self, name):
        return None


def parts_of(page, size, windowed, bigram):
    """An allocator, a tree, and the pools of KV and of states."""
    shape = {"dtype": torch.float32, "head_num": 1, "head_dim": 2, "device": "cpu"}
    common = {"dtype": torch.float32, "device": "cpu", "need_sort": False}
    if windowed:
        sizes = size, size * 3 // 4, page
        layers = {"swa_attention_layer_ids": [0], "full_attention_layer_ids": [1]}
        pool = SWAKVPool(*sizes, **shape, **layers)
        allocator = SWATokenToKVPoolAllocator(*sizes, kvcache=pool, **common)
        pools = [pool.full_kv_pool, pool.swa_kv_pool]
    else:
        pools = [MHATokenToKVPool(size, page, **shape, layer_num=1, enable_memory_saver=False)]
        kind = PagedTokenToKVPoolAllocator if page > 1 else TokenToKVPoolAllocator
        allocator = kind(size, *[page] * (page > 1), kvcache=pools[0], **common)
    table = ReqToTokenPool(ROWS, 2 * LONGEST, "cpu", False)
    params = CacheInitParams(False, table, allocator, page, bigram)
    params.sliding_window_size = WINDOW if windowed else None
    context = Context(params=params, server_args=Context(), is_hybrid_swa=windowed)
    context.model_config, context.is_hybrid_ssm = Context(), False
    return allocator, registry.default_radix_cache_factory(context), pools, []


class Request(SimpleNamespace):
    skip_radix_cache_insert, retraction_count, has_ended = False, 0, False
    input_embeds = positional_embed_overrides = None

    def finished(self):
        return self.has_ended

    @property
    def tokens(self):
        return self.origin_input_ids + self.output_ids


def scheduler_of(allocator, tree, states=(), bigram=False):
    return SimpleNamespace(
        get_num_allocatable_reqs=lambda running: ROWS - running,
        tree_cache=tree,
        is_hybrid_ssm=bool(states),
        enable_overlap=False,
        token_to_kv_pool_allocator=allocator,
        spec_algorithm=SimpleNamespace(name="EAGLE" if bigram else "NONE"),
        flush_wrapper=SimpleNamespace(_flush_cache=None),
        running_batch=SimpleNamespace(),
        disaggregation_mode=SimpleNamespace(value="null"),
    )


class Engine:
    """It treats its tree and allocator as SGLang's scheduler does."""

    parts = staticmethod(parts_of)

    def __init__(self, memory, page, size, windowed, bigram):
        self.memory, self.page, self.windowed, self.bigram = memory, page, windowed, bigram
        self.allocator, self.tree, pools, states = self.parts(page, size, windowed, bigram)
        self.table, self.running = self.tree.req_to_token_pool.req_to_token, {}
        self.scheduler = scheduler = scheduler_of(self.allocator, self.tree, states, bigram)
        assert keepable.why_not(scheduler, pools, states) is None
        self.cache = cache.PageCache(scheduler, Ranks())
        self.cache.watch()
        shape = self.cache.units, self.cache.width
        if not memory:
            memory.update(journal=bytearray(Journal.size(*shape)), full={}, window={})
            Journal(memory["journal"], *shape).format()
        self.journal = Journal(memory["journal"], *shape)

    def follow(self):
        self.cache.follow(self.journal.changes())

    def take_over(self):
        self.follow()
        self.cache.adopt(hot := self.journal.hot())
        self.cache.journal = self.journal
        self.spoil(hot)
        self.check_accounts()

    def spoil(self, hot):
        for name, pool in zip(("full", "window"), self.cache.pools, strict=False):
            for slot in self.cache.pools.slots_in(pool.pages_among(hot)).tolist():
                self.memory[name][slot] = "written by the dead engine"

    def check_accounts(self):
        tree, pools = self.tree, self.cache.pools
        counts = [(tree.evictable_size(), tree.protected_size())]
        if self.windowed:
            counts = [(tree.full_evictable_size(), tree.full_protected_size())]
            if versions.before_1_0():
                counts.append((tree.swa_evictable_size(), tree.swa_protected_size()))
            else:
                (name,) = self.allocator.window_pool_names()
                counts.append((tree.window_evictable_size(name), tree.window_protected_size(name)))
            tree.sanity_check()
        for pool, count in zip(pools, counts, strict=True):
            assert pool.allocator.available_size() + sum(count) == pool.allocator.size

    def _contents(self, request, position):
        return hash((request.extra_key, *request.tokens[: position + 1 + self.bigram]))

    def _peer(self, slot):
        return int(self.allocator.full_to_swa_index_mapping[slot])

    def _check(self, request, slots):
        """All that the next token would attend to."""
        for position, slot in enumerate(slots):
            assert self.memory["full"][slot] == self._contents(request, position)
            if self.windowed and position >= len(slots) - WINDOW:
                assert self.memory["window"][self._peer(slot)] == self._contents(request, position)

    def hit(self, request):
        key = RadixKey(request.origin_input_ids[:-1], request.extra_key)
        match = self.tree.match_prefix(MatchPrefixParams(key=key))
        if versions.before_1_0():
            slots = match.device_indices
        else:
            slots = self.tree.path_device_indices(match.last_device_node)
        self._check(request, slots.tolist())
        return match.last_device_node, slots

    def admit(self, request):
        request.node, slots = self.hit(request)
        request.lock = self.tree.inc_lock_ref(request.node).to_dec_params()
        request.req_pool_idx = row = min({*range(ROWS)} - {*self.running})
        request.protected = request.kv_committed_len = len(slots)
        request.slid = 0
        self.table[row, : len(slots)], self.running[row] = slots, request

    def _allocate(self, row, start, end):
        evict_from_tree_cache(self.tree, needed := end - start + self.page)
        if self.allocator.available_size() < needed:
            return None
        if self.page == 1:
            return self.allocator.alloc(end - start)
        starts, ends = torch.tensor([start]), torch.tensor([end])
        last = self.table[row, start - 1 : start].long() if start else torch.tensor([-1])
        if end == start + 1:
            return self.allocator.alloc_decode(ends, ends, last)
        return self.allocator.alloc_extend(starts, starts, ends, ends, last, end - start)

    def step(self, row, token, ends):
        request = self.running[row]
        start, end = request.kv_committed_len, len(request.tokens)
        if (slots := self._allocate(row, start, end)) is None:
            return self._release(request, request.protected)
        self.table[row, start:end], request.kv_committed_len = slots, end
        self.issue(request, start, end)
        with self.cache.results_of([request]):
            request.output_ids.append(token)
            for position, slot in enumerate(slots.tolist(), start):
                self.memory["full"][slot] = self._contents(request, position)
                if self.windowed:
                    self.memory["window"][self._peer(slot)] = self._contents(request, position)
            self._check(request, self.table[row, :end].tolist())
            request.has_ended = ends or end >= LONGEST
            if request.has_ended:
                self.end(request)
        slid, floor = (end - WINDOW - self.page) // self.page * self.page, request.protected
        if self.windowed and not request.has_ended and slid > max(request.slid, floor):
            self.allocator.free_swa(self.table[row, max(request.slid, floor) : slid].long())
            request.slid = slid
        return None

    def issue(self, request, start, end):
        self.cache.step_issued(None)

    def end(self, request):
        self.cache.copy_and_finish(self._finish, request)

    def _finish(self, request):
        end = request.kv_committed_len // self.page * self.page
        slots = self.table[request.req_pool_idx, :end].long()
        key = RadixKey(request.tokens[: end + self.bigram], request.extra_key)
        params = InsertParams(key=key, value=slots, prev_prefix_len=request.protected)
        if versions.before_1_0():
            params.swa_evicted_seqlen = request.slid
        else:
            params.set_evicted_seqlen(ComponentType.SWA, request.slid)
        shared = self.tree.insert(params).prefix_len
        if type(self.tree).__name__ == "RadixCache":
            self.allocator.free(slots[request.protected : shared])
        self._release(request, end)

    def _release(self, request, start):
        row, slid = self.table[request.req_pool_idx].long(), max(start, request.slid)
        if slid > start:
            self.allocator.full_attn_allocator.free(row[start:slid])
        self.allocator.free(row[slid : request.kv_committed_len])
        self.tree.dec_lock_ref(request.node, request.lock)
        del self.running[request.req_pool_idx]


def request_of(tokens, salt):
    request = Request(origin_input_ids=array("q", tokens), output_ids=array("q"), extra_key=salt)
    keys.give_key(request)
    return request


def run(seed, kind, *shape, vocabulary=(1, 2, 2**62 + 1)):
    """Returns the hits of all prompts so far, summed over takeovers: before each, and after."""
    chance, memory, asked = random.Random(seed), {}, []
    active, totals = kind(memory, *shape), np.zeros(2, int)
    active.take_over()

    def hits(engine):
        return [len(engine.hit(request_of(*each))[1]) for each in asked]

    def words(count):  # the largest stands for an image
        return chance.choices(vocabulary, k=count)

    for _ in range(3):
        shadow = kind(memory, *shape)
        for turn in range(60):
            if turn == 10:
                active.cache.release()
            if (
                active.scheduler.get_num_allocatable_reqs(len(active.running)) > 0
                and chance.random() < 0.5
            ):
                tokens, salt = chance.choice([*asked[-8:], ([], None), ([], "salt")])
                tokens = tokens[: chance.randint(0, 40)] + words(chance.randint(2, 20))
                active.admit(request_of(tokens, salt))
                asked.append((tokens, salt))
            for row in [*active.running]:
                active.step(row, *words(1), ends=chance.random() < 0.12)
            if chance.random() < 0.6:
                active.cache.publish()
            if chance.random() < 0.3:
                shadow.follow()
            if turn == 55:  # as in a check, which then finds damage
                shadow.cache.plant_all()
        active.cache.publish()
        before = hits(active)
        shadow.take_over()
        totals += sum(before), sum(map(min, before, hits(active := shadow)))
    return totals


def check_a_parked_tree_spares_the_device():
    """Answers behind one system prompt, which grow at every look."""
    memory, system = {}, [*range(1, 9)]
    active, shadow = (Engine(memory, 1, 2048, False, False) for _ in range(2))
    active.take_over()
    active.admit(request_of([*system, 9], None))
    active.step(0, 5, ends=True)
    for row in range(ROWS):
        active.admit(request_of([*system, 10 + row], None))
    with (
        mock.patch.object(parked, "GROWTH", 24),
        mock.patch.object(versions, "insert", wraps=versions.insert) as inserts,
        mock.patch.object(versions, "path_to", wraps=versions.path_to) as reads,
    ):
        for token in range(50):
            for row in range(ROWS):
                active.step(row, token, ends=False)
            active.cache.publish()
            shadow.follow()
        assert inserts.call_count <= 1 + 3 * ROWS, inserts.call_count
        shadow.take_over()
        assert reads.call_count == 0
    for request in active.running.values():
        assert len(shadow.hit(request_of(request.tokens, None))[1]) >= len(request.tokens) - 6


def check_the_oldest_goes_first(shape, looks):
    """An answer's end is planted rounds later than it came, so after a prompt that followed it."""
    memory, old, new = {}, [*range(1, 10)], [*range(21, 42)]
    active, shadow = (Engine(memory, *shape) for _ in range(2))
    active.take_over()
    for prompt, tokens in ((old, 8), (new, 1)):
        active.admit(request_of(prompt, None))
        for token in range(tokens):
            active.step(0, token, ends=token == tokens - 1)
            active.cache.publish()
            for _ in range(parked.ROUND):
                shadow.follow()
    for _ in range(looks):
        shadow.follow()
    shadow.take_over()
    for engine in (active, shadow):
        engine.tree.evict(EvictParams(num_tokens=1))
    hits = [len(engine.hit(request_of(new, None))[1]) for engine in (active, shadow)]
    assert hits[0] == hits[1] > 0, hits


def check_what_is_being_evicted_stays_the_oldest(shape, looks):
    """The active engine takes an old prefix's last page, or the window's slots of its first."""
    memory, old, new = {}, [*range(1, 30)], [*range(31, 52)]
    active, shadow = (Engine(memory, *shape) for _ in range(2))
    active.take_over()
    for prompt in (old, new):
        active.admit(request_of(prompt, None))
        active.step(0, 5, ends=True)
    slots, pools = active.hit(request_of(old, None))[1], active.cache.pools
    pages, peers = pools.units_at(pools.firsts_in(slots, None).numpy())
    active.cache.publish()
    shadow.follow()
    active.cache._claim(peers[:1] if active.windowed else pages[-1:])
    for _ in range(looks):
        shadow.follow()
    shadow.take_over()
    shadow.tree.evict(EvictParams(num_tokens=1))
    hits = [len(engine.hit(request_of(new, None))[1]) for engine in (active, shadow)]
    assert hits[0] == hits[1] > 0, (shape, hits)


def check_images():
    """1.0 has three ways to tell images apart, and the journal must serve for each."""
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.req_types import MultimodalDataItem, MultimodalInputs
    from sglang.srt.multimodal.modality import Modality
    from sglang.srt.sampling.sampling_params import SamplingParams

    def key_of(image, beside_tokens, page):
        item = MultimodalDataItem(modality=Modality.IMAGE, offsets=[(2, 17)])
        item.set_identity(bytes([image]) * 32)
        pads = [item.pad_values[n % len(item.pad_values)] for n in range(16)]
        request = Req("", "", array("q", [1, 2, *pads, 3]), SamplingParams())
        request.media_prefix_enabled = beside_tokens
        media = MultimodalInputs(mm_items=[item], causal_media_prefix=True)
        request.extend_image_inputs(media, cache_page_size=page)
        assert bool(request.media_prefix_identity.boundaries) == beside_tokens
        assert (request.mm_cache_proof is not None) == bool(page)
        keys.give_key(request)
        tokens = request.origin_input_ids
        planted = keys.radix_key(keys.key_of(request), np.array(tokens), False)
        return RadixKey.from_req(request, tokens), planted

    for way in ((True, 0), (False, 16), (False, 0)):
        (asked, planted), (other, _) = key_of(1, *way), key_of(2, *way)
        assert (planted.match(asked), planted.match(other)) == (19, 2)


@contextmanager
def hooked():
    allocate_without_triton()
    table = [hook for hook in patches.table() if hook.wrapper.__module__ in MODULES]
    (hooks := Hooks("sglang", [], table)).install()
    with (
        runtime_context.get_context().override_server_args(),
        mock.patch.object(plugin, "hooks", lambda: hooks),
        mock.patch.object(cache, "PUBLISH_EVERY", 4),
        mock.patch.multiple(parked, ROUND=2, GROWTH=12, AT_REST=2),
    ):
        yield


def main(seeds):
    with hooked():
        if not versions.before_1_0():
            check_images()
        check_a_parked_tree_spares_the_device()
        for page, windowed, bigram in np.ndindex(2, 2, 2):
            roomy = 4**page, 2048, bool(windowed), bool(bigram)
            for looks in (0, 10):
                check_the_oldest_goes_first(roomy, looks)
                check_what_is_being_evicted_stays_the_oldest(roomy, looks)
            for size in (2048, 192):
                shape = 4**page, size, bool(windowed), bool(bigram)
                before, after = sum(run(seed, Engine, *shape) for seed in range(seeds))
                print(f"page, size, windowed, bigram = {shape}: {after} of {before} hits kept")
                # Of two chains with the same tokens a shadow plants only the older's pages.
                assert after >= (0.85 if windowed else 0.95) * before > 0


if __name__ == "__main__":
    main(int(sys.argv[1]))
