"""vLLM's entry point. It runs in every vLLM process, so without the flag it only adds flags."""

import functools
import os

DISTRIBUTION = "vllm"


@functools.cache
def register() -> None:
    from shadow_core.settings import MEMBER_VARIABLE
    from shadow_plugins.vllm import command

    command.HOOKS.install()
    if MEMBER_VARIABLE in os.environ:
        from shadow_core.engine import member
        from shadow_plugins.vllm.table import HOOKS

        member.install(HOOKS)
