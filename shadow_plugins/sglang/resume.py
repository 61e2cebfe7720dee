"""In the scheduler: a continued request is one that was retracted elsewhere."""

from typing import Any

from shadow_core.base.logs import log
from shadow_core.in_engine.hooks import Original
from shadow_plugins.sglang import versions
from shadow_plugins.sglang.keys import give_key

TOKENS = "shadow_engine_tokens"  # in a request's custom_params: what it has generated already
FAILED = "the request could not be continued after its engine died"

overlapped = False  # whether a 0.5 scheduler runs a step ahead of its results


def _tokens(request: Any) -> list[int]:
    params = request.sampling_params.custom_params
    return list(params.get(TOKENS, ())) if isinstance(params, dict) else []


def is_continued(message: Any) -> bool:
    """For anything that the scheduler receives."""
    params = getattr(getattr(message, "sampling_params", None), "custom_params", None)
    return isinstance(params, dict) and TOKENS in params


def restore_request(scheduler: Any, request: Any) -> None:
    give_key(request)
    if (tokens := _tokens(request)) and not (request.finished() or request.to_finish):
        try:
            _restore(scheduler, request, tokens)
        except Exception as error:
            _fail(request, error)


def check_queue(original: Original, scheduler: Any, request: Any) -> Any:
    """A continued request was admitted before, and all of them come back at once."""
    return not _tokens(request) and original(scheduler, request)


def _fail(request: Any, error: Exception) -> None:
    """End it as SGLang ends a request that is not valid, and no other with it."""
    log.error("request %s cannot be continued: %.300r", request.rid, error)
    del request.sampling_params.custom_params[TOKENS], request.output_ids[:]
    request.is_retracted = request.retracted_stain = False
    request.set_finish_with_abort(FAILED)


def _restore(scheduler: Any, request: Any, tokens: list[int]) -> None:
    request.output_ids.extend(tokens)
    request.is_retracted = request.retracted_stain = True
    scheduler.batch_result_processor._maybe_update_reasoning_tokens(request, tokens)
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


def restore_penalties(original: Original, orchestrator: Any, *args: Any, **kwargs: Any) -> None:
    original(orchestrator, *args, **kwargs)
    for row, request in enumerate(orchestrator.reqs() if orchestrator.is_required else ()):
        if _tokens(request):
            versions.count_penalties(orchestrator, row, request, overlapped)
