"""vLLM's entry point. Without the flag it only adds our options."""

from shadow_core.in_engine import plugin

DISTRIBUTION = "vllm"


def register() -> None:
    plugin.activate(__name__)
