"""The steps just after a takeover, in which all open answers come back at once."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shadow_plugins.vllm import resume

IN_STEP_FOR = 0.3  # seconds after a takeover
SHORT = 128  # tokens, of which a step costs about what a step of one does


class FirstSteps:
    def __init__(self, core: Any) -> None:
        self._core, self._depth, self._until = core, core.batch_queue_size, 0.0
        self._is_first = False

    def begin(self) -> None:
        """vLLM reads a step's tokens only once it has issued the next, and while it takes requests
        in, issuing is the slow part. Its drafters and its pipelines count on that order.
        """
        self._until, self._is_first = time.monotonic() + IN_STEP_FOR, True
        is_pipeline = self._core.vllm_config.parallel_config.pipeline_parallel_size > 1
        if not (self._core.check_for_draft_tokens or is_pipeline):
            self._core.batch_queue_size = 1

    @contextmanager
    def scheduling(self) -> Iterator[None]:
        """Short new prompts get the first step to themselves, since the answers' is a long one."""
        scheduler = self._core.scheduler
        budget = scheduler.max_num_scheduled_tokens
        if self._until and any(map(resume.is_continued, scheduler.waiting)):
            if short := _sort(scheduler.waiting, SHORT if self._is_first else 0):
                scheduler.max_num_scheduled_tokens = min(short, budget)
            self._is_first = False
        yield
        scheduler.max_num_scheduled_tokens = budget

    def step_finished(self) -> bool:
        """True once the takeover is over."""
        if is_over := time.monotonic() > self._until:
            self._core.batch_queue_size, self._until = self._depth, 0.0
        return is_over


def _sort(waiting: Any, room: int) -> int:
    """Open answers go before new prompts, but for those that fit the room. Returns their tokens."""
    short, answers, others, tokens = [], [], [], 0
    for request in waiting:
        if resume.is_continued(request):
            answers.append(request)
        elif tokens + request.num_tokens <= room:
            short.append(request)
            tokens += request.num_tokens
        else:
            others.append(request)
    if short or others:
        waiting.remove_requests(ordered := short + answers + others)
        for request in ordered:
            waiting.add_request(request)
    return tokens
