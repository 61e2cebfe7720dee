"""Disaggregated prefill and decode, on every rank."""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from shadow_core.in_engine import keeper_link, plugin
from shadow_core.in_engine.hooks import Original
from shadow_plugins.sglang import versions
from shadow_plugins.sglang.pools import allocators_of

# As a request's bootstrap address. The host is SGLang's own for one that has no transfer.
ALONE = "2.2.2.2", 9
LOST = "shadow-engine has lost "  # and then a port and a host, as the id in an abort
LOST_FOR = 60.0  # a request for that engine may still be compiling its grammar

_postponed: list[Callable[[], None]] = []


def register(original: Original, manager: Any) -> None:
    """A network card keeps to the pages that were behind an address when it was registered."""
    _postponed.append(functools.partial(original, manager))


def connect() -> None:
    """The KV pages are real."""
    while _postponed:
        _postponed.pop()()


def without_cuda_ipc(transports: str) -> str:
    """For a decode engine's UCX_TLS. By that one a peer maps our pages, which outlive us.

    It could then go on with a transfer after the next engine has given them to other requests.
    """
    names = [name.strip() for name in transports.split(",") if name.strip()]
    if names and names[0].startswith("^"):
        return ",".join([*names, "cuda_ipc"])
    names = ["cuda_copy" if name == "cuda" else name for name in names if "cuda_ipc" not in name]
    return ",".join(names) if names and "all" not in names else "^cuda_ipc"


def is_alone(request: Any) -> bool:
    return (request.bootstrap_host, request.bootstrap_port) == ALONE


def prepare(scheduler: Any) -> "OwnPrompts | None":
    plugin.hooks().require_fired(register)
    keeper_link.connect().wait_for_device = None  # a network card may go on by itself
    allocator = scheduler.token_to_kv_pool_allocator
    if not scheduler.tree_cache.disable:  # pages are claimed in the order of the free list
        for each in (allocator, *allocators_of(allocator)):
            each.need_sort = False
    return OwnPrompts(scheduler) if versions.role_of(scheduler) == "decode" else None


class OwnPrompts:
    """A decode engine computes the prompts of requests that are alone, as any other engine would.

    They have a queue of their own, since SGLang takes those in its own to have their KV.
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._intake = scheduler, scheduler.disagg_decode_prealloc_queue
        self._queue = versions.queue_like(scheduler.waiting_queue)
        self._lost: dict[str, float] = {}  # bootstrap addresses, each until a time
        self._had_turn = False
        plugin.hooks().attach(self._intake, OwnPrompts.add, self)
        plugin.hooks().attach(self._intake, OwnPrompts.count_room, self)

    def add(self, original: Original, request: Any, *args: Any, **kwargs: Any) -> None:
        address = request.bootstrap_host, request.bootstrap_port
        if is_alone(request) and not request.retraction_count:
            versions.enqueue(self._queue, request)
            request.time_stats.set_wait_queue_entry_time()
            return
        original(request, *args, **kwargs)
        if self._lost and self._lost.get(name := _name_of(*address), 0) > time.monotonic():
            self._intake.kv_manager._handle_node_failure(name)

    def count_room(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """For transfers. SGLang takes a prompt's later chunks without asking whether they fit."""
        return original(*args, **kwargs) if self._scheduler.chunked_req is None else 0

    def heed_aborts(self, messages: list[Any]) -> None:
        for abort in (each for each in messages if type(each).__name__ == "AbortReq"):
            self._abort(abort)

    def _abort(self, message: Any) -> None:
        from sglang.srt.managers.schedule_batch import FINISH_ABORT

        if (rid := message.rid or "").startswith(LOST):
            port, _, host = rid.removeprefix(LOST).partition(" ")
            self._lose(_name_of(host, int(port)))
        for request in self._queue:
            if message.abort_all or request.rid.startswith(rid):
                request.to_finish = FINISH_ABORT()

    def _lose(self, name: str) -> None:
        """This fails the transfers that the engine has not finished."""
        now = time.monotonic()
        self._lost = {other: until for other, until in self._lost.items() if until > now}
        self._lost[name] = now + LOST_FOR
        self._intake.kv_manager._handle_node_failure(name)

    def plan(self, as_usual: Callable[[], Any], running: Any) -> Any:
        """They take turns with transferred requests, whose pages they may be waiting for."""
        scheduler, last = self._scheduler, self._scheduler.last_batch
        is_midway = scheduler.chunked_req is not None or (last and last.forward_mode.is_extend())
        is_due = len(self._queue) and not (self._had_turn and len(scheduler.waiting_queue))
        self._had_turn = bool(is_midway or is_due)
        if not self._had_turn:
            return as_usual()
        running.batch_is_full = False  # a decode engine never clears it
        with self._as_waiting():
            return scheduler.get_next_batch_to_run(running, last)

    @contextmanager
    def _as_waiting(self) -> Iterator[None]:
        scheduler = self._scheduler
        transferred, scheduler.waiting_queue = scheduler.waiting_queue, self._queue
        yield
        self._queue, scheduler.waiting_queue = scheduler.waiting_queue, transferred


def _name_of(host: str, port: int) -> str:
    from sglang.srt.utils.network import NetworkAddress

    return str(NetworkAddress(host, port).to_host_port_str())
