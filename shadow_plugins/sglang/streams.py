"""In the HTTP server: note each output, and replay noted ones through SGLang's own code."""

import copy
import functools
import zlib
from array import array
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any

from shadow_core.in_engine.hooks import Original
from shadow_core.in_engine.streams import head_start, transcript
from shadow_core.in_engine.streams.transcript import CannotContinue, Transcript
from shadow_plugins.sglang import disaggregation, media, versions
from shadow_plugins.sglang.resume import PAST, Past
from shadow_plugins.sglang.sequences import Output, Sequence, cut_to_its_text

_UNNOTED = (
    "return_hidden_states return_routed_experts return_indexer_topk return_sampling_mask "
    "return_flat_raw_top_logprobs input_embeds session_params"
)


class Call:
    """One call of `generate_request`, with a sequence for each prompt and choice."""

    def __init__(self, record: Transcript, manager: Any, request: Any) -> None:
        self.record, self.number, self.request = record, record.new_call(), request
        self._manager = manager
        self.sequences: dict[int, Sequence] = {}
        self.rids: list[str] = []
        self._characters = 0  # in the last output

    def sequence(self, index: int) -> Sequence:
        return self.sequences.get(index) or self.sequences.setdefault(index, Sequence(index))

    def new_text(self, output: Output) -> str:
        earlier, self._characters = self._characters, len(text := output.get("text") or "")
        return text[earlier:]

    async def replay(self, exact: bool) -> AsyncIterator[Output]:
        is_due = self.record.is_standby and self.request.stream  # one output opens the response
        async for steps in self.record.replay(self.number, merge=not exact):
            (sequence := self.sequence(steps[0]["index"])).replay(steps)
            if exact or is_due:
                is_due = False
                yield sequence.output()
        for sequence in self.sequences.values():
            if self.request.stream:
                sequence.inherited = {k: copy.copy(v) for k, v in sequence.meta.items()}
                if not exact:
                    yield sequence.output()

    def prepare(self, tokenized: Any) -> None:
        """Requests reach the scheduler in the order of their choices."""
        params = tokenized.sampling_params
        if self.request.parallel_sample_num > 1 and not params.max_new_tokens:
            return  # SGLang first prefills a prompt that choices will share
        sequence = self.sequence(len(self.rids))
        self.rids.append(tokenized.rid)
        if not (self.request.stream or tokenized.return_logprob):
            _unstreamed[tokenized.rid] = self, sequence
        prompt = zlib.crc32(array("q", tokenized.input_ids or ()))
        if sequence.prompt not in (None, prompt):
            raise CannotContinue
        sequence.prompt = prompt
        if (replica := sequence.meta.get("dp_rank")) is not None:  # it has the cache
            tokenized.routed_dp_rank = replica
        if sequence.tokens:
            params = tokenized.sampling_params = copy.copy(params)
            if sequence.meta.get("finish_reason"):
                params.max_new_tokens, params.min_new_tokens = 1, 0  # to be ignored
            else:
                past = _hand_over(sequence, self._manager, tokenized)
                params.custom_params = (params.custom_params or {}) | {PAST: list(past)}

    async def outputs(self, source: Any, exact: bool) -> AsyncGenerator[tuple[Any, Any], None]:
        _calling.set(self)
        media.current.set(its_media := media.Media())
        try:
            async with aclosing(source):
                if self.record.is_standby:
                    await its_media.prepare(self._manager, self.request)
                async for output in self.replay(exact):
                    yield output, None
                async for output in source:
                    if not self.request.stream:
                        yield output, []
                        continue
                    cut_to_its_text(output)
                    if (sequence := self.sequence(output.get("index", 0))).complete(output):
                        yield output, [sequence.note(output)]
        finally:
            self.start_over()

    def start_over(self) -> None:
        """The scheduler has none of its sequences now."""
        while self.rids:
            _unstreamed.pop(self.rids.pop(), None)


def _hand_over(sequence: Sequence, manager: Any, tokenized: Any) -> Past:
    """The server is given the answer's text and tokens, so that the detokeniser needs only its end.

    SGLang sends no output that ends within a stop string, but a stop pattern may span any.
    """
    params, reasoning = tokenized.sampling_params, sequence.meta.get("reasoning_tokens") or 0
    past = Past(sequence.tokens.tobytes(), reasoning)
    if manager.tokenizer is None or params.stop_regex_strs:
        return past
    special = params.skip_special_tokens
    decode = functools.partial(manager.tokenizer.decode, skip_special_tokens=special)
    if len(ends := sequence.whole_ends(decode)) < 2:
        return past
    (context, _), (sent, characters) = ends
    del sequence.replayed[sent:]
    state = manager.rid_to_state[tokenized.rid]
    state.text, state.output_ids = sequence.text[:characters], sequence.replayed
    return past._replace(context=context, sent=sent)


_calling: ContextVar[Call | None] = ContextVar("calling", default=None)
_unstreamed: dict[str, tuple[Call, Sequence]] = {}


def _has_parser(scope: Any) -> bool:
    if "/chat/" not in scope["path"]:
        return False
    chat = scope["app"].state.openai_serving_chat
    return bool(chat.reasoning_parser or chat.tool_call_parser)


def generate(original: Original, manager: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    def start() -> Any:
        if (call := _calling.get()) is not None and call.request is request:
            call.start_over()
        return original(manager, request, *args, **kwargs)

    role = disaggregation.role
    source = role.generate(manager, request, start) if role else start()
    if (record := transcript.current.get()) is None:
        return source
    call = Call(record, manager, request)
    if any(getattr(request, name, None) for name in _UNNOTED.split()):
        record.lose()
    parsed = record.stateful or _has_parser(record.scope)
    if request.stream:
        return record.relay(call.number, call.outputs(source, exact=parsed), parsed, call.new_text)
    return (output async for output, _ in call.outputs(source, exact=False))


async def tokenize(original: Original, manager: Any, texts: Any, *args: Any, **kwargs: Any) -> Any:
    record = transcript.current.get() if isinstance(texts, str) else None
    if record is not None and (tokens := record.recall(texts)):
        return versions.tokenized(original, tokens)
    result = await original(manager, texts, *args, **kwargs)
    if record is not None and all(part is None for part in result[1:]):
        record.remember(texts, result[0])
    return result


def _prepare(tokenized: Any) -> None:
    if isinstance(custom := getattr(tokenized.sampling_params, "custom_params", None), dict):
        custom.pop(PAST, None)  # clients can set custom_params
    if (call := _calling.get()) is not None:
        call.prepare(tokenized)
    head_start.reached_engine.get()()


def send_one(original: Original, manager: Any, tokenized: Any, *args: Any, **kwargs: Any) -> Any:
    _prepare(tokenized)
    return original(manager, tokenized, *args, **kwargs)


def send_batch(original: Original, manager: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    for tokenized in batch:
        _prepare(tokenized)
    return original(manager, batch, *args, **kwargs)


async def note_unstreamed(original: Original, manager: Any, received: Any) -> None:
    """Their tokens arrive every so often. The last are left out, and are made again if lost."""
    await original(manager, received)
    for rid in _unstreamed.keys() & received.rids if _unstreamed else ():
        call, sequence = _unstreamed[rid]
        state = manager.rid_to_state.get(rid)
        if state and not state.finished and (new := state.output_ids[len(sequence.tokens) :]):
            step = {"index": sequence.index, "tokens": list(new), "prompt": sequence.prompt}
            if received.dp_ranks and not sequence.meta:
                step["meta"] = {"dp_rank": received.dp_ranks[received.rids.index(rid)]}
            sequence.apply(step)
            call.record.record(call.number, [step])
