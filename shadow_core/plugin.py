"""What each plugin's entry point does. It runs in every process of every start of its engine.

A plugin is a package with `command.HOOKS`, which add our options and start a worker, and
`table.HOOKS`, which are installed only inside a worker's engines.
"""

import functools
import importlib
import os

from shadow_core.settings import MEMBER_VARIABLE


@functools.cache
def activate(package: str) -> None:
    importlib.import_module(f"{package}.command").HOOKS.install()
    if MEMBER_VARIABLE in os.environ:
        from shadow_core.engine import member

        member.install(importlib.import_module(f"{package}.table").HOOKS)
