"""In the engine core and workers: a continued request is one that was preempted elsewhere."""

from typing import Any

from shadow_core.base.logs import log
from shadow_core.in_engine.hooks import Original
from shadow_plugins.vllm import versions

TOKENS = "shadow_engine_tokens"  # in a request's extra_args: what it has generated already


def _tokens(sampling_params: Any) -> list[int]:
    extra = sampling_params and sampling_params.extra_args
    return list(extra.get(TOKENS, ())) if extra else []


def restore_request(original: Original, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    request = result[0]
    if tokens := _tokens(request.sampling_params):
        request.num_preemptions = 1
        request.prefill_stats = None
        if not request.use_structured_output:
            request.append_output_token_ids(tokens)
    return result


def restore_grammar(original: Original, scheduler: Any, request: Any) -> Any:
    """Once its grammar is compiled, take it through the tokens as the scheduler first did."""
    blocked = request.status
    ready = original(scheduler, request)
    if ready and request.use_structured_output and not request.num_output_tokens:
        try:
            for token in _tokens(request.sampling_params):
                if not versions.advance_grammar(
                    scheduler.structured_output_manager, request, token
                ):
                    raise ValueError("its grammar rejects the tokens from before the takeover")
        except Exception as error:
            log.error("request %s cannot be continued: %r", request.request_id, error)
            # vLLM fails a request whose grammar did not compile, and no other with it.
            request.structured_output_request.grammar, request.status = error, blocked
            return original(scheduler, request)
    return ready


def restore_runner_state(original: Original, state: Any, *args: Any, **kwargs: Any) -> None:
    """The first model runner takes every request that is new to it to have no output yet."""
    if not kwargs.get("output_token_ids"):
        kwargs["output_token_ids"] = _tokens(kwargs.get("sampling_params"))
    original(state, *args, **kwargs)
