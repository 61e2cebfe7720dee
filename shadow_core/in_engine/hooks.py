"""Wrapping an engine's functions, and proving that the wrapping took effect."""

import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from shadow_core.base.errors import ShadowError

Original = Callable[..., Any]


@dataclass(frozen=True)
class Hook:
    """`wrapper(original, *args, **kwargs)` runs in place of a target, `module:Class.name`.

    Where an engine's versions differ, `target` lists the alternatives, parted by `|`.
    A `one_object` hook leaves the class alone: the plugin puts it on an object, with `attach`.
    """

    target: str
    wrapper: Callable[..., Any]
    parameters: tuple[str, ...] = ()  # the target's first parameters, where we rely on them
    fires: bool = True  # whether every start must reach it
    one_object: bool = False
    optional: bool = False  # whether all is well in an engine that has no such target
    on_demand: bool = False  # whether the engine imports its module only when it needs it
    applies: Callable[[], bool] = lambda: True  # whether this version of the engine needs it

    def places(self) -> list[tuple[str, str]]:
        return [(module, path) for module, path in (t.split(":") for t in self.target.split("|"))]


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, module: str, callback: Callable[[ModuleType], None]) -> None:
        self._module, self._callback = module, callback
        self._finding = False

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name != self._module or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_call(module: ModuleType) -> None:
            execute(module)
            self._callback(module)

        spec.loader.exec_module = execute_and_call  # type: ignore[method-assign]
        return spec


def _after_import(module: str, callback: Callable[[ModuleType], None]) -> None:
    """Call back now or once the module is imported, so that a process imports nothing extra."""
    if module in sys.modules:
        callback(sys.modules[module])
    else:
        sys.meta_path.insert(0, _AfterImport(module, callback))


class Hooks:
    """One engine's hooks in one process."""

    def __init__(self, distribution: str, checked: Sequence[str], table: Sequence[Hook]) -> None:
        self.distribution, self.checked = distribution, checked
        self.table = [hook for hook in table if hook.applies()]
        self._on_classes = [hook for hook in self.table if not hook.one_object]
        self.errors: list[ShadowError] = []  # they matter only once a shadow is asked for
        self.on_error: Callable[[ShadowError], None] = self.errors.append
        self._installed: set[str] = set()
        self._fired: set[str] = set()

    @property
    def version(self) -> str:
        return importlib.metadata.version(self.distribution)

    @property
    def engine(self) -> str:
        return f"{self.distribution} {self.version}"

    def version_warning(self) -> str | None:
        if self.version.partition("+")[0] in self.checked:
            return None
        checked = ", ".join(self.checked) or "no release"
        return f"{self.engine} is untested; the hooks were checked against {checked}"

    def install(self) -> None:
        for hook in self._on_classes:
            for module, path in hook.places():
                _after_import(module, functools.partial(self._patch, hook, path))

    def attach(
        self, owner: object, wrapper: Callable[..., Any], *first: Any, every: bool = False
    ) -> None:
        """Put the table's hook with this wrapper on an object: `wrapper(*first, original, ...)`.

        It goes on the first of its alternatives that the object has, or else on `every` one.
        """
        hook = self._with(wrapper)
        names = [path.rpartition(".")[2] for _, path in hook.places()]
        if not (names := [name for name in names if hasattr(owner, name)]):
            raise ShadowError(self._missing(hook))
        target, fired = hook.target, self._fired

        def wrapped(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            fired.add(target)
            return wrapper(*first, original, *args, **kwargs)

        for name in names if every else names[:1]:
            setattr(owner, name, functools.partial(wrapped, getattr(owner, name)))
        self._installed.add(target)

    def check(self) -> None:
        """Import every target, and name the first that is not what we rely on."""
        for hook in self._on_classes:
            if not hook.optional:
                self._locate(hook)

    def audit(self) -> dict[str, str | None]:
        """What is wrong with each hook here. A hook is sound if it is so in any one process."""
        for hook in self.table:
            if hook.on_demand:
                self._locate(hook)
        here = (
            hook
            for hook in self.table
            if hook.target in self._installed or not (hook.one_object or hook.optional)
        )
        return {hook.target: self._problem(hook, hook.fires) for hook in here}

    def require_fired(self, wrapper: Callable[..., Any]) -> None:
        """For a hook that must have fired by now, though not in every configuration."""
        if problem := self._problem(self._with(wrapper), fires=True):
            raise ShadowError(problem)

    def _with(self, wrapper: Callable[..., Any]) -> Hook:
        return next(hook for hook in self.table if hook.wrapper is wrapper)

    def _problem(self, hook: Hook, fires: bool) -> str | None:
        if hook.target not in self._installed:
            return self._missing(hook)
        if fires and hook.target not in self._fired:
            return f"the hook on {hook.target} never fired in {self.engine}"
        return None

    def _missing(self, hook: Hook) -> str:
        return f"the hook target {hook.target} is missing from {self.engine}"

    def _locate(self, hook: Hook) -> None:
        for name, path in hook.places():
            try:
                module = importlib.import_module(name)
            except ImportError:
                continue
            if self._resolve(hook, path, module):
                return
        raise ShadowError(self._missing(hook))

    def _resolve(self, hook: Hook, path: str, module: ModuleType) -> tuple[Any, str] | None:
        *parents, name = path.split(".")
        owner = functools.reduce(lambda at, part: getattr(at, part, None), parents, module)  # type: ignore[arg-type,return-value]
        if owner is None or not callable(getattr(owner, name, None)):
            return None
        if hook.parameters:
            found = tuple(inspect.signature(getattr(owner, name)).parameters)
            if found[: len(hook.parameters)] != hook.parameters:
                raise ShadowError(
                    f"the hook target {hook.target} takes ({', '.join(found)}) in {self.engine}, "
                    f"not ({', '.join(hook.parameters)})"
                )
        return owner, name

    def _patch(self, hook: Hook, path: str, module: ModuleType) -> None:
        try:
            place = self._resolve(hook, path, module)
        except ShadowError as error:
            return self.on_error(error)
        if place is None:
            if len(hook.places()) == 1 and not hook.optional:
                self.on_error(ShadowError(self._missing(hook)))
            return None
        owner, name = place
        declared = inspect.getattr_static(owner, name)
        bound = isinstance(declared, staticmethod | classmethod)
        original = declared.__func__ if bound else declared
        wrapper, target, fired = hook.wrapper, hook.target, self._fired

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            fired.add(target)
            try:
                return wrapper(original, *args, **kwargs)
            except ShadowError as error:
                self.on_error(error)
                raise

        setattr(owner, name, type(declared)(wrapped) if bound else wrapped)
        self._installed.add(target)
        return None
