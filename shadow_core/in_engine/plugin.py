"""What the core does with a plugin. It runs in every process of every start of an engine.

A plugin is a package with `DISTRIBUTION`, the name of its engine's package, and these modules:

    patches     `COMMAND_LINE`, the hooks of every start, and `table()`, all hooks
    attributes  `ATTRIBUTES`, what it relies on in the engine besides the targets of its hooks
    versions    `CHECKED`, the versions of the engine that it was checked against
"""

import functools
import importlib
import os
from typing import Any

from shadow_core.base.errors import ShadowError
from shadow_core.base.settings import IN_ENGINE_VARIABLE
from shadow_core.in_engine.hooks import Hooks

_package: str
_hooks: Hooks


def _part(package: str, name: str) -> Any:
    return importlib.import_module(f"{package}.{name}")


def load(package: str, whole: bool = True) -> Hooks:
    """A plugin's hooks, or only those on the command line. None of them is installed."""
    patches = _part(package, "patches")
    return Hooks(
        importlib.import_module(package).DISTRIBUTION,
        _part(package, "versions").CHECKED,
        patches.table() if whole else patches.COMMAND_LINE,
    )


@functools.cache
def activate(package: str) -> None:
    """A plugin's entry point calls this. Outside a worker it only watches the command line."""
    global _package, _hooks
    in_engine = IN_ENGINE_VARIABLE in os.environ
    _package, _hooks = package, load(package, whole=in_engine)
    if in_engine:
        from shadow_core.in_engine import keeper_link

        keeper_link.install(_hooks)
    else:
        _hooks.install()


def hooks() -> Hooks:
    """Those that are installed in this process."""
    return _hooks


@functools.cache
def checked(package: str | None = None) -> Hooks:
    """All of a plugin's hooks, if the installed engine has every attribute that it relies on."""
    from shadow_core.in_engine.attributes import Source

    package = package or _package
    whole = load(package)
    if source := Source.of(whole.distribution):
        missing = source.missing(_part(package, "attributes").ATTRIBUTES, whole.version)
        missing += [
            h.target for h in whole.table if h.one_object and not source.has_any(h.places())
        ]
        if missing:
            are = "are" if missing[1:] else "is"
            raise ShadowError(f"{', '.join(missing)} {are} missing from {whole.engine}")
    return whole
