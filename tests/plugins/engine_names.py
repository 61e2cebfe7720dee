"""The attributes that plugins use on an engine's objects, which are those that mypy sees as Any."""

from collections import defaultdict

from mypy import build, nodes, types
from mypy.find_sources import create_source_list
from mypy.options import Options
from mypy.server.subexpr import get_subexpressions

from tests.harness import ROOT

ENGINES = ("vllm", "sglang", "tensorrt_llm")


def used_by_plugins():
    """For each plugin, each name and the place where it is first used."""
    options = Options()
    options.export_types = options.preserve_asts = options.ignore_missing_imports = True
    options.incremental, options.no_site_packages = False, True
    options.mypy_path = [str(ROOT)]
    sources = create_source_list([str(ROOT / "shadow_plugins")], options)
    result = build.build(sources, options)

    def is_engines(expression):
        kind = types.get_proper_type(result.types.get(expression))
        kinds = kind.items if isinstance(kind, types.UnionType) else [kind]
        return any(
            isinstance(kind, types.AnyType)
            and not (kind.missing_import_name or "").endswith((".torch", ".np"))
            for kind in kinds
        )

    def names_in(node):
        if isinstance(node, nodes.MemberExpr) and is_engines(node.expr):
            yield node.name
        elif isinstance(node, nodes.CallExpr) and isinstance(node.callee, nodes.NameExpr):
            if node.callee.name in ("getattr", "hasattr", "setattr") and is_engines(node.args[0]):
                yield getattr(node.args[1], "value", None)
            elif node.callee.name[0].isupper() and is_engines(node.callee):
                yield from node.arg_names

    used = defaultdict(dict)
    for source in sources:
        tree = result.files[source.module]
        found = [(name, node) for node in get_subexpressions(tree) for name in names_in(node)]
        for node in tree.imports:
            if isinstance(node, nodes.ImportFrom) and node.id.startswith(ENGINES):
                found += [(name, node) for name, _ in node.names]
        for name, node in found:
            if isinstance(name, str):
                plugin = source.module.split(".")[1]
                used[plugin].setdefault(name, f"{source.module}:{node.line}")
    return used
