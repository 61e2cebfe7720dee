"""In the scheduler: a continued request is one that was retracted elsewhere."""

from array import array
from typing import Any, NamedTuple

from shadow_core.base.logs import log
from shadow_core.in_engine.hooks import Original
from shadow_plugins.sglang import versions
from shadow_plugins.sglang.keys import give_key

PAST = "shadow_engine_past"  # in a request's custom_params
FAILED = "the request could not be continued after its engine died"
_MARKER = 32  # tokens, more than open or close any reasoning

overlapped = False  # whether a 0.5 scheduler runs a step ahead of its results


class Past(NamedTuple):
    packed: bytes  # the tokens that it has generated already
    reasoning: int  # how many of the first are known to be reasoning
    context: int = 0  # the detokeniser reads from this token
    sent: int = 0  # and gives the text from this one

    def tokens(self) -> "array[int]":
        return array("q", self.packed)


def past_of(message: Any) -> Past | None:
    """For a request, or anything else that the scheduler receives."""
    params = getattr(getattr(message, "sampling_params", None), "custom_params", None)
    return Past(*params[PAST]) if isinstance(params, dict) and PAST in params else None


def restore_request(scheduler: Any, request: Any) -> None:
    give_key(request)
    if (past := past_of(request)) and not (request.finished() or request.to_finish):
        try:
            _restore(scheduler, request, past)
        except Exception as error:
            _fail(request, error)


def check_queue(original: Original, scheduler: Any, request: Any) -> Any:
    """A continued request was admitted before, and all of them come back at once."""
    return not past_of(request) and original(scheduler, request)


def _fail(request: Any, error: Exception) -> None:
    """End it as SGLang ends a request that is not valid, and no other with it."""
    log.error("request %s cannot be continued: %.300r", request.rid, error)
    del request.sampling_params.custom_params[PAST], request.output_ids[:]
    request.is_retracted = request.retracted_stain = False
    request.set_finish_with_abort(FAILED)


def _count_reasoning(scheduler: Any, request: Any, past: Past) -> None:
    """SGLang looks at each token in Python, so it is not shown the middle of the reasoning."""
    tokens = past.tokens()
    if (unseen := past.reasoning - 2 * _MARKER) > 0:
        tokens[_MARKER : _MARKER + unseen] = array("q", [-2])
        request.reasoning_tokens += unseen - 1
    scheduler.batch_result_processor._maybe_update_reasoning_tokens(request, tokens.tolist())


def _restore(scheduler: Any, request: Any, past: Past) -> None:
    request.output_ids.extend(tokens := past.tokens())
    request.is_retracted = request.retracted_stain = True
    _count_reasoning(scheduler, request, past)
    if request.grammar is not None:
        for token in tokens:
            request.grammar.accept_token(token)
    if request.return_logprob:  # places only: the HTTP server has the values
        request.logprob_start_len, request.input_logprob_sent = -1, True
        logprobs = request.logprob
        logprobs.input_token_logprobs_val, logprobs.input_token_logprobs_idx = [], []
        logprobs.output_token_logprobs_val += [0.0] * len(tokens)
        logprobs.output_token_logprobs_idx += tokens
        for kind, wanted in (
            ("top", logprobs.top_logprobs_num),
            ("token_ids", logprobs.token_ids_logprob),
        ):
            for part in ("val", "idx") if wanted else ():
                getattr(logprobs, f"output_{kind}_logprobs_{part}").extend([] for _ in tokens)
    if past.sent:
        versions.detokenize_from(request, past.context, past.sent)


def shorten_context(original: Original, request: Any, **kwargs: Any) -> Any:
    """1.0 would give its detokeniser all that it has skipped."""
    if not ((past := past_of(request)) and past.sent and kwargs.get("output_prefix_len")):
        return original(request, **kwargs)
    (header := original(request)).prompt_tail_ids[:] = request.output_ids[past.context : past.sent]
    return header


def restore_penalties(original: Original, orchestrator: Any, *args: Any, **kwargs: Any) -> None:
    original(orchestrator, *args, **kwargs)
    for row, request in enumerate(orchestrator.reqs() if orchestrator.is_required else ()):
        if past_of(request):
            versions.count_penalties(orchestrator, row, request, overlapped)
