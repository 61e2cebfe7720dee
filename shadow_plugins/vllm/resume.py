"""In the engine core and workers: a continued request is one that was preempted elsewhere."""

from typing import Any

from shadow_core.base.logs import log
from shadow_core.in_engine.hooks import Original
from shadow_plugins.vllm import versions, worker

TOKENS = "shadow_engine_tokens"  # in a request's extra_args: what it has generated already


def _tokens(sampling_params: Any) -> list[int]:
    extra = sampling_params and sampling_params.extra_args
    return list(extra.get(TOKENS, ())) if extra else []


def is_continued(request: Any) -> bool:
    extra = request.sampling_params and request.sampling_params.extra_args
    return bool(extra and extra.get(TOKENS))


def restore_request(original: Original, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    request = result[0]
    if tokens := _tokens(request.sampling_params):
        request.num_preemptions = 1
        request.prefill_stats = None
        if not request.use_structured_output:
            request.append_output_token_ids(tokens)
    return result


def extend(scheduler: Any, request: Any, tokens: list[int]) -> None:
    """More tokens from elsewhere, for a request that the scheduler has not been given yet."""
    request.sampling_params.extra_args[TOKENS] += tokens
    if request.use_structured_output:
        _advance_grammar(scheduler, request)
    else:
        request.append_output_token_ids(tokens)


def _advance_grammar(scheduler: Any, request: Any) -> bool:
    """Once compiled, take it through the tokens as the scheduler first did. False on failure."""
    structured = request.structured_output_request
    if structured.grammar is None or isinstance(structured.grammar, Exception):
        return True
    extra, manager = request.sampling_params.extra_args or {}, scheduler.structured_output_manager
    try:
        for token in extra.get(TOKENS, ())[request.num_output_tokens :]:
            if not versions.advance_grammar(manager, request, token):
                raise ValueError("its grammar rejects the tokens from before the takeover")
    except Exception as error:
        log.error("request %s cannot be continued: %r", request.request_id, error)
        # vLLM fails a request whose grammar did not compile, and no other with it.
        structured.grammar = error
        return False
    return True


def restore_grammar(original: Original, scheduler: Any, request: Any) -> Any:
    blocked = request.status
    ready = original(scheduler, request)
    if ready and request.use_structured_output and not _advance_grammar(scheduler, request):
        request.status = blocked
        return original(scheduler, request)
    return ready


def restore_runner_state(original: Original, state: Any, *args: Any, **kwargs: Any) -> None:
    """The first model runner takes every request that is new to it to have no output yet."""
    if not kwargs.get("output_token_ids"):
        tokens = kwargs["output_token_ids"] = _tokens(kwargs.get("sampling_params"))
        if tokens and (generator := kwargs.get("generator")) is not None:
            worker.skip_draws(generator, len(tokens))
    original(state, *args, **kwargs)
