"""What keeps an engine's successor the same server."""

from types import SimpleNamespace

import pytest

from shadow_core.base.errors import ShadowError
from shadow_core.base.folder import Folder
from shadow_core.in_engine import identity


@pytest.fixture
def folder(tmp_path):
    return Folder.create(tmp_path / "worker")


def test_an_engine_that_differs_from_a_living_one_is_refused_by_name(folder, tmp_path):
    def start(engine, name="served"):
        (folder.engines / engine).mkdir()
        described = identity.describe({"served_model_name": [name]}, {}, [tmp_path, "a/b", None])
        identity.check(SimpleNamespace(folder=folder, engine=engine), described)

    (folder.engines / "dead").mkdir()
    (folder.engines / "dead" / "identity-1.json").write_text("{}")
    (tmp_path / "generation_config.json").write_text("{}")
    start("first")
    (tmp_path / "results.json").write_text("{}")
    (tmp_path / "generation_config.json").write_text("{}")
    start("same")
    with pytest.raises(ShadowError, match=r"have changed: --served-model-name;"):
        start("renamed", "another")
    (tmp_path / "generation_config.json").write_text('{"temperature": 2}')
    with pytest.raises(ShadowError, match=r"have changed: \S+/generation_config.json;"):
        start("edited")
