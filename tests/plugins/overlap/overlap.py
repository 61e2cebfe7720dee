"""A vLLM plugin that makes its CPU build schedule a step ahead, as it does on a GPU."""

import functools


@functools.cache
def register():
    from vllm.platforms.cpu import CpuPlatform

    from shadow_plugins.vllm import first_steps

    original = CpuPlatform.check_and_update_config

    def keep_it_on(config):
        original(config)
        config.scheduler_config.async_scheduling = True
        print("scheduling a step ahead")

    CpuPlatform.check_and_update_config = staticmethod(keep_it_on)
    first_steps.IN_STEP_FOR = 2.0  # a CPU's steps are slow, and several must fall on each side
