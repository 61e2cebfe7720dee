"""Run by SGLang 0.5's Python: `sglang_pages`, for a model with recurrent state.

A state is a hash of the tokens that it has seen, and lies in SGLang's real pool.
"""

import functools
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.mem_cache import registry
from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import EvictParams, InsertParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.memory_pool import HybridReqToTokenPool, MHATokenToKVPool
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_cache.components import mamba_component

from shadow_plugins.sglang import checkpoints
from tests.plugins import sglang_pages
from tests.plugins.sglang_pages import LONGEST, ROWS, Context

EVERY = 4
DECODING = SimpleNamespace(is_decode=lambda: True, is_none=lambda: True)


class Engine(sglang_pages.Engine):
    def __init__(self, memory, size, states):
        super().__init__(memory, 1, (size, states), False, False)
        self.pool = self.tree.req_to_token_pool.mamba_pool
        self.slots = self.tree.req_to_token_pool.mamba_allocator
        self.states = self.pool.mamba_cache.temporal
        self.states.set_(memory.setdefault("states", self.states.clone()))

    def parts(self, page, sizes, *_):
        size, states = sizes
        ones = [
            "tp_world_size",
            "intermediate_size",
            "n_groups",
            "num_heads",
            "head_dim",
            "state_size",
        ]
        shape = Mamba2StateShape.create(**dict.fromkeys(ones, 1), conv_kernel=2)
        table = HybridReqToTokenPool(
            size=ROWS,
            mamba_size=states,
            mamba_spec_state_size=ROWS,
            max_context_len=2 * LONGEST,
            device="cpu",
            enable_memory_saver=False,
            cache_params=Mamba2CacheParams(shape=shape, layers=[0]),
            mamba_layer_ids=[0],
            enable_mamba_extra_buffer=False,
        )
        pool = MHATokenToKVPool(size, 1, torch.float32, 1, 2, 1, "cpu", False)
        allocator = TokenToKVPoolAllocator(size, torch.float32, "cpu", pool, False)
        params = CacheInitParams(False, table, allocator, 1)
        context = Context(params=params, server_args=Context(), is_hybrid_ssm=True)
        context.model_config = Context()
        return allocator, registry.default_radix_cache_factory(context), [pool], [table.mamba_pool]

    def spoil(self, hot):
        super().spoil(hot)
        self.states[0, self.cache.pools.states.pages_among(hot)] = -1

    def check_accounts(self):
        tree = self.tree
        tree.sanity_check()
        pages = tree.full_evictable_size() + tree.full_protected_size()
        assert self.running or self.allocator.available_size() + pages == self.allocator.size
        states = tree.mamba_evictable_size() + tree.mamba_protected_size() + len(self.running)
        assert self.slots.available_size() + states == self.slots.size

    def _state_of(self, request, length):
        return self._contents(request, length - 1) % 2**24

    def hit(self, request):
        node, slots = super().hit(request)
        if len(slots):
            component = mamba_component.ComponentType.MAMBA
            state = self.tree.tree_core.get_component_device_value(node, component)
            assert self.states[0, state].item() == self._state_of(request, len(slots))
        return node, slots

    def _new_state(self):
        if (slot := self.slots.alloc(1)) is None:
            self.tree.evict(EvictParams(mamba_num=1))
            slot = self.slots.alloc(1)
        return slot[0]

    def admit(self, request):
        super().admit(request)
        request.mamba_pool_idx = self._new_state()
        self.check_accounts()

    def issue(self, request, start, end):
        self.states[0, request.mamba_pool_idx] = self._state_of(request, end)
        batch = SimpleNamespace(reqs=[request], seq_lens_cpu=torch.tensor([end]))
        batch.forward_mode = batch.spec_algorithm = DECODING
        self.cache.step_issued(batch)

    def end(self, request):
        end = request.kv_committed_len
        slots = self.table[request.req_pool_idx, :end].long()
        params = InsertParams(RadixKey(request.tokens[:end], request.extra_key), slots)
        params.prev_prefix_len, params.mamba_value = request.protected, request.mamba_pool_idx[None]
        result = self.tree.insert(params)
        self.cache.copy_inserted(mock.Mock(), request, insert_params=params, insert_result=result)
        if not result.mamba_exist:
            request.mamba_pool_idx = None
        self._release(request, end)

    def _release(self, request, start):
        request.has_ended = True
        if request.mamba_pool_idx is not None:
            self.slots.free(request.mamba_pool_idx[None])
        super()._release(request, start)


if __name__ == "__main__":
    options = Context(mamba_cache_chunk_size=EVERY)
    with (
        sglang_pages.hooked(),
        mock.patch.object(checkpoints, "EVERY", EVERY),
        mock.patch.object(mamba_component, "get_server_args", lambda: options),
    ):
        # With few tokens many chains have the same, and a shadow plants only the older's pages.
        for vocabulary, share in ((range(1, 1000), 0.95), ((1, 2, 3), 0.8)):
            for shape in ((2048, 200), (192, 200), (2048, 24), (2048, 4 * ROWS)):
                run = functools.partial(sglang_pages.run, vocabulary=vocabulary)
                before, after = sum(run(seed, Engine, *shape) for seed in range(int(sys.argv[1])))
                print(f"{vocabulary=}, pages and states {shape}: {after} of {before} hits kept")
                assert after >= share * before > 0
