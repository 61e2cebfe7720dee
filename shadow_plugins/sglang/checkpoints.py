"""Where a running answer can be continued from, on a model with recurrent state.

The running state is overwritten in place, and SGLang's tree gets one only as a prompt or an answer
ends. So we copy it now and then to a slot of the same pool. An answer keeps two copies, since the
client may not have the tokens of the last. They count as evictable, and go last when slots run out.
Every rank does all of this alike.
"""

import math
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shadow_core.in_engine.hooks import Original
from shadow_plugins.sglang import keys, versions
from shadow_plugins.sglang.pools import Pool, Pools

EVERY = 128  # tokens, at least
SLOTS_FOR_A_REQUEST = 5  # the most that any of SGLang's strategies counts
MOST_SPARE = 8  # slots kept for later answers, since taking one waits for the device


class Checkpoint(NamedTuple):
    slot: Any  # on the device
    start: int  # in tokens: the answer's checkpoint before it, or 0
    end: int


@dataclass
class _Answer:
    request: Any
    retractions: int
    state: Any  # its running slot, which must outlive the copies that read it
    slots: list[int] = field(default_factory=list)  # oldest first
    unwritten: int = 0  # the position of the last, until that is known to be whole
    written: int = 0

    def is_over(self) -> bool:
        return bool(self.request.finished() or self.request.retraction_count != self.retractions)


class Checkpoints:
    def __init__(self, scheduler: Any, pools: Pools, states: Pool) -> None:
        self._tree, self._pools, self._states = scheduler.tree_cache, pools, states
        is_apart = versions.is_overlapped(scheduler)
        self._model_stream = scheduler.forward_stream_ctx if is_apart else nullcontext()
        chunk = versions.state_component(self._tree).mamba_cache_chunk_size
        self._every = math.lcm(EVERY, chunk, pools.page)
        self._numbers = states.on_device(np.arange(states.units))[:, None]
        self.forget()

    def forget(self) -> None:
        self._answers: dict[int, _Answer] = {}
        self._spare: list[int] = []

    def count_evictable(self, original: Original, *args: Any, **kwargs: Any) -> int:
        held = sum(len(answer.slots) for answer in self._answers.values())
        return int(original(*args, **kwargs)) + held + len(self._spare)

    def limit_admissions(self, original: Original, running: int, *args: Any, **kwargs: Any) -> int:
        """SGLang counts on all slots, and the dead engine's running ones are not ours just yet."""
        most = int(original(running, *args, **kwargs))
        if hot := len(self._states.quarantine):
            return min(most, (self._states.units - 1 - hot) // SLOTS_FOR_A_REQUEST - running)
        return most

    def allocate(self, original: Original, count: int) -> Any:
        """All of SGLang's allocations of states, and ours."""
        if (short := count - len(self._states.free)) > 0 and not self._has_evictable():
            while len(self._spare) < short and self._answers:
                self._spare += self._answers.popitem()[1].slots
            self._give_back(max(len(self._spare) - short, 0))
        return self._pools.take(original, count)

    def _has_evictable(self) -> bool:
        return bool(self._tree.tree_core.mamba_evictable_size())

    def _give_back(self, keeping: int) -> None:
        if extra := self._spare[keeping:]:
            del self._spare[keeping:]
            self._states.allocator.free(self._states.on_device(np.array(extra)))

    def _take(self) -> int | None:
        from sglang.srt.mem_cache.base_prefix_cache import EvictParams

        if self._spare:
            return self._spare.pop()
        if not len(self._states.free) and self._has_evictable():
            self._tree.evict(EvictParams(mamba_num=1))
        return int(self._states.allocator.alloc(1)) if len(self._states.free) else None

    def follow_step(self, batch: Any) -> None:
        """Call once a batch has been issued. With a drafter only the device knows the lengths."""
        if not (batch.forward_mode.is_decode() and batch.spec_algorithm.is_none()):
            return
        lengths = batch.seq_lens_cpu.numpy()
        if not len(due := np.flatnonzero(lengths % self._every == 0)):
            return
        for key in [key for key, answer in self._answers.items() if answer.is_over()]:
            self._spare += self._answers.pop(key).slots
        answers = [self._make_room(batch.reqs[n], int(lengths[n])) for n in due]
        self._copy([answer for answer in answers if answer])
        self._give_back(MOST_SPARE)

    def _make_room(self, request: Any, length: int) -> _Answer | None:
        if keys.key_of(request) is None or request.finished():
            return None
        new = _Answer(request, request.retraction_count, versions.kv_of(request).mamba_pool_idx)
        answer = self._answers.setdefault(id(request), new)
        slot = answer.slots.pop(0) if len(answer.slots) == 2 else self._take()
        if slot is None:
            return None
        answer.slots.append(slot)
        answer.unwritten = length
        return answer

    def _copy(self, answers: list[_Answer]) -> None:
        import torch

        if answers:
            slots = [answer.slots[-1] for answer in answers]
            self._pools.claim(np.array(slots) + self._states.first)
            with self._model_stream:
                sources = torch.stack([answer.state for answer in answers])
                targets = torch.cat([self._numbers[slot] for slot in slots])
                self._tree.req_to_token_pool.mamba_pool.copy_from(sources, targets)

    def newly_whole(self, request: Any) -> Checkpoint | None:
        """A copy is whole on every rank once the step after it has given its token."""
        answer = self._answers.get(id(request))
        if answer is None or not answer.unwritten or answer.is_over():
            return None
        if len(request.origin_input_ids) + len(request.output_ids) < answer.unwritten + 2:
            return None
        checkpoint = Checkpoint(self._numbers[answer.slots[-1]], answer.written, answer.unwritten)
        answer.written, answer.unwritten = answer.unwritten, 0
        return checkpoint
