"""The scheduler's loop."""

from typing import Any

from shadow_core.base.errors import ShadowError
from shadow_core.in_engine import hub, keeper_link, metrics, plugin
from shadow_core.in_engine.hooks import Original
from shadow_core.in_engine.kept_cache import KeptCache
from shadow_core.in_engine.pace import CONTROL_ALLOWANCE
from shadow_core.in_engine.parking import Parking
from shadow_plugins.sglang import resume, versions, worker
from shadow_plugins.sglang.cache import SlotCache, unkeepable

_cache: SlotCache
_parking: Parking


def start(original: Original, *args: Any, **kwargs: Any) -> None:
    with keeper_link.connect().guard(), hub.downloads():
        original(*args, **kwargs)


def run_loop(original: Original, scheduler: Any) -> None:
    global _cache, _parking
    from sglang.srt.managers.io_struct import FreezeGCReq

    link = keeper_link.connect()
    with link.guard():
        if not worker.rank.kv.size:
            raise ShadowError("SGLang made its KV cache in a way that our hooks do not cover")
        worker.rank.defer_kv(reason := unkeepable(scheduler))
        if link.kv == "shared":
            worker.rank.agree("KV layout", reason or worker.layout(scheduler))
            if reason is None:
                link.before_parking(_check_journal_hooks)
        link.before_parking(metrics.forget)
        resume.overlapped = versions.before_1_0() and scheduler.enable_overlap
        # This reaches the detokeniser, which runs no code of ours and would stall a takeover.
        scheduler.handle_freeze_gc(FreezeGCReq())
        _cache = SlotCache(scheduler)
        worker.rank.watch_kv(worker.kv_tensors(), _cache.units)
        kept = KeptCache(link, _cache, worker.rank.checksums)
        # The loop turns at least once a second by itself, so it needs no waking.
        _parking = Parking(link, kept, lambda: None, worker.rank.on_gpu)
        original(scheduler)


def _check_journal_hooks() -> None:
    """By now the keeper's requests have taken slots and ended, and the cache was flushed."""
    for hook in (SlotCache.claim_and_alloc, SlotCache.copy_and_finish, SlotCache.reset_both):
        plugin.hooks().require_fired(hook)


def take_requests(original: Original, scheduler: Any, requests: Any) -> Any:
    if any("Tokenized" not in type(request).__name__ for request in requests):
        _parking.pace.allow(CONTROL_ALLOWANCE)
    result = original(scheduler, requests)
    _cache.publish()
    _parking.turn()
    return result


def run_batch(original: Original, scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    is_prefill = batch.forward_mode.is_extend()
    tokens = batch.extend_num_tokens if is_prefill else len(batch.reqs)
    context = sum(len(request.origin_input_ids) + len(request.output_ids) for request in batch.reqs)
    has_media = is_prefill and any(request.multimodal_inputs for request in batch.reqs)
    _parking.pace.step_issued(tokens, context, not has_media)
    return original(scheduler, batch, *args, **kwargs)


def finish_batch(original: Original, scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    with _cache.results_of(batch.reqs):
        result = original(scheduler, batch, *args, **kwargs)
    _parking.step_finished()
    return result
