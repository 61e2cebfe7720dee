"""The scheduler's loop, on every rank."""

import threading
from typing import Any

from shadow_core.base.errors import ShadowError
from shadow_core.in_engine import hub, keeper_link, metrics
from shadow_core.in_engine.hooks import Original
from shadow_core.in_engine.kept_cache import KeptCache
from shadow_core.in_engine.pace import CONTROL_ALLOWANCE, Pace
from shadow_core.in_engine.parking import Parking
from shadow_core.protocol.engine import Connect, OpenHostTier
from shadow_plugins.sglang import (
    gathering,
    keepable,
    keys,
    kv_events,
    ranks,
    replicas,
    resume,
    transfers,
    versions,
    worker,
)
from shadow_plugins.sglang.cache import PageCache
from shadow_plugins.sglang.hierarchy import Hierarchy
from shadow_plugins.sglang.lockstep import AllCaches, AllChecksums, Notice
from shadow_plugins.sglang.meetings import Meetings
from shadow_plugins.sglang.pools import PoolChecksums

PEER_ALLOWANCE = 10.0

_cache: PageCache
_sums: PoolChecksums
_all_caches: AllCaches
_all_sums: AllChecksums
_ranks: ranks.Ranks  # of this replica
_coupling: replicas.Coupling | None = None
_hierarchy: Hierarchy | None = None
_own_prompts: transfers.OwnPrompts | None = None
# The leader's:
_parking: Parking | None = None
_meetings: Meetings
_events: kv_events.Publisher | None = None
_ordered = threading.Event()  # the keeper has given an order
_announced = 0  # the last `PageCache.taken` that was in a notice

_meeting_is_due = False


def start(original: Original, *args: Any, **kwargs: Any) -> None:
    with keeper_link.connect().guard(), hub.downloads():
        original(*args, **kwargs)


def run_loop(original: Original, scheduler: Any) -> None:
    global _cache, _sums, _all_caches, _all_sums, _ranks, _coupling, _parking, _meetings, _events
    global _hierarchy, _own_prompts
    from sglang.srt.managers.io_struct import FreezeGCReq

    link = keeper_link.connect()
    with link.guard():
        place = worker.place
        _ranks = ranks.in_rows_of(place.stages * place.width)
        if _ranks is not ranks.connect():
            _coupling, link.heartbeat.is_coupled = replicas.Coupling(_ranks.count), True
        if not worker.rank.kv.size:
            kind = type(scheduler.token_to_kv_pool_allocator.get_kvcache()).__name__
            raise ShadowError(f"a model whose cache is a {kind} cannot have a shadow")
        if versions.role_of(scheduler):
            _own_prompts = transfers.prepare(scheduler)
        reason = keepable.why_not(scheduler, worker.pools, worker.states, place.stages)
        worker.rank.defer_kv(reason)
        if link.kv == "shared":
            worker.rank.agree("KV layout", reason or worker.layout(scheduler))
        link.before_parking(metrics.forget)
        resume.overlapped = versions.before_1_0() and scheduler.enable_overlap
        keys.shows_keys = bool(versions.events_option(scheduler)) and not versions.before_1_0()
        # This reaches the detokeniser, which runs no code of ours and would stall a takeover.
        scheduler.handle_freeze_gc(FreezeGCReq())
        _cache = PageCache(scheduler, ranks.in_rows_of(place.width))
        if is_kept := link.kv == "shared" and reason is None:
            _cache.watch()
            link.before_parking(_cache.check_hooks)
        _sums = PoolChecksums(worker.watch_kv(_cache.pools) if is_kept else [])
        _events = kv_events.Publisher(link, scheduler, place.replica) if _ranks.is_leader else None
        _all_caches = AllCaches(_ranks, _cache, _events)
        _all_sums = AllChecksums(_ranks, _sums, _cache)
        if tier := worker.rank.host_tier:
            _hierarchy = Hierarchy(scheduler.tree_cache, tier, _ranks)
        register = _ranks.offer(transfers.connect)
        if _ranks.is_leader:
            pace = Pace(link.heartbeat, worker.rank.on_gpu)
            kept = KeptCache(link, _all_caches, _all_sums, pace, worker.rank.replica)
            _parking = Parking(link, kept, pace, _ordered.set, _await_order)
            _meetings = Meetings(_parking, _cache, _coupling, place.stages)
            link.before_parking(_meetings.has_parked_for_good)
            if _hierarchy:
                link.offer(OpenHostTier, _hierarchy.open, _parking.dispatch)
            if versions.role_of(scheduler):
                link.offer(Connect, lambda _: register()[0], _parking.dispatch)
            link.on_tick = lambda: None  # the loop turns at least once a second by itself
        else:
            link.before_parking(keeper_link.get_ready)
        original(scheduler)


def _await_order(seconds: float) -> None:
    _ordered.wait(seconds)
    _ordered.clear()
    _ranks.keep_waiting()


def share_requests(original: Original, receiver: Any, requests: Any, *args: Any) -> Any:
    """Publishing comes first, so that no rank has gone on to reuse what is published."""
    global _announced
    if _parking and _events:
        _cache.publish()
        _events.catch_up()
        is_due, has_taken = _meetings.is_due(), _cache.taken != _announced
        is_due |= _hierarchy is not None and _hierarchy.is_due
        taken = _cache.taken if has_taken and worker.place.stages > 1 else None
        notice = Notice(_all_sums.take_unsummed(), is_due, _all_caches.is_release_due, taken)
        _announced, _all_caches.is_release_due = _cache.taken, False
        if len(notice.unsummed) or is_due or notice.releases or taken is not None:
            requests = [notice, *requests]
    return original(receiver, requests, *args)


def take_requests(original: Original, scheduler: Any, requests: Any) -> Any:
    """The list stays as it is, since a pipeline's next stage is given it."""
    if notice := next((each for each in requests if isinstance(each, Notice)), None):
        _heed(notice)
        requests = [each for each in requests if each is not notice]
    if _parking and any("Tokenized" not in type(request).__name__ for request in requests):
        _parking.pace.allow(CONTROL_ALLOWANCE)
    result = original(scheduler, requests)
    if _own_prompts:
        _own_prompts.heed_aborts(requests)
    if _parking:
        _parking.pace.allow()
    return result


def _heed(notice: Notice) -> None:
    global _meeting_is_due
    if notice.taken not in (None, _cache.taken):  # as after any fault, the last steps are dropped
        raise ShadowError("the stages of the pipeline chose different KV pages")
    _sums.record(notice.unsummed)
    _meeting_is_due |= notice.calls_meeting
    if notice.releases:
        _cache.release()
        if _events:
            _events.released()


def plan_batch(original: Original, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    _meet_if_due()
    with gathering.admitting(scheduler):
        return original(scheduler, *args, **kwargs)


def plan_decoding(original: Original, scheduler: Any, running_batch: Any) -> Any:
    assert _own_prompts is not None
    _meet_if_due()
    return _own_prompts.plan(lambda: original(scheduler, running_batch), running_batch)


def wait_for_peer(original: Original, *args: Any, **kwargs: Any) -> Any:
    """SGLang may wait seconds for the other engine, with a step in hand."""
    if _parking and threading.current_thread() is threading.main_thread():
        _parking.pace.allow(PEER_ALLOWANCE)
    return original(*args, **kwargs)


def _meet_if_due() -> None:
    global _meeting_is_due
    if _meeting_is_due:
        _meeting_is_due = False
        _ranks.meeting(_obey)


def _obey() -> None:
    if _parking and _parking.turn():
        if _coupling:
            _coupling.wait_for_others(_parking.turn)
        _all_caches.settle()
        gathering.expect_requests()
    if _hierarchy and _hierarchy.is_due:
        _hierarchy.inherit()


def queue_request(original: Original, scheduler: Any, request: Any, *args: Any, **kw: Any) -> Any:
    if not request.retraction_count:
        if transfers.is_alone(request):  # SGLang takes its KV to be junk
            request.skip_radix_cache_insert = request.positional_embed_overrides is not None
        resume.restore_request(scheduler, request)
        gathering.note_queued(request)
        if _hierarchy:
            _hierarchy.restore(request)
    return original(scheduler, request, *args, **kw)


def run_batch(original: Original, scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    if _parking:  # any rank that hangs holds up the leader's step
        is_prefill, requests = batch.forward_mode.is_extend(), batch.reqs
        tokens = batch.extend_num_tokens if is_prefill else len(requests)
        context = sum(len(each.origin_input_ids) + len(each.output_ids) for each in requests)
        has_media = is_prefill and any(request.multimodal_inputs for request in requests)
        is_usual = not has_media and (not is_prefill or batch.hicache_consumer_index < 0)
        _parking.pace.step_issued(tokens, context, is_usual)
    result = original(scheduler, batch, *args, **kwargs)
    _cache.step_issued(batch)
    return result


def finish_batch(original: Original, scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    with _cache.results_of(batch.reqs):
        result = original(scheduler, batch, *args, **kwargs)
        gathering.cache_the_returned()
    if worker.rank.host_tier:
        worker.rank.host_tier.step_finished()
    if _parking:
        _parking.step_finished()
    return result
