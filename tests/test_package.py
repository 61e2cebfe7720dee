"""The source archive and the wheel are whole, with no help from the checkout."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.harness import ROOT, program
from tests.plugins import setups, tiny_model

pytestmark = pytest.mark.slow


def uv(*words):
    env = os.environ | {"UV_SYSTEM_CERTS": "1"}
    subprocess.run([program("dev", "uv"), "-q", *words], check=True, cwd=ROOT, env=env)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The unpacked source archive, and the wheel that was built from it."""
    out = tmp_path_factory.mktemp("dist")
    uv("build", "--python", sys.executable, "--out-dir", out)
    (archive,), (wheel,) = out.glob("*.tar.gz"), out.glob("*.whl")
    shutil.unpack_archive(archive, out)
    return out / archive.name.removesuffix(".tar.gz"), wheel


def test_the_archives_have_every_module_and_the_metadata(built):
    source, wheel = built
    modules = {str(path.relative_to(ROOT)) for path in ROOT.glob("shadow_*/**/*.py")}
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {name for name in names if name.endswith(".py")} == modules
    assert "shadow_engine.pth" in names
    assert [path.name for path in source.glob(".*")] == [".gitignore"]
    assert (source / "examples" / "demo.py").exists() and (source / "Makefile").exists()

    (package,) = importlib.metadata.distributions(path=[str(wheel)])
    for field in ("Summary", "Description", "Requires-Python", "Keywords", "Classifier"):
        assert package.metadata[field]
    groups = {"console_scripts", "sglang.srt.plugins", "vllm.general_plugins"}
    assert package.entry_points.groups == groups


@pytest.mark.engine
@pytest.mark.extended
def test_the_demo_runs_from_the_installed_wheel(built, spawn, tmp_path):
    """A new environment borrows vLLM. A borrowed folder's link to the checkout is not followed."""
    (source, wheel), vllm, venv = built, program("vllm", "vllm"), tmp_path / "venv"
    uv("venv", "--python", program("vllm", "python"), venv)
    uv("pip", "install", "--python", venv, "--no-deps", wheel)
    (ours,), (theirs,) = (home.glob("lib/*/site-packages") for home in (venv, vllm.parents[1]))
    (ours / "engine.pth").write_text(str(theirs))
    python, script = venv / "bin" / "python", venv / "bin" / "vllm"
    script.write_text(f"#!{python}\n" + vllm.read_text())
    script.chmod(0o755)
    for package in source.glob("shadow_*"):
        shutil.rmtree(package)
    tiny_model.write()

    def run(*words):
        env = setups.ENV | setups.QUICK_START | {"PYTHONPATH": ""}
        process = spawn("env", "--chdir", tmp_path, python, *words, env=env)
        assert process.process.wait(setups.PATIENCE) == 0
        return process.log

    assert str(ours) in run("-c", "import shadow_core; print(shadow_core.__file__)")
    assert "$ shadow-engine drill" in run(source / "examples" / "demo.py", tiny_model.PATH)
