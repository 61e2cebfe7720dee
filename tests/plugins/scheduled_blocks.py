"""Runs vLLM's own scheduler with no model, and checks the journal at each step.

An engine's Python runs this, with the tiny model's folder. The device is a dictionary that says
which tokens each block stands for.
"""

import functools
import itertools
import random
import sys
from collections import deque
from types import SimpleNamespace

import numpy as np
import torch
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from shadow_core.journal.rows import Journal
from shadow_plugins.vllm import keepable
from shadow_plugins.vllm import scheduler as hooks
from shadow_plugins.vllm.cache import BlockCache

BLOCK, WINDOW, STEPS = 16, 24, 400
# Each group's kind and block size, and the tokens between two hashes.
LAYOUTS = {
    "dense": ([("full", BLOCK)], BLOCK),
    "context on two ranks": ([("halved full", BLOCK)], BLOCK),
    "recurrent": ([("full", BLOCK), ("state", BLOCK), ("state", BLOCK)], BLOCK),
    "hits within a block": ([("full", BLOCK), ("state", BLOCK)], 4),
    "saved in mid-step": ([("full", BLOCK), ("saving state", BLOCK)], BLOCK),
    "saved within a block": ([("full", BLOCK), ("saving state", BLOCK)], 4),
    "sliding": ([("full", BLOCK), ("window", BLOCK)], BLOCK),
    "mixed": ([("full", BLOCK), ("window", 4)], 4),
    "mixed the other way": ([("full", 4), ("window", BLOCK)], 4),
}


def group(name, kind, size):
    # From 0.32, some GPU kernels also save a state from the middle of a step.
    can_save = kind == "saving state" and hasattr(
        managers.MambaManager, "_needs_internal_checkpoint"
    )
    saving = (
        {"num_prefill_checkpoint_blocks": 1, "prefill_checkpoint_alignment": 1} if can_save else {}
    )
    size //= 1 + kind.startswith("halved")
    kind = kind.split()[-1]
    heads = {"block_size": size, "num_kv_heads": 1, "head_size": 8, "dtype": torch.float32}
    state = {"block_size": size, "shapes": ((8,),), "dtypes": (torch.float32,)}
    if hasattr(kv, "ManagerConfig"):
        manager, params = {
            "full": (managers.FullAttentionManager, {}),
            "window": (managers.SlidingWindowManager, {"sliding_window": WINDOW}),
            "state": (managers.MambaManager, {"enable_prefix_caching": True, **saving}),
        }[kind]
        spec = kv.MambaSpec(**state) if kind == "state" else kv.AttentionSpec(**heads)
        config = kv.ManagerConfig(manager, manager.Params(**params))
        return kv.KVCacheGroup({name: spec}, config, size, dcp_sharded=spec.dcp_sharded)
    specs = {
        "full": kv.FullAttentionSpec(**heads),
        "window": kv.SlidingWindowSpec(**heads, sliding_window=WINDOW),
        "state": kv.MambaSpec(**state, mamba_cache_mode="align", **saving),
    }
    return kv.KVCacheGroupSpec([name], specs[kind])


class Engine:
    def __init__(self, config, layout, unit, blocks, is_ahead):
        groups = [group(f"layer{n}", *described) for n, described in enumerate(layout)]
        cache = kv.KVCacheConfig(num_blocks=blocks, kv_cache_tensors=[], kv_cache_groups=groups)
        cache.prefix_cache_retention_interval = 0
        config.cache_config.num_gpu_blocks = blocks
        config.parallel_config.decode_context_parallel_size = 1 + ("halved" in layout[0][0])
        config.scheduler_config.async_scheduling = is_ahead
        self.scheduler = (AsyncScheduler if is_ahead else Scheduler)(
            vllm_config=config,
            kv_cache_config=cache,
            structured_output_manager=StructuredOutputManager(config),
            block_size=BLOCK,
            hash_block_size=unit,
        )
        self.manager = self.scheduler.kv_cache_manager
        self.pool = self.manager.block_pool
        self.cache = BlockCache(SimpleNamespace(scheduler=self.scheduler, vllm_config=config))

    def promote(self, journal):
        hooks._cache, self.cache.journal = self.cache, journal
        pool = self.pool
        pool.get_new_blocks = functools.partial(hooks.get_new_blocks, pool.get_new_blocks)
        insert = functools.partial(hooks.insert_hash, type(pool)._insert_block_hash, pool)
        pool._insert_block_hash = insert
        if self.cache.is_recurrent:
            remove = functools.partial(hooks.remove_hashes, pool._remove_cached_block_hashes)
            pool._remove_cached_block_hashes = remove


def writes_of(step, engine, layout):
    """Each block that the step writes, and the request and position that it then stands for."""
    for id, count in step.num_scheduled_tokens.items():
        request = engine.scheduler.requests[id]
        end = request.num_computed_tokens
        for (kind, size), blocks in zip(layout, engine.manager.get_block_ids(id), strict=True):
            last = (end - 1) // size
            for place in range(last if "state" in kind else (end - count) // size, last + 1):
                yield blocks[place], (request, min((place + 1) * size, end))
        for manager in engine.manager.coordinator.single_type_managers:
            if saved := getattr(manager, "_checkpoints", {}).get(id):
                yield manager.req_to_blocks[id][saved[1]].block_id, (request, saved[0])


def output_of(ids, tokens):
    fields = {"req_ids": ids, "sampled_token_ids": tokens}
    if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:
        fields["req_id_to_index"] = {id: n for n, id in enumerate(ids)}
    return ModelRunnerOutput(**fields)


def run(config, layout, unit, blocks, is_ahead):
    active, shadow = (Engine(config, layout, unit, blocks, is_ahead) for _ in range(2))
    config.cache_config.prefix_match_unit = unit
    if reason := keepable.why_not(config, active.scheduler.kv_cache_config.kv_cache_groups):
        assert (layout, unit) == LAYOUTS["saved within a block"], reason
        return
    memory = bytearray(Journal.size(blocks, BlockCache.width))
    journal, followed = (Journal(memory, blocks, BlockCache.width) for _ in range(2))
    journal.format()
    active.promote(journal)
    scheduler, chance, device, in_flight = active.scheduler, random.Random(0), {}, deque()
    hasher, prompts = kv_cache_utils.get_request_block_hasher(unit, sha256), [[]]

    def check():
        shadow.cache.follow(followed.changes())
        written = {block for *_, writes in in_flight for block in writes}
        assert written <= {*followed.hot().tolist()}, "a block is written but not claimed"
        for block in shadow.pool.blocks:
            if block.block_hash is not None:
                request, end = device[block.block_id]
                assert end == block.block_hash_num_tokens
                assert block.block_hash.startswith(request.block_hashes[end // unit - 1])

    for number in range(STEPS):
        if len(scheduler.requests) < 4:
            prompt = chance.choice(prompts)[: chance.randrange(90)]
            prompts.append(prompt := prompt + chance.choices(range(9), k=chance.randrange(1, 50)))
            params = SamplingParams(max_tokens=chance.randrange(1, 90), ignore_eos=True)
            scheduler.add_request(Request(str(number), prompt, params, None, block_hasher=hasher))
        step = scheduler.schedule()
        active.cache.step(issued=step.total_num_scheduled_tokens > 0, finished=False)
        writes = {copy.dst_block_id: None for copy in step.kv_cache_block_copies or ()}
        writes |= writes_of(step, active, layout)
        ids = [*step.num_scheduled_tokens]
        tokens = [[] if scheduler.requests[id].is_prefill_chunk else [number] for id in ids]
        in_flight.append((step, output_of(ids, tokens), writes))
        check()
        if len(in_flight) > is_ahead:
            step, output, writes = in_flight.popleft()
            device |= writes
            scheduler.update_from_output(step, output)
            active.cache.mark_resume_points(step.finished_req_ids)
            active.cache.step(issued=False, finished=step.total_num_scheduled_tokens > 0)
            check()
        for request in scheduler.running * (blocks > 1000):
            # A client is a few tokens behind.
            if (seen := request.num_tokens - 3) > request.num_prompt_tokens + BLOCK:
                find = shadow.manager.coordinator.find_longest_cache_hit
                assert find(request.block_hashes, seen)[1] >= seen // BLOCK * BLOCK, "no point"
    take_over(shadow, scheduler.running)


def take_over(shadow, standbys):
    """Each hit is held, and is checked whole before it is used, even after one that is damaged."""
    find = shadow.manager.coordinator.find_longest_cache_hit
    unchecked = {block.block_id for block in shadow.pool.blocks if block.block_hash}
    damaged = {id for id in unchecked if id % 3 == 0}

    def used_by(request, find):
        groups = find(request.block_hashes, request.num_tokens - 1)[0]
        return {block.block_id for group in groups for block in group if not block.is_null}

    def vouch(units):
        shadow.cache.drop(found := np.array([*damaged & unchecked & {*units}], np.intp))
        unchecked.difference_update(units)
        return not len(found)

    for request in standbys:
        shadow.cache.prefixes.hold(request)
    needed = {id for request in standbys for id in used_by(request, find)}
    assert {*shadow.cache.urgent()} == needed
    assert {block.block_id for block in shadow.pool.blocks if block.ref_cnt} == needed
    for request in standbys:
        asked = request.block_hashes, request.num_tokens - 1
        assert shadow.cache.prefixes.find(find, *asked)[0][1] == find(*asked)[1]
    if len(shadow.manager.coordinator.single_type_managers) == 1:
        vouch(shadow.cache.urgent())  # as a takeover does, so a hit leaves out what is held
    hooks._cache, hooks._kept = shadow.cache, SimpleNamespace(is_checked=False, vouch=vouch)
    for request in standbys:
        assert not used_by(request, functools.partial(hooks.find_hit, find)) & (unchecked | damaged)
    shadow.cache.release()
    assert shadow.pool.get_num_free_blocks() == len(shadow.pool.blocks) - 1


def main(model):
    limits = {"max_model_len": 512, "max_num_batched_tokens": 56, "max_num_seqs": 8}
    config = EngineArgs(model, enforce_eager=True, **limits).create_engine_config()
    config.cache_config.block_size, config.cache_config.mamba_cache_mode = BLOCK, "align"
    kv_cache_utils.init_none_hash(sha256)
    for name, blocks, is_ahead in itertools.product(LAYOUTS, (64, 2000), (False, True)):
        print(name, blocks, is_ahead, flush=True)
        run(config, *LAYOUTS[name], blocks, is_ahead)


if __name__ == "__main__":
    main(sys.argv[1])
