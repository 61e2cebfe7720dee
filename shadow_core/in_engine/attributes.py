"""Whether an engine still has the attributes that its plugin relies on.

The answer comes from the engine's source files, of which none is imported. So it needs no GPU and
no running engine, and it covers attributes that exist only on objects.

A plugin declares a mapping from an owner to names parted by spaces:

    "package.module:Class"     its methods, fields and what it assigns to `self`, or inherits
    "package.module:function"  its parameters; also "package.module:Class.method"
    "package.module:"          the module's own names

    name          every version has it
    old|new       every version has one of these; an owner may have alternatives too
    name>=1.0     these versions have it; also name<1.0
    name?         the plugin is right whether or not it is there
"""

import ast
import functools
import importlib.util
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

Declared = Mapping[str, str]

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_ENTRY = re.compile(r"([\w|]+)(?:(\?)|(>=|<)([\d.]+))?")


def release(version: str) -> tuple[int, ...]:
    """A version's leading numbers, so that a release candidate counts as its release."""
    numbers = re.match(r"[\d.]*", version)
    return tuple(int(part) for part in numbers[0].split(".") if part) if numbers else ()


def entries(declared: Declared, version: str) -> Iterator[tuple[str, list[str], bool]]:
    """Each owner, with the alternatives for one name and whether this version must have one."""
    for owner, text in declared.items():
        for word in text.split():
            entry = _ENTRY.fullmatch(word)
            assert entry, f"cannot read {word!r} of {owner}"
            names, optional, relation, bound = entry.groups()
            applies = not relation or (release(version) >= release(bound)) == (relation == ">=")
            yield owner, names.split("|"), applies and not optional


def _statements(body: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Those of one scope, with what lies in its `if`, `try` and `with` blocks."""
    for node in body:
        yield node
        if not isinstance(node, ast.ClassDef | _Function):
            for block in ("body", "orelse", "handlers", "finalbody"):
                yield from _statements(getattr(node, block, ()))


def _scope(body: Iterable[ast.AST]) -> dict[str, ast.AST]:
    """The statement that binds each name of a module or class."""
    bound: dict[str, ast.AST] = {}
    for node in _statements(body):
        if isinstance(node, ast.ClassDef | _Function):
            bound[node.name] = node
        elif isinstance(node, ast.Import | ast.ImportFrom):
            bound |= {alias.asname or alias.name: node for alias in node.names}
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for part in ast.walk(target):
                    if isinstance(part, ast.Name):
                        bound.setdefault(part.id, node)
    return bound


def _members(owner: ast.ClassDef) -> set[str]:
    return {*_scope(owner.body)} | {
        node.attr
        for node in ast.walk(owner)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and isinstance(node.value, ast.Name)
        and node.value.id == "self"
    }


class Source:
    """The source of the packages in one folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._module, self._members = functools.cache(self._parse), functools.cache(_members)

    @classmethod
    def of(cls, package: str) -> "Source | None":
        """None if the package was installed without its source."""
        spec = importlib.util.find_spec(package)
        origin = Path(spec.origin) if spec and spec.origin else None
        return cls(origin.parent.parent) if origin and origin.suffix == ".py" else None

    def file(self, module: str) -> Path | None:
        path = self._folder.joinpath(*module.split("."))
        return next(filter(Path.is_file, (path / "__init__.py", path.with_suffix(".py"))), None)

    def missing(self, declared: Declared, version: str) -> list[str]:
        return [
            f"{owner}{'.' * (not owner.endswith(':'))}{'|'.join(names)}"
            for owner, names, needed in entries(declared, version)
            if needed and not any(self.has(at, name) for at in owner.split("|") for name in names)
        ]

    def has_any(self, places: Iterable[tuple[str, str]]) -> bool:
        """Whether one of a hook's targets is there."""
        parts = ((module, *path.rpartition(".")) for module, path in places)
        return any(self.has(f"{module}:{owner}", name) for module, owner, _, name in parts)

    def has(self, owner: str, name: str) -> bool:
        module, path = owner.split(":")
        if not path:
            return name in self._module(module)
        outer, _, inner = path.partition(".")
        for node in self._lineage(module, outer):
            if inner and isinstance(node, ast.ClassDef):
                if not isinstance(part := _scope(node.body).get(inner), _Function | ast.ClassDef):
                    continue
                node = part
            if isinstance(node, _Function):
                return any(getattr(arg, "arg", None) == name for arg in ast.walk(node.args))
            if name in self._members(node):
                return True
        return False

    def _parse(self, module: str) -> dict[str, ast.AST]:
        file = self.file(module)
        return _scope(ast.parse(file.read_bytes()).body) if file else {}

    def _lineage(
        self, module: str, name: str, depth: int = 0
    ) -> Iterator[ast.ClassDef | _Function]:
        """A definition, wherever the module imports it from, and then the classes it inherits."""
        node = self._module(module).get(name) if depth < 16 else None
        parents: list[ast.expr] = []
        if isinstance(node, ast.ImportFrom):
            file = self.file(module)
            package = module if file and file.stem == "__init__" else module.rpartition(".")[0]
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            real = next(a.name for a in node.names if (a.asname or a.name) == name)
            if origin.partition(".")[0] == module.partition(".")[0]:
                yield from self._lineage(origin, real, depth + 1)
        elif isinstance(node, ast.ClassDef | _Function):
            yield node
            parents = node.bases if isinstance(node, ast.ClassDef) else []
        elif isinstance(node, ast.Assign):
            parents = [node.value]
        for parent in parents:
            parent = parent.value if isinstance(parent, ast.Subscript) else parent
            if isinstance(parent, ast.Name):
                yield from self._lineage(module, parent.id, depth + 1)
