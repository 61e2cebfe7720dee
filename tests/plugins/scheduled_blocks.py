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
import vllm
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
from shadow_plugins.vllm import keepable, resume
from shadow_plugins.vllm import scheduler as hooks
from shadow_plugins.vllm.cache import BlockCache
from shadow_plugins.vllm.first_steps import FirstSteps

BLOCK, WINDOW, CHUNK, DRAFTS, STEPS = 16, 24, 48, 3, 400
# Each group's kind and block size, and the tokens between two hashes.
LAYOUTS = {
    "dense": ([("full", BLOCK)], BLOCK),
    "context on two ranks": ([("halved full", BLOCK)], BLOCK),
    "recurrent": ([("full", BLOCK), ("state", BLOCK), ("state", BLOCK)], BLOCK),
    "hits within a block": ([("full", BLOCK), ("state", BLOCK)], 4),
    "saved in mid-step": ([("full", BLOCK), ("saving state", BLOCK)], BLOCK),
    "saved within a block": ([("full", BLOCK), ("saving state", BLOCK)], 4),
    "sliding": ([("full", BLOCK), ("window", BLOCK)], BLOCK),
    "chunked": ([("full", BLOCK), ("chunk", BLOCK)], BLOCK),
    "mixed": ([("full", BLOCK), ("window", 4)], 4),
    "mixed the other way": ([("full", 4), ("window", BLOCK)], 4),
    "compressed": ([("full", BLOCK), ("window", 8), ("latent window", 2)], 2),
}
WITH_A_DRAFTER = (
    "dense",
    "recurrent",
    "hits within a block",
    "saved in mid-step",
    "sliding",
    "mixed",
    "compressed",
)


def group(name, kind, size, drafts):
    # From 0.32, some GPU kernels also save a state from the middle of a step.
    can_save = kind == "saving state" and hasattr(
        managers.MambaManager, "_needs_internal_checkpoint"
    )
    saving = {"num_speculative_blocks": drafts}
    if can_save:
        saving |= {"num_prefill_checkpoint_blocks": 1, "prefill_checkpoint_alignment": 1}
    size //= 1 + kind.startswith("halved")
    is_latent, kind = kind.startswith("latent"), kind.split()[-1]
    window = 2 * size if is_latent else WINDOW  # a compressor's is far shorter than a full block
    heads = {"block_size": size, "num_kv_heads": 1, "head_size": 8, "dtype": torch.float32}
    state = {"block_size": size, "shapes": ((8,),), "dtypes": (torch.float32,)}
    if hasattr(kv, "ManagerConfig"):
        manager, params = {
            "full": (managers.FullAttentionManager, {}),
            "window": (managers.SlidingWindowManager, {"sliding_window": window}),
            "chunk": (managers.ChunkedLocalAttentionManager, {"attention_chunk_size": CHUNK}),
            "state": (managers.MambaManager, {"enable_prefix_caching": True, **saving}),
        }[kind]
        spec = kv.MambaSpec(**state) if kind == "state" else kv.AttentionSpec(**heads)
        config = kv.ManagerConfig(manager, manager.Params(**params))
        return kv.KVCacheGroup({name: spec}, config, size, dcp_sharded=spec.dcp_sharded)
    windowed = kv.SlidingWindowMLASpec if is_latent else kv.SlidingWindowSpec
    specs = {
        "full": kv.FullAttentionSpec(**heads),
        "window": windowed(**heads, sliding_window=window),
        "chunk": kv.ChunkedLocalAttentionSpec(**heads, attention_chunk_size=CHUNK),
        "state": kv.MambaSpec(**state, mamba_cache_mode="align", **saving),
    }
    return kv.KVCacheGroupSpec([name], specs[kind])


class Engine:
    def __init__(self, config, layout, unit, blocks, is_ahead):
        self.drafts = DRAFTS if config.speculative_config else 0
        groups = [group(f"layer{n}", *each, self.drafts) for n, each in enumerate(layout)]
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


class Runner:
    """What vLLM's model runner does with a step. It may be ahead of what the scheduler knows."""

    def __init__(self, engine, layout, chance):
        self._engine, self._layout, self._chance = engine, layout, chance
        self._computed, self._tables = {}, {}

    def run(self, step):
        """How many tokens each request gains, and what each block that is written stands for."""
        self._hear_of_blocks(step)
        gains, writes = {}, {copy.dst_block_id: None for copy in step.kv_cache_block_copies or ()}
        for id, count in step.num_scheduled_tokens.items():
            request, start = self._engine.scheduler.requests[id], self._computed[id]
            drafts = len(step.scheduled_spec_decode_tokens.get(id, ()))
            accepted = self._chance.randint(0, drafts)
            gains[id] = 0 if request.is_prefill_chunk else 1 + accepted
            end = self._computed[id] = start + count - drafts + accepted
            for (kind, size), blocks in zip(self._layout, self._tables[id], strict=True):
                last = (start + count - 1) // size
                if "state" not in kind:
                    for place in range(start // size, last + 1):
                        writes[blocks[place]] = request, min((place + 1) * size, end)
                    continue
                for n in range(drafts + 1):  # the state after each token of the draft
                    writes[blocks[last + n]] = request, end - accepted + n
                if (boundary := end // size * size) >= end - accepted:
                    writes[blocks[boundary // size - 1]] = request, boundary
            for manager in self._engine.manager.coordinator.single_type_managers:
                if saved := getattr(manager, "_checkpoints", {}).get(id):
                    writes[manager.req_to_blocks[id][saved[1]].block_id] = request, saved[0]
        return gains, writes

    def _hear_of_blocks(self, step):
        """A runner is not told when the scheduler frees a block behind a request."""
        for id, count in step.num_scheduled_tokens.items():
            request = self._engine.scheduler.requests[id]
            if not request.num_in_flight_tokens - count or id not in self._tables:
                self._computed[id] = request.num_computed_tokens - count
            now = self._engine.manager.get_block_ids(id)
            self._tables[id] = [
                [new or old for new, old in zip(blocks, [*before, *blocks], strict=False)]
                for blocks, before in zip(now, self._tables.get(id, now), strict=True)
            ]
        for id in step.preempted_req_ids or ():
            self._tables.pop(id, None)


def output_of(ids, tokens):
    fields = {"req_ids": ids, "sampled_token_ids": tokens}
    if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:
        fields["req_id_to_index"] = {id: n for n, id in enumerate(ids)}
    return ModelRunnerOutput(**fields)


def run(config, layout, unit, blocks, is_ahead):
    active, shadow = (Engine(config, layout, unit, blocks, is_ahead) for _ in range(2))
    config.cache_config.prefix_match_unit = unit
    if reason := keepable.why_not(config, active.scheduler.kv_cache_config.kv_cache_groups):
        is_old = active.drafts and vllm.__version__.startswith("0.26")
        assert is_old or (layout, unit) == LAYOUTS["saved within a block"], reason
        return
    memory = bytearray(Journal.size(blocks, BlockCache.width))
    journal, followed = (Journal(memory, blocks, BlockCache.width) for _ in range(2))
    journal.format()
    active.promote(journal)
    scheduler, chance, device, in_flight = active.scheduler, random.Random(0), {}, deque()
    hasher, prompts = kv_cache_utils.get_request_block_hasher(unit, sha256), [[]]
    runner = Runner(active, layout, chance)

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
        gains, writes = runner.run(step)
        in_flight.append(
            (step, output_of([*gains], [[number] * n for n in gains.values()]), writes)
        )
        check()
        if len(in_flight) > is_ahead:
            step, output, writes = in_flight.popleft()
            device |= writes
            scheduler.update_from_output(step, output)
            active.cache.mark_resume_points(step.finished_req_ids)
            active.cache.step(issued=False, finished=step.total_num_scheduled_tokens > 0)
            check()
        for request in scheduler.running * (not is_ahead):
            if not request.is_prefill_chunk:
                request.spec_token_ids = [0] * chance.randint(0, active.drafts)
        # In step, vLLM frees a state or short window that drafts have passed before it caches it.
        is_brief = active.cache.is_recurrent or layout == LAYOUTS["compressed"][0]
        has_points = is_ahead or not (active.drafts and is_brief)
        lost = BLOCK * bool(active.drafts)  # with a drafter, a hit gives up its last block
        # With a drafter and two block sizes, vLLM finds no hit that is shorter than a window.
        too_short = 3 * lost if len({size for _, size in layout}) > 1 else 0
        for request in scheduler.running * (blocks > 1000 and has_points):
            # A client is a few tokens behind.
            seen = request.num_tokens - 3 - 2 * active.drafts
            if seen > max(request.num_prompt_tokens + BLOCK + lost, too_short):
                found = shadow.manager.coordinator.find_longest_cache_hit(
                    request.block_hashes, seen
                )
                assert found[1] >= seen // BLOCK * BLOCK - lost, f"no point at {seen}"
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
    assert needed <= (urgent := {*shadow.cache.urgent()})
    assert len(urgent - needed) <= len(standbys) * bool(shadow.drafts)  # what a hit gives up
    assert {block.block_id for block in shadow.pool.blocks if block.ref_cnt} == urgent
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


def order_of_first_steps(config):
    """A long prompt that came first would take several steps, and keep the answers waiting."""
    scheduler = Engine(config, *LAYOUTS["dense"], 64, is_ahead=False).scheduler
    core = {"vllm_config": config, "batch_queue_size": 1, "check_for_draft_tokens": False}
    first, steps = FirstSteps(SimpleNamespace(scheduler=scheduler, **core)), []
    hasher = kv_cache_utils.get_request_block_hasher(BLOCK, sha256)
    for name, length in ("long", 300), ("a", 5), ("short", 7), ("b", 5):
        params = SamplingParams(max_tokens=9, extra_args={resume.TOKENS: [1] * (length == 5)})
        scheduler.add_request(Request(name, [length] * length, params, None, block_hasher=hasher))
    first.begin()
    for _ in range(2):
        with first.scheduling():
            steps.append((step := scheduler.schedule()).num_scheduled_tokens)
        tokens = [[] if name == "long" else [1] for name in steps[-1]]
        scheduler.update_from_output(step, output_of([*steps[-1]], tokens))
    assert steps == [{"short": 7}, {"short": 1, "a": 5, "b": 5, "long": 45}]


def main(model):
    limits = {"max_model_len": 512, "max_num_batched_tokens": 56, "max_num_seqs": 8}
    kv_cache_utils.init_none_hash(sha256)
    for names, drafter in (LAYOUTS, None), (WITH_A_DRAFTER, {"method": "ngram"}):
        drafter = drafter and drafter | {"num_speculative_tokens": DRAFTS}
        args = EngineArgs(model, enforce_eager=True, speculative_config=drafter, **limits)
        config = args.create_engine_config()
        config.cache_config.block_size, config.cache_config.mamba_cache_mode = BLOCK, "align"
        if drafter:
            config.speculative_config.method = "mtp"  # which needs no weights here
        else:
            order_of_first_steps(config)
        for name, blocks, is_ahead in itertools.product(names, (64, 2000), (False, True)):
            print(name, blocks, is_ahead, drafter, flush=True)
            run(config, *LAYOUTS[name], blocks, is_ahead)


if __name__ == "__main__":
    main(sys.argv[1])
