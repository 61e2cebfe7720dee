"""In the scheduler: a continued request is one that was retracted elsewhere."""

from typing import Any

from shadow_core.in_engine.hooks import Hook, Original
from shadow_plugins.sglang.cache import give_key

TOKENS = "shadow_engine_tokens"  # in a request's custom_params: what it has generated already


def _tokens(request: Any) -> list[int]:
    params = request.sampling_params.custom_params
    return list(params.get(TOKENS, ())) if isinstance(params, dict) else []


def restore_request(original: Original, scheduler: Any, request: Any, *args: Any, **kw: Any) -> Any:
    if not request.retraction_count:
        give_key(request)
        if (tokens := _tokens(request)) and not (request.finished() or request.to_finish):
            _restore(scheduler, request, tokens)
    return original(scheduler, request, *args, **kw)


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


def restore_penalties(scheduler: Any) -> None:
    """In 0.5 a request's penalties start from nothing at each prefill. Later versions replay them.

    With overlap scheduling, 0.5 counts each token a step late, starting from the prompt's last.
    """
    import torch

    from shadow_plugins.sglang.patches import HOOKS

    def prepare(original: Original, orchestrator: Any, *args: Any, **kwargs: Any) -> None:
        original(orchestrator, *args, **kwargs)
        for row, request in enumerate(orchestrator.reqs() if orchestrator.is_required else ()):
            if not _tokens(request):
                continue
            history = list(request.output_ids)
            if scheduler.enable_overlap:
                history = [request.origin_input_ids[-1], *history[:-1]]
            ids = torch.tensor(history, device=orchestrator.device)
            for state in map(vars, orchestrator.penalizers.values()):
                if (penalty := state.get("frequency_penalties")) is not None:
                    counted = state["cumulated_frequency_penalties"][row]
                    counted.index_add_(0, ids, penalty[row].expand(len(ids)))
                for name in ("presence_penalties", "repetition_penalties"):
                    if state.get(name) is not None:
                        state[f"cumulated_{name}"][row, ids] = state[name][row]
                if state.get("len_output_tokens") is not None:
                    state["len_output_tokens"][row] = len(history)

    if HOOKS.version.startswith("0."):
        module = "sglang.srt.sampling.penaltylib.orchestrator"
        HOOKS.require(Hook(f"{module}:BatchedPenalizerOrchestrator.__init__", prepare))
