"""The engine core's loop, and what its scheduler does to the block pool."""

import functools
import queue
from contextlib import suppress
from typing import Any

import numpy as np

from shadow_core.in_engine import keeper_link, plugin
from shadow_core.in_engine.choices import Choices
from shadow_core.in_engine.hooks import Original
from shadow_core.in_engine.kept_cache import KeptCache
from shadow_core.in_engine.pace import CONTROL_ALLOWANCE, Pace
from shadow_core.in_engine.parking import Parking
from shadow_plugins.vllm import connectors, kv_events, replicas, standby_tokens, standbys, versions
from shadow_plugins.vllm.cache import BlockCache
from shadow_plugins.vllm.checksums import RankChecksums
from shadow_plugins.vllm.first_steps import FirstSteps

_cache: BlockCache | None = None
_checksums: RankChecksums
_choices: Choices
_connection: connectors.Connection | None = None
_events: kv_events.Publisher
_kept: KeptCache
_first: FirstSteps
_parking: Parking
_standbys: standbys.Waiting
_postponed: list[Any] = []  # messages that came while the engine was parked


def make_core(original: Original, core: Any, *args: Any, **kwargs: Any) -> Any:
    """A core loads its plugins in the middle of its constructor, which then calls this."""
    # Coupled replicas have a subclass, with its own forms of these methods.
    plugin.hooks().attach(core, run_loop, core)
    plugin.hooks().attach(core, handle_request, core)
    return keeper_link.guarded(original, core, *args, **kwargs)


def run_loop(core: Any, original: Original) -> None:
    global _cache, _checksums, _choices, _connection, _events, _kept, _first, _parking, _standbys
    from vllm.v1.engine import EngineCoreRequestType

    link = keeper_link.connect()
    with link.guard():
        replica = replicas.index_of(core.vllm_config)
        _events = kv_events.Publisher(link, core, replica)
        _cache, _first = BlockCache(core, _events.report_holdings), FirstSteps(core)
        _choices, _standbys = Choices(link, replica), standbys.Waiting(core, _cache)
        pace = Pace(link.heartbeat, on_gpu=core.vllm_config.device_config.device_type == "cuda")
        _kept = KeptCache(link, _cache, _checksums := RankChecksums(core), pace, replica)
        link.heartbeat.is_coupled = replicas.are_coupled(core.vllm_config)
        plugin.hooks().attach(core.scheduler.kv_cache_manager.coordinator, find_hit)
        if _cache.is_recurrent:
            plugin.hooks().attach(core.scheduler.kv_cache_manager.block_pool, remove_hashes)
        if link.kv == "shared" and core.scheduler.kv_cache_config.kv_cache_groups:
            link.before_parking(_check_journal_hooks)
        wakeup = (EngineCoreRequestType.WAKEUP, None)
        wake = functools.partial(core.input_queue.put_nowait, wakeup)
        _parking = Parking(link, _kept, pace, wake, functools.partial(_attend_parked, core))
        if core.scheduler.connector is not None:
            _connection = connectors.Connection(core, _cache, _events.report_offloaded)
            _connection.take_orders(link, _parking.dispatch)
        original()


def _check_journal_hooks() -> None:
    """By now the keeper's requests have taken blocks, and the cache has been reset."""
    assert _cache is not None
    require = plugin.hooks().require_fired
    require(get_new_blocks)
    if _cache.is_caching:
        require(reset)
    if _cache.prefixes.is_possible:
        require(find_hit)
    if _cache.had_hashes:
        require(insert_hash)


def choose_grammar_backend(original: Original, manager: Any, request: Any) -> None:
    """Backends differ in what they allow, so a successor must choose as the first engine did."""
    if request.use_structured_output and versions.is_choosing_grammar_backend(manager):
        wanted = request.sampling_params.structured_outputs
        if wanted._backend_was_auto:
            is_known = standbys.is_standby(request)  # the active engine has used a grammar
            wanted._backend = _choices.first("grammar backend", wanted._backend, is_known)
    original(manager, request)


def _attend_parked(core: Any, seconds: float) -> None:
    with suppress(queue.Empty):
        kind, message = core.input_queue.get(timeout=seconds)
        if kind.name != "WAKEUP" and not _standbys.take(_postpone, kind, message):
            _postpone(kind, message)


def _postpone(*message: Any) -> None:
    _postponed.append(message)


def handle_request(core: Any, original: Original, kind: Any, request: Any) -> None:
    is_control = False
    if not _standbys.take(original, kind, request):
        if is_control := kind.name == "UTILITY":
            _parking.pace.allow(CONTROL_ALLOWANCE)
        original(kind, request)
    # With requests running, only a finished step is progress.
    if _parking.turn(progressed=is_control or not core.scheduler.running):
        _first.begin()
        if _connection:
            _connection.promoted()
        while _postponed:
            original(*_postponed.pop(0))
    if _connection:
        _connection.turn()
    _events.flush()


def find_hit(original: Original, *args: Any) -> Any:
    assert _cache is not None
    while True:  # without its damaged blocks, a hit may rest on others that are still unchecked
        hit, groups = _cache.prefixes.find(original, *args)
        ids = (block.block_id for group in groups for block in group)
        if _kept.is_checked or _kept.vouch(np.fromiter(ids, np.intp)):
            return hit


def schedule(original: Original, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    if _cache is None:
        return original(scheduler, *args, **kwargs)
    with _first.scheduling():
        output = original(scheduler, *args, **kwargs)
    tokens = output.total_num_scheduled_tokens
    _cache.step(issued=tokens > 0, finished=False)
    _checksums.send_with(output)
    if tokens:
        context = sum(request.num_computed_tokens for request in scheduler.running)
        may_transfer = _connection and tokens > len(output.num_scheduled_tokens)
        is_usual = not (output.scheduled_encoder_inputs or may_transfer)
        _parking.pace.step_issued(tokens, context, is_usual)
    return output


def finish_step(original: Original, scheduler: Any, output: Any, made: Any, *args: Any) -> Any:
    result = original(scheduler, output, made, *args)
    if _cache is not None:
        connectors.note_load_errors(_cache, made)
        tokens = output.total_num_scheduled_tokens
        _cache.mark_resume_points(output.finished_req_ids)
        _events.flush()
        _cache.step(issued=False, finished=tokens > 0)
        if tokens:
            _parking.step_finished()
            if _first.step_finished():
                _cache.prefixes.let_go_of_all()
                standby_tokens.forget_all()
    return result


def get_new_blocks(original: Original, *args: Any, **kwargs: Any) -> Any:
    blocks = original(*args, **kwargs)
    if _cache is not None:
        _cache.claim(blocks)
    return blocks


def insert_hash(original: Original, pool: Any, key: bytes, block: Any, num_tokens: Any) -> None:
    original(pool, key, block, num_tokens)
    if _cache is not None:
        _cache.stage(key, block, num_tokens)


def remove_hashes(original: Original, block: Any) -> Any:
    """vLLM takes a hash back from a block that it is about to write another state in."""
    if (removed := original(block)) and _cache is not None:
        _cache.claim([block])
    return removed


def reset(original: Original, pool: Any) -> Any:
    if (done := original(pool)) and _cache is not None:
        _cache.forget()
    return done
