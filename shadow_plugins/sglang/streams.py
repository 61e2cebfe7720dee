"""In the HTTP server: note each output, and replay noted ones through SGLang's own code.

SGLang's outputs are cumulative: each has all of a sequence's text, tokens and logprobs so far.
A step notes what is new in one.
"""

import copy
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any

from shadow_core.in_engine.hooks import Original
from shadow_core.in_engine.streams import head_start, transcript
from shadow_core.in_engine.streams.transcript import CannotContinue, Step, Transcript
from shadow_plugins.sglang import versions
from shadow_plugins.sglang.resume import FAILED, TOKENS

Output = dict[str, Any]
_UNNOTED = (
    "return_hidden_states return_routed_experts return_indexer_topk return_sampling_mask "
    "return_flat_raw_top_logprobs input_embeds session_params"
)
_FROM_BEFORE = ("id", "cached_tokens", "cached_tokens_details")


def _grows(key: str, value: Any) -> bool:
    return key.endswith("logprobs") and isinstance(value, list)


class Sequence:
    """What the client has of one choice."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.tokens: list[int] = []
        self.text = ""
        self.prompt: int | None = None  # a checksum
        self.meta: dict[str, Any] = {}
        self.inherited: dict[str, Any] | None = None  # `meta` as the last engine left it

    def apply(self, step: Step) -> None:
        self.tokens += step["tokens"]
        self.text += step.get("text", "")
        self.prompt = step.get("prompt", self.prompt)
        for key, value in step.get("meta", {}).items():
            if _grows(key, value):
                self.meta.setdefault(key, []).extend(value)
            else:
                self.meta[key] = value

    def output(self) -> Output:
        meta = self.meta | {"completion_tokens": len(self.tokens)}
        return {"text": self.text, "output_ids": self.tokens, "meta_info": meta}

    def complete(self, output: Output) -> bool:
        """Give a live output what only the last engine knew. False if it is behind the client."""
        if self.inherited is None:
            return True
        meta = output["meta_info"]
        if (meta["finish_reason"] or {}).get("message") == FAILED:
            raise ValueError(FAILED)  # which SGLang sends to the client as an error
        if self.inherited.get("finish_reason") or (
            len(output["text"]) < len(self.text) and not meta["finish_reason"]
        ):
            return False
        for key, value in self.inherited.items():
            if _grows(key, value):
                meta[key] = value + meta.get(key, [])[len(value) :]
            elif key in _FROM_BEFORE:
                meta[key] = value
        return True

    def note(self, output: Output) -> Step:
        step = {"index": self.index, "tokens": list(output["output_ids"][len(self.tokens) :])}
        step["text"], meta = output["text"][len(self.text) :], {}
        for key, value in output["meta_info"].items():
            if _grows(key, value):
                if (new := value[len(self.meta.get(key, ())) :]) or key not in self.meta:
                    meta[key] = new
            elif key != "completion_tokens" and self.meta.get(key, ...) != value:
                meta[key] = value
        step |= ({"meta": meta} if meta else {}) | ({} if self.meta else {"prompt": self.prompt})
        self.apply(step)
        return step


class Call:
    """One call of `generate_request`, with a sequence for each prompt and choice."""

    def __init__(self, record: Transcript, request: Any) -> None:
        self.record, self.number, self.request = record, record.new_call(), request
        self.sequences: dict[int, Sequence] = {}
        self.rids: list[str] = []

    def sequence(self, index: int) -> Sequence:
        return self.sequences.get(index) or self.sequences.setdefault(index, Sequence(index))

    async def replay(self, exact: bool) -> AsyncIterator[Output]:
        async for steps in self.record.replay(self.number, merge=True):
            for step in steps:
                (sequence := self.sequence(step["index"])).apply(step)
                if exact:
                    yield sequence.output() | {"index": sequence.index}
        for sequence in self.sequences.values():
            if self.request.stream:
                sequence.inherited = {k: copy.copy(v) for k, v in sequence.meta.items()}
                if not exact:
                    yield sequence.output() | {"index": sequence.index}

    def prepare(self, tokenized: Any) -> None:
        """Requests reach the scheduler in the order of their choices."""
        params = tokenized.sampling_params
        if self.request.parallel_sample_num > 1 and not params.max_new_tokens:
            return  # SGLang first prefills a prompt that choices will share
        sequence = self.sequence(len(self.rids))
        self.rids.append(tokenized.rid)
        if not (self.request.stream or tokenized.return_logprob):
            _unstreamed[tokenized.rid] = self, sequence
        prompt = hash(tuple(tokenized.input_ids or ()))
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
                params.custom_params = (params.custom_params or {}) | {TOKENS: sequence.tokens[:]}

    async def outputs(self, source: Any, exact: bool) -> AsyncGenerator[tuple[Any, Any], None]:
        _calling.set(self)
        try:
            async with aclosing(source):
                async for output in self.replay(exact):
                    yield output, None
                async for output in source:
                    if not self.request.stream:
                        yield output, []
                    elif (sequence := self.sequence(output.get("index", 0))).complete(output):
                        yield output, [sequence.note(output)]
        finally:
            for rid in self.rids:
                _unstreamed.pop(rid, None)


_calling: ContextVar[Call | None] = ContextVar("calling", default=None)
_unstreamed: dict[str, tuple[Call, Sequence]] = {}


def _has_parser(scope: Any) -> bool:
    if "/chat/" not in scope["path"]:
        return False
    chat = scope["app"].state.openai_serving_chat
    return bool(chat.reasoning_parser or chat.tool_call_parser)


def generate(original: Original, manager: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    source = original(manager, request, *args, **kwargs)
    if (record := transcript.current.get()) is None:
        return source
    call = Call(record, request)
    if any(getattr(request, name, None) for name in _UNNOTED.split()):
        record.lose()
    parsed = record.stateful or _has_parser(record.scope)
    if request.stream:
        return record.relay(call.number, call.outputs(source, exact=parsed), parsed)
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
        custom.pop(TOKENS, None)  # clients can set custom_params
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
