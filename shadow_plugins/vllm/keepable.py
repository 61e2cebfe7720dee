"""Which caches may outlive an engine: those in which a full block with a hash never changes."""

from typing import Any

from shadow_plugins.vllm import versions

# A recurrent state is updated in place, but the step after a block's last token copies it to a new
# block and goes on there. So the block that gets the hash is never the running one. A step with
# drafts may pass a block's end, and then copies the state at that end back before it finishes.
_KINDS = {"FullAttention", "MLAAttention", "SlidingWindow", "ChunkedLocalAttention"}


def why_not(config: Any, groups: list[Any]) -> str | None:
    kinds = {kind for group in groups for kind in versions.kinds_of(group)}
    if others := sorted(kinds - _KINDS - {versions.RECURRENT}):
        return f"a cache of kind {', '.join(others)} cannot be kept safely"
    if not config.cache_config.enable_prefix_caching:
        return None  # no block is kept, so none can be in doubt
    if not all(map(versions.is_cacheable, groups)):
        return "a cache with layers that vLLM rebuilds at each hit cannot be kept safely"
    if versions.RECURRENT in kinds and (option := _puts_states_in_doubt(config, groups)):
        return f"recurrent state cannot be kept safely with {option}"
    return None


def _puts_states_in_doubt(config: Any, groups: list[Any]) -> str | None:
    """With these, a hash does not show that a block holds the whole of its state, for good."""
    if config.speculative_config is not None and versions.mislabels_drafted_states():
        return "speculative decoding, before vLLM 0.32"
    if getattr(config.cache_config, "use_replayssm", False):
        return "--use-replayssm"
    if (mode := versions.recurrent_mode(config.cache_config)) != "align":
        return f"--mamba-cache-mode {mode}; use align"
    if versions.mislabels_states(config.cache_config, groups):
        return "a --prefix-match-unit below its block size, in this version of vLLM"
    return None
