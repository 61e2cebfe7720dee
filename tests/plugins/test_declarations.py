"""A plugin declares all that it patches and all that it uses, and what is missing is named."""

import ast
import importlib
import json
import re
import subprocess
import sys

import pytest

from shadow_core.in_engine.attributes import Source, entries
from tests.harness import ROOT, program
from tests.plugins.engine_names import used_by_plugins

PLUGINS = ("sglang", "trtllm", "vllm")
# What plugins call on the tensors, containers, queues and tokenisers that an engine holds.
NOT_THE_ENGINES = """
    __name__ any append astype clear cpu cuda data_ptr decode detail endswith expand extend flatten
    from_numpy get index index_add_ is_available is_cuda isdecimal items itemsize keys long name
    nan_to_num_ numpy partition poll pop put_nowait query removeprefix removesuffix rpartition split
    startswith strip tensor to tolist type update values view
"""

SOURCE = {
    "engine/__init__.py": "",
    "engine/parts/__init__.py": "from .pool import Pool as BlockPool",
    "engine/base.py": """
class Base:
    field: int
    def grow(self, by, *, quietly): ...
""",
    "engine/parts/pool.py": """
from ..base import Base
try:
    LIMIT = 1
except ImportError:
    pass
class Pool(Base):
    def __init__(self, other):
        self.free, self.used = [], []
        other.foreign = self.only_read
""",
}


@pytest.fixture
def source(tmp_path):
    for name, text in SOURCE.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return Source(tmp_path)


def test_attributes_are_found_through_imports_and_base_classes(source):
    declared = {
        "engine.parts:BlockPool": "free used field grow gone|free gone? gone>=2.1 gone<2",
        "engine.gone:Pool|engine.parts.pool:Pool": "free",
        "engine.parts.pool:Pool.grow": "by quietly",
        "engine.parts.pool:": "LIMIT",
    }
    assert source.missing(declared, "2.0.9rc1+cpu") == []


@pytest.mark.parametrize(
    ("owner", "name", "said"),
    [
        ("engine.parts:BlockPool", "foreign", "engine.parts:BlockPool.foreign"),
        ("engine.parts:BlockPool", "only_read", "engine.parts:BlockPool.only_read"),
        ("engine.parts:BlockPool", "a|b", "engine.parts:BlockPool.a|b"),
        ("engine.parts:BlockPool", "a>=2.0", "engine.parts:BlockPool.a"),
        ("engine.parts:BlockPool", "a<2.1", "engine.parts:BlockPool.a"),
        ("engine.base:Base.grow", "field", "engine.base:Base.grow.field"),
        ("engine.base:Pool", "free", "engine.base:Pool.free"),
        ("engine.gone:", "LIMIT", "engine.gone:LIMIT"),
    ],
)
def test_a_missing_attribute_is_named(source, owner, name, said):
    assert source.missing({owner: name}, "2.0.9rc1+cpu") == [said]


@pytest.mark.slow
def test_every_attribute_that_a_plugin_uses_is_declared():
    used = used_by_plugins()
    assert sorted(used) == [*PLUGINS] and len(used["vllm"]) > 100
    for plugin, places in used.items():
        declared = importlib.import_module(f"shadow_plugins.{plugin}.attributes").ATTRIBUTES
        known = {name for _, names, _ in entries(declared, "0") for name in names}
        known |= {*NOT_THE_ENGINES.split(), "load_weights"}  # which is a hook's target
        ours = {name for name in places if name.startswith("shadow_")}
        assert {name: places[name] for name in places.keys() - known - ours} == {}


@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_plugin_patches_only_through_its_table(plugin):
    for file in (ROOT / "shadow_plugins" / plugin).glob("*.py"):
        calls = (node for node in ast.walk(ast.parse(file.read_text())) if type(node) is ast.Call)
        called = {getattr(call.func, "id", None) for call in calls}
        assert "setattr" not in called and ("Hook" in called) == (file.name == "patches.py"), file


@pytest.mark.parametrize("plugin", PLUGINS)
def test_without_the_flag_only_the_command_line_is_loaded(plugin):
    code = "import sys, json; from shadow_core.in_engine import plugin; "
    code += f"plugin.activate('shadow_plugins.{plugin}'); print(json.dumps([*sys.modules]))"
    loaded = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT))
    assert not {"aiohttp", "msgspec", "numpy", "psutil", "uvloop"} & {*loaded}
    inside = {
        name.rpartition(".")[2] for name in loaded if re.search(rf"(engine|{plugin})\.", name)
    }
    assert inside == {"command", "hooks", "patches", "plugin", "versions"}


@pytest.mark.engine
@pytest.mark.parametrize(
    ("engine", "file", "name", "said"),
    [
        ("vllm", "v1/engine/core.py", "batch_queue_size", "EngineCoreProc.batch_queue_size"),
        ("sglang", "managers/scheduler.py", "flush_wrapper", "Scheduler.flush_wrapper"),
    ],
)
@pytest.mark.extended
def test_an_attribute_that_a_real_engine_has_lost_is_named(tmp_path, engine, file, name, said):
    python = program(engine, "python")
    (installed,) = python.parent.parent.glob(f"lib/python*/site-packages/{engine}")
    subprocess.run(["cp", "-rs", installed.resolve(), tmp_path / engine], check=True)
    (changed,) = [p for p in (tmp_path / engine / up / file for up in ("", "srt")) if p.exists()]
    text = changed.read_text()
    changed.unlink()
    changed.write_text(text.replace(name, "renamed"))
    command = [python, "-m", "shadow_core.in_engine.check", f"shadow_plugins.{engine}"]
    env = {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert re.fullmatch(rf"verdict: \S+:{said} is missing from {engine} \S+", result.stderr.strip())
