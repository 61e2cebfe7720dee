"""All that differs between the versions of vLLM."""

import argparse
import math
import os
from typing import Any

CHECKED = ("0.26.0", "0.32.0", "0.35.0")

_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_RENDERER = "vllm.renderers.base:BaseRenderer"
# Hook targets that were renamed.
GRAMMAR_READY = (
    f"{_SCHEDULER}._try_promote_blocked_waiting_request"
    f"|{_SCHEDULER}._handle_blocked_waiting_request"
)
TOKENIZE = f"{_RENDERER}._tokenize_text_prompt_async|{_RENDERER}._tokenize_prompt_async"

RECURRENT = "Mamba"  # the kind of cache of every recurrent layer, Mamba's or not
CONTEXT = 32  # tokens before a token that can affect its text


def has_first_runner() -> bool:
    """0.35 has only the second model runner."""
    from shadow_core.in_engine.attributes import Source

    source = Source.of("vllm")
    return source is not None and source.file("vllm.v1.worker.gpu_input_batch") is not None


def logging_of(args: argparse.Namespace) -> tuple[str | None, str | None]:
    """The file that configures the log, and the formatter that is used without one."""
    config = getattr(args, "logging_config", None)  # 0.26 has none
    file = getattr(args, "log_config_file", None) or getattr(config, "pylogging_config_file", None)
    return file or os.environ.get("VLLM_LOGGING_CONFIG_PATH"), getattr(config, "formatter", None)


def give_up_kv_mapping(args: argparse.Namespace) -> None:
    """0.35 maps KV pages itself, unless it is told not to."""
    if hasattr(args, "enable_extensible_kv_cache"):
        args.enable_extensible_kv_cache = False


def is_choosing_grammar_backend(manager: Any) -> bool:
    """Before 0.35 the first request with a grammar chooses the backend for all that follow."""
    return getattr(manager, "backend", True) is None


def limits_queue(llm: Any) -> bool:
    """Only versions that have `check_admission` can."""
    config = llm.scheduler_config
    return (config.max_num_queued_reqs, config.max_num_queued_tokens) != (None, None)


def tokenized(renderer: Any, prompt: Any) -> Any:
    """What `TOKENIZE` returns for a whole prompt. 0.35 adds whether it was truncated."""
    return (prompt, False) if hasattr(renderer, "_tokenize_text_prompt_async") else prompt


def tokens_of(tokenized: Any) -> Any:
    return (tokenized[0] if isinstance(tokenized, tuple) else tokenized)["prompt_token_ids"]


def for_core(request: Any) -> Any:
    """A request as an engine core reads it. 0.35's reads the prompt only as an array."""
    import vllm.v1.engine.core_client as core_client

    is_packed = hasattr(core_client, "_with_packed_prompt")
    return core_client._with_packed_prompt(request) if is_packed else request


def shorten_context(detokenizer: Any, request: Any) -> None:
    """Before 0.35 the first token's text costs two decodings of the whole prompt."""
    if hasattr(detokenizer, "stream") and len(request.prompt_token_ids or ()) > CONTEXT:
        tail, skip = list(request.prompt_token_ids[-CONTEXT:]), detokenizer.skip_special_tokens
        if detokenizer.tokenizer.decode(tail, skip):
            detokenizer.stream = type(detokenizer.stream)(ids=tail, skip_special_tokens=skip)


def advance_grammar(manager: Any, request: Any, token: int) -> bool:
    if hasattr(manager, "accept_tokens"):
        request.append_output_token_ids(token)
        return bool(manager.accept_tokens(request, [token]))
    manager.should_fill_bitmask(request)  # 0.26: this notes whether the prompt ended the reasoning
    request.num_computed_tokens = request.num_tokens  # and this tells it which token is new
    request.append_output_token_ids(token)
    tokens = manager.should_advance(request) and manager.trim_reasoning_for_advance(
        request, [token]
    )
    request.num_computed_tokens = 0
    grammar = request.structured_output_request.grammar
    return not tokens or bool(grammar.accept_tokens(request.request_id, tokens))


def kinds_of(group: Any) -> set[str]:
    """The kinds of cache in a group of layers. A window is one kind, latent or not."""
    if hasattr(group, "manager_config"):  # 0.35 names a kind by its manager
        return {group.manager_config.manager_cls.__name__.removesuffix("Manager")}
    names = (type(spec).__name__ for spec in _specs(group).values())
    return {name.removesuffix("Spec").removesuffix("MLA") for name in names}


def _specs(group: Any) -> Any:
    return getattr(described := _described(group), "kv_cache_specs", {"": described})


def block_sizes(groups: list[Any]) -> list[int]:
    return [_described(group).block_size for group in groups]


def is_cacheable(group: Any) -> bool:
    """In 0.26 every group is."""
    return bool(getattr(_described(group), "prefix_cacheable", True))


def _described(group: Any) -> Any:
    """What a group's layers have in common. 0.35 keeps that in the group itself."""
    return group if hasattr(group, "manager_config") else group.kv_cache_spec


def mislabels_states(cache_config: Any, groups: list[Any]) -> bool:
    """In 0.32, a step that starts within a block and saves a state on its way leaves that block
    behind unfinished, and may give it the hash of a full one.
    """
    if hasattr(groups[0], "manager_config"):
        return False
    return any(
        getattr(spec, "num_prefill_checkpoint_blocks", 0)
        and spec.block_size > (cache_config.prefix_match_unit or math.gcd(*block_sizes(groups)))
        for group in groups
        for spec in _specs(group).values()
    )


def mislabels_drafted_states() -> bool:
    """With a drafter, 0.26 may end a step within a prompt's last two blocks, and then gives that
    state the hash of the block's end.
    """
    import vllm

    return bool(vllm.__version_tuple__ < (0, 32))


def recurrent_mode(cache_config: Any) -> str:
    """How recurrent state is cached, if prefixes are. 0.35 has only one way."""
    return getattr(cache_config, "mamba_cache_mode", "align")


def chunks_of(offloading_spec: Any) -> int:
    """0.26 calls them blocks."""
    spec = offloading_spec
    return int(spec.num_chunks if hasattr(spec, "num_chunks") else spec.num_blocks)


def use_up_chunks(manager: Any) -> int:
    """Leave the manager of offloading only its free list. Returns how many chunks there are."""
    if hasattr(manager, "_num_chunks"):
        manager._num_allocated_chunks = manager._num_chunks
        return int(manager._num_chunks)
    manager._num_allocated_blocks = manager._num_blocks
    return int(manager._num_blocks)


def cause_of_store() -> dict[str, Any]:
    """0.35 asks why a chunk is offloaded."""
    from vllm.v1.kv_offload import base

    return {"trigger": base.StoreTrigger.ON_COMPUTE} if hasattr(base, "StoreTrigger") else {}
