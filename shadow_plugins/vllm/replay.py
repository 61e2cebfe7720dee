"""In the API server: passing an earlier engine's outputs through vLLM's own code.

A replayed output passes the detokeniser, stop strings, logprobs and parsers like a live one.
"""

import asyncio
import copy
import time
from collections import deque
from typing import Any

import numpy as np

from shadow_core.in_engine import plugin
from shadow_core.in_engine.hooks import Original
from shadow_core.in_engine.streams import transcript
from shadow_core.in_engine.streams.transcript import CannotContinue, Step
from shadow_plugins.vllm import replicas, standbys, versions
from shadow_plugins.vllm.call import Call
from shadow_plugins.vllm.resume import TOKENS
from shadow_plugins.vllm.standbys import Update

MERGED_STEPS = 64  # of a standby that has no parser, in each output that its route is given

_sender = standbys.Sender()


class Replay:
    """One call's past. A standby's keeps coming, and that of any other request is all there."""

    def __init__(self, call: Call, llm: Any, queue: Any, requests: dict[int, Any]) -> None:
        self._call, self._record, self._queue = call, call.record, queue
        self._client, self._processor = llm.engine_core, llm.output_processor
        self._requests, self._prompt = requests, call.prompt
        self._take_output = queue.get_nowait
        self._outputs: deque[Any] = deque()  # vLLM's queue would merge them
        self._merged = MERGED_STEPS  # those that are in that queue
        self._news = asyncio.Event()
        self._error: Exception | None = None

    async def begin(self) -> None:
        plugin.hooks().attach(self._queue, Replay.take_now, self)
        plugin.hooks().attach(self._queue, Replay.take, self)
        is_standby, tokens = self._record.is_standby, self._replay()
        if is_standby and not all(tokens.values()):  # each must reach the core as a preempted one
            await self._wait_for_all(tokens)
        for index, request in self._requests.items():
            if is_standby or self._is_running(request):
                await self._submit(index, tokens[index], is_standby)
        if is_standby:
            self._catch_up()
            self._record.watch(self._catch_up)

    async def _wait_for_all(self, tokens: dict[int, list[int]]) -> None:
        self._record.watch(self._news.set)
        while self._record.is_standby and not all(tokens.values()):
            await self._record.wait(self._news)
            for index, more in self._replay().items():
                tokens[index] += more

    def _is_running(self, request: Any) -> bool:
        return request.request_id in self._processor.request_states

    async def _submit(self, index: int, tokens: list[int], is_standby: bool) -> None:
        request = self._requests[index]
        if tokens or is_standby:
            params = request.sampling_params = copy.copy(request.sampling_params)
            params.extra_args = (params.extra_args or {}) | {TOKENS: tokens}
            if tokens and params.prompt_logprobs is not None:  # they were replayed
                params.prompt_logprobs, params.skip_reading_prefix_cache = None, False
            if is_standby:
                params.extra_args[standbys.MARK] = True
                return await _sender.add(self._client, request)
        return await self._call.send(self._client, index, request)

    def _catch_up(self) -> None:
        self._news.set()
        try:
            tokens = self._replay() if self._error is None else {}
        except Exception as error:
            tokens, self._error = {}, error
        for index, new in tokens.items():
            if (request := self._requests[index]).request_id not in _sender.waiting:
                continue
            if not self._is_running(request):
                _sender.send(self._client, Update(request.request_id, [], "drop"))
            elif not self._record.is_standby:
                _sender.send(self._client, Update(request.request_id, new, "run"))
            elif new:
                _sender.send(self._client, Update(request.request_id, new, "wait"))

    def _replay(self) -> dict[int, list[int]]:
        """What has come since the last time. Returns each sequence's new tokens."""
        from vllm.v1.metrics.stats import IterationStats

        call, states = self._call, self._processor.request_states
        tokens: dict[int, list[int]] = {index: [] for index in self._requests}
        call.replaying = True
        try:
            for steps in self._record.past.take(call.number, merge=not call.parsed):
                for step in steps:
                    if step.get("prompt", self._prompt) != self._prompt:
                        raise CannotContinue
                    request = self._requests[step["index"]]
                    if (state := states.get(request.request_id)) is None:
                        continue
                    if state.is_prefilling:
                        versions.shorten_context(state.detokenizer, request)
                    if request.request_id not in _sender.waiting:
                        replicas.return_to(self._client, request, step.get("replica"))
                    call.prompt = None
                    tokens[step["index"]] += step["tokens"]
                    stats = state.stats and IterationStats()  # counted when first made
                    rebuilt = _rebuild(request.request_id, step)
                    self._processor.process_outputs([rebuilt], time.monotonic(), stats)
                    self._merged += len(step["tokens"])
                if call.parsed or not call.streamed or self._merged >= MERGED_STEPS:
                    self._pass_on()
            if not self._record.is_standby:
                self._pass_on()
        finally:
            call.replaying = False
        return tokens

    def _pass_on(self) -> None:
        if (output := self._take_output()) is not None:
            self._outputs.append(output)
            self._call.replayed += 1
            self._merged = 0

    def take_now(self, original: Original) -> Any:
        if self._error is not None:
            raise self._error
        if self._outputs or self._record.is_standby:
            return self._outputs.popleft() if self._outputs else None
        return original()

    async def take(self, original: Original) -> Any:
        while self._record.is_standby and not (self._outputs or self._error):
            await self._record.wait(self._news)
        return self.take_now(lambda: None) or await original()


async def abort(client: Any, original: Original, request_ids: list[str]) -> None:
    """A parked core would only pile aborts up."""
    unscheduled = _sender.waiting.keys() & request_ids
    for request_id in unscheduled:
        _sender.send(client, Update(request_id, [], "drop"))
    record = transcript.current.get()
    if record is None or not record.is_standby:
        _sender.flush(client)  # an abort must not overtake the start of its request
        await original([id for id in request_ids if id not in unscheduled])


def _rebuild(request_id: str, step: Step) -> Any:
    import torch
    from vllm.v1.engine import EngineCoreOutput, FinishReason
    from vllm.v1.metrics.stats import PrefillStats
    from vllm.v1.outputs import LogprobsLists, LogprobsTensors

    output = EngineCoreOutput(request_id, list(step["tokens"]))
    if "finish" in step:
        output.finish_reason, output.stop_reason = (
            FinishReason(step["finish"][0]),
            step["finish"][1],
        )
    if "logprobs" in step:
        output.new_logprobs = LogprobsLists(*map(np.array, step["logprobs"]))
    if "prompt_logprobs" in step:
        ids, values, ranks = map(torch.tensor, step["prompt_logprobs"])
        if len(ids):  # a prompt of one token has none
            output.new_prompt_logprobs_tensors = LogprobsTensors(ids, values, ranks)
    if "cached" in step:
        output.prefill_stats = PrefillStats(num_cached_tokens=step["cached"])
    return output
