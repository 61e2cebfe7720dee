"""Run in an engine's environment: take away each hook's target in turn."""

import importlib
import pkgutil
import sys
from contextlib import ExitStack, suppress
from unittest import mock

from shadow_core.base.errors import ShadowError

for part in ("command", "patches"):
    hooks = importlib.import_module(f"shadow_plugins.{sys.argv[1]}.{part}").HOOKS
    hooks.check()
    for hook in hooks.table:
        with ExitStack() as removed:
            for module, path in hook.places():
                owner, _, name = path.rpartition(".")
                with suppress(AttributeError):
                    target = pkgutil.resolve_name(f"{module}:{owner}")
                    removed.enter_context(mock.patch.object(target, name, None))
            try:
                hooks.check()
            except ShadowError as error:
                assert hook.target in str(error) and hooks.engine in str(error), error
            else:
                raise AssertionError(f"{hook.target} was not missed")
