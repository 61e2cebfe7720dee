"""What each plugin's entry point does. It runs in every process of every start of its engine.

A plugin is a package with `command.HOOKS`, which add our options and start a worker, and
`patches.HOOKS`, which are installed only inside a worker's engines.
"""

import functools
import importlib
import os

from shadow_core.base.settings import IN_ENGINE_VARIABLE


@functools.cache
def activate(package: str) -> None:
    importlib.import_module(f"{package}.command").HOOKS.install()
    if IN_ENGINE_VARIABLE in os.environ:
        from shadow_core.in_engine import keeper_link

        keeper_link.install(importlib.import_module(f"{package}.patches").HOOKS)
