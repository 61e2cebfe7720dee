"""In the API server: the hooks through which each call's outputs are noted or replayed."""

from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any

from shadow_core.in_engine import plugin
from shadow_core.in_engine.hooks import Original
from shadow_core.in_engine.streams import head_start, transcript
from shadow_core.in_engine.streams.transcript import Step
from shadow_plugins.vllm import nixl, replay, standbys, versions
from shadow_plugins.vllm.call import Call
from shadow_plugins.vllm.resume import TOKENS

_calling: ContextVar[Call | None] = ContextVar("calling", default=None)
_sequences: dict[str, tuple[Call, int]] = {}


async def _outputs(call: Call, source: Any) -> AsyncGenerator[tuple[Any, list[Step] | None], None]:
    _calling.set(call)
    try:
        async with aclosing(source):
            async for output in source:
                if call.replayed:
                    call.replayed -= 1
                    yield output, None
                else:
                    yield output, call.steps_behind(output) if call.streamed else []
    finally:
        for request_id in call.request_ids:
            _sequences.pop(request_id, None)


def _text_of(output: Any) -> str:
    return "".join(choice.text for choice in output.outputs)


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
    streamed = params.output_kind.name == "DELTA"
    call = Call(
        record, streamed, parsed=streamed and (record.stateful or _has_parser(record.scope))
    )
    if call.streamed:
        return record.relay(call.number, _outputs(call, source), call.parsed, _text_of)
    return (output async for output, _ in _outputs(call, source))


def check_admission(original: Original, llm: Any, *args: Any, **kwargs: Any) -> None:
    """A continued request was admitted before, and all of them come back at once."""
    record = transcript.current.get()
    if not (record is not None and record.continues and versions.limits_queue(llm)):
        original(llm, *args, **kwargs)


def make_client(original: Original, client: Any, *args: Any, **kwargs: Any) -> None:
    """Data parallelism has subclasses, with their own forms of these methods."""
    original(client, *args, **kwargs)
    plugin.hooks().attach(client, submit)
    plugin.hooks().attach(client, replay.abort, client)


async def submit(original: Original, request: Any) -> None:
    if (call := _calling.get()) is not None and call.unsent is not None:
        call.unsent.append(request)
    else:
        await original(request)


async def add_request(original: Original, llm: Any, *args: Any, **kwargs: Any) -> Any:
    params = kwargs["params"] if len(args) < 3 else args[2]
    if extra_args := getattr(params, "extra_args", None):
        for ours in (TOKENS, standbys.MARK):
            extra_args.pop(ours, None)  # clients can set extra_args
        nixl.pull_only_once(extra_args)
    queue = await original(llm, *args, **kwargs)
    if (call := _calling.get()) is None or call.unsent is None:
        return queue
    requests, call.unsent = call.unsent, None
    states = llm.output_processor.request_states
    by_index = {states[request.request_id].request_index: request for request in requests}
    for index, request in by_index.items():
        call.pending[index] = deque()
        _sequences[request.request_id] = call, index
        call.request_ids.append(request.request_id)
    call.prompt = hash(tuple(requests[0].prompt_token_ids or ()))
    try:
        if call.record.continues:
            await replay.Replay(call, llm, queue, by_index).begin()
        else:
            for index, request in by_index.items():
                await call.send(llm.engine_core, index, request)
            head_start.reached_engine.get()()
    except BaseException:
        await llm.abort(queue.request_id, internal=True)
        raise
    return queue


def _has_parser(scope: Any) -> bool:
    chat = getattr(scope["app"].state, "openai_serving_chat", None)
    return "/chat/" in scope["path"] and getattr(chat, "parser_cls", True) is not None


def record(original: Original, processor: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    for output in outputs:
        sequence = _sequences.get(output.request_id)
        if sequence and not sequence[0].replaying and output.request_id in processor.request_states:
            sequence[0].note(sequence[1], output)
    return original(processor, outputs, *args, **kwargs)
