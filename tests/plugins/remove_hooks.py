"""Run in an engine's environment: take away each hook's target in turn."""

import pkgutil
import sys
from contextlib import ExitStack, suppress
from unittest import mock

from shadow_core.base.errors import ShadowError
from shadow_core.in_engine import plugin

hooks = plugin.checked(f"shadow_plugins.{sys.argv[1]}")
hooks.check()
for hook in hooks.table:
    if hook.one_object or hook.optional:  # the former are looked for in the source
        continue
    with ExitStack() as removed:
        for module, path in hook.places():
            owner, _, name = path.rpartition(".")
            with suppress(AttributeError, ImportError):
                target = pkgutil.resolve_name(f"{module}:{owner}")
                removed.enter_context(mock.patch.object(target, name, None))
        try:
            hooks.check()
        except ShadowError as error:
            assert hook.target in str(error) and hooks.engine in str(error), error
        else:
            raise AssertionError(f"{hook.target} was not missed")
