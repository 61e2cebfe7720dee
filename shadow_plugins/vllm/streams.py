"""In the API server: note each engine output, and replay noted ones through vLLM's own code.

A replayed output passes the detokeniser, stop strings, logprobs and parsers like a live one.
"""

import copy
import time
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any

import numpy as np

from shadow_core.in_engine import plugin
from shadow_core.in_engine.hooks import Original
from shadow_core.in_engine.streams import transcript
from shadow_core.in_engine.streams.transcript import CannotContinue, Step, Transcript
from shadow_plugins.vllm import versions
from shadow_plugins.vllm.resume import TOKENS

_UNNOTED = ("routed_experts", "new_sampling_mask", "prompt_token_id_logprobs", "error")


class Call:
    """One call of `AsyncLLM.generate`: a prompt, and a sequence for each of its `n` choices."""

    def __init__(self, record: Transcript, streamed: bool) -> None:
        self.record, self.number = record, record.new_call()
        self.streamed, self.parsed = streamed, streamed and _has_parser(record.scope)
        self.unsent: list[Any] | None = []  # engine requests, until the replay is done
        self.prompt: int | None = None  # a checksum, until it has been noted
        self.replayed = 0
        self.pending: dict[int, deque[Step]] = {}
        self.request_ids: list[str] = []

    def note(self, index: int, output: Any) -> None:
        step: Step = {"index": index, "tokens": list(output.new_token_ids)}
        if self.prompt is not None:
            step["prompt"], self.prompt = self.prompt, None
        if output.finish_reason is not None:
            step["finish"] = int(output.finish_reason), output.stop_reason
        if output.new_logprobs is not None:
            step["logprobs"] = [part.tolist() for part in output.new_logprobs[:3]]
        if output.new_prompt_logprobs_tensors is not None:
            step["prompt_logprobs"] = [p.tolist() for p in output.new_prompt_logprobs_tensors[:3]]
        if output.prefill_stats is not None:
            step["cached"] = output.prefill_stats.num_cached_tokens
            if any(getattr(output, name, None) is not None for name in _UNNOTED):
                self.record.lose()
        if self.streamed:
            self.pending[index].append(step)
        else:
            self.record.record(self.number, [step])

    def steps_behind(self, output: Any) -> list[Step]:
        """With --stream-interval the newest steps may not be in this output yet."""
        steps = []
        for choice in output.outputs:
            pending, count = self.pending[choice.index], len(choice.token_ids)
            while pending and (count > 0 or choice.finish_reason):
                steps.append(pending.popleft())
                count -= len(steps[-1]["tokens"])
        return steps

    async def outputs(self, source: Any) -> AsyncGenerator[tuple[Any, list[Step] | None], None]:
        _calling.set(self)
        try:
            async with aclosing(source):
                async for output in source:
                    if self.replayed:
                        self.replayed -= 1
                        yield output, None
                    else:
                        yield output, self.steps_behind(output) if self.streamed else []
        finally:
            for request_id in self.request_ids:
                _sequences.pop(request_id, None)


_calling: ContextVar[Call | None] = ContextVar("calling", default=None)
_sequences: dict[str, tuple[Call, int]] = {}


def make_renderer(original: Original, renderer: Any, *args: Any, **kwargs: Any) -> None:
    original(renderer, *args, **kwargs)
    plugin.hooks().attach(renderer, tokenize, renderer)


async def tokenize(renderer: Any, original: Original, prompt: Any, params: Any) -> Any:
    def result_of(tokens: list[int]) -> Any:
        return versions.tokenized(renderer, renderer._build_tokens_prompt(tokens, prompt))

    record = transcript.current.get()
    if record is not None and (tokens := record.recall(prompt["prompt"])):
        return result_of(tokens)
    result = await original(prompt, params)
    if record is not None and result == result_of(versions.tokens_of(result)):
        record.remember(prompt["prompt"], versions.tokens_of(result))
    return result


def generate(original: Original, llm: Any, *args: Any, **kwargs: Any) -> Any:
    source = original(llm, *args, **kwargs)
    if (record := transcript.current.get()) is None:
        return source
    params = kwargs["sampling_params"] if len(args) < 2 else args[1]
    call = Call(record, streamed=params.output_kind.name == "DELTA")
    if call.streamed:
        return record.relay(call.number, call.outputs(source), call.parsed)
    return (output async for output, _ in call.outputs(source))


def check_admission(original: Original, llm: Any, *args: Any, **kwargs: Any) -> None:
    """A continued request was admitted before, and all of them come back at once."""
    record = transcript.current.get()
    if not (record is not None and versions.limits_queue(llm) and record.past(0, merge=True)):
        original(llm, *args, **kwargs)


async def submit(original: Original, client: Any, request: Any) -> None:
    if (call := _calling.get()) is not None and call.unsent is not None:
        call.unsent.append(request)
    else:
        await original(client, request)


async def add_request(original: Original, llm: Any, *args: Any, **kwargs: Any) -> Any:
    params = kwargs["params"] if len(args) < 3 else args[2]
    (getattr(params, "extra_args", None) or {}).pop(TOKENS, None)  # clients can set extra_args
    queue = await original(llm, *args, **kwargs)
    if (call := _calling.get()) is None or call.unsent is None:
        return queue
    requests, call.unsent = call.unsent, None
    states = llm.output_processor.request_states
    by_index = {states[request.request_id].request_index: request for request in requests}
    try:
        generated = _replay(call, llm.output_processor, queue, by_index)
    except Exception:
        await llm.abort(queue.request_id, internal=True)
        raise
    for index, request in by_index.items():
        call.pending[index] = deque()
        if request.request_id not in states:
            continue  # it finished in the replay
        if generated[index]:
            params = request.sampling_params = copy.copy(request.sampling_params)
            params.extra_args = (params.extra_args or {}) | {TOKENS: generated[index]}
            if params.prompt_logprobs is not None:  # they were replayed
                params.prompt_logprobs, params.skip_reading_prefix_cache = None, False
        _sequences[request.request_id] = call, index
        call.request_ids.append(request.request_id)
        await llm.engine_core.add_request_async(request)
    return queue


def _has_parser(scope: Any) -> bool:
    chat = getattr(scope["app"].state, "openai_serving_chat", None)
    return "/chat/" in scope["path"] and getattr(chat, "parser_cls", True) is not None


def _replay(call: Call, processor: Any, queue: Any, requests: dict[int, Any]) -> dict[int, Any]:
    from vllm.v1.metrics.stats import IterationStats

    generated: dict[int, list[int]] = {index: [] for index in requests}
    prompt = hash(tuple(requests[0].prompt_token_ids or ()))
    past = call.record.past(call.number, merge=not call.parsed)
    if not past:
        call.prompt = prompt
        return generated
    if any(step.get("prompt", prompt) != prompt for steps in past for step in steps):
        raise CannotContinue
    for request in requests.values():
        versions.shorten_context(processor.request_states[request.request_id].detokenizer, request)
    keeps_stats = processor.request_states[requests[0].request_id].stats is not None
    outputs: deque[Any] = deque()
    for steps in past:
        for step in steps:
            generated[step["index"]] += step["tokens"]
            stats = IterationStats() if keeps_stats else None  # counted when first made
            rebuilt = _rebuild(requests[step["index"]].request_id, step)
            processor.process_outputs([rebuilt], time.monotonic(), stats)
        if call.streamed and (output := queue.get_nowait()) is not None:
            outputs.append(output)
    call.replayed = len(outputs)
    if outputs:
        plugin.hooks().attach(queue, replayed_first, queue, outputs)
    return generated


def replayed_first(queue: Any, outputs: deque[Any], _original: Original) -> Any:
    if len(outputs) == 1:
        del queue.get_nowait
    return outputs.popleft()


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


def record(original: Original, processor: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    for output in outputs:
        sequence = _sequences.get(output.request_id)
        if sequence is not None and output.request_id in processor.request_states:
            sequence[0].note(sequence[1], output)
    return original(processor, outputs, *args, **kwargs)
