"""The bound on what is stored, through takeovers and a folder that takes no files."""

import random
import resource
import shutil
from contextlib import contextmanager

import pytest

from shadow_core.base.folder import Folder
from shadow_core.in_engine.streams.shelf import Shelf

MAX_BYTES, MAX_COUNT = 1000, 8
KEYS = [*map(str, range(16)), "../up", "", "\ud800", "x" * 5000]


@contextmanager
def full_disk():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("seed", range(10))
def test_it_keeps_the_most_recently_used_that_fit(tmp_path, seed):
    chance, folder, model = random.Random(seed), tmp_path / "shelf", {}
    shelf = Shelf(folder, MAX_BYTES, MAX_COUNT)
    for _ in range(300):
        key, draw = chance.choice(KEYS), chance.random()
        if draw < 0.5:
            data = chance.randbytes(chance.choice([1, 1, 30, 30, 150, 400, MAX_BYTES + 1]))
            shelf.put(key, data)
            model.pop(key, None)
            if len(data) <= MAX_BYTES:
                model[key] = data
            while len(model) > MAX_COUNT or sum(map(len, model.values())) > MAX_BYTES:
                del model[next(iter(model))]
        elif draw < 0.85:
            assert shelf.get(key) == model.get(key)
            if key in model:
                model[key] = model.pop(key)
        elif draw < 0.9:
            shelf.discard(key)
            model.pop(key, None)
        else:
            shelf = Shelf(folder, MAX_BYTES, MAX_COUNT)
            shelf.adopt(shelf.survey())
        assert sorted(path.read_bytes() for path in folder.glob("*")) == sorted(model.values())


def test_what_is_stored_before_the_survey_is_the_newest(tmp_path):
    Shelf(tmp_path, MAX_BYTES, 1).put("old", b"old")
    shelf = Shelf(tmp_path, MAX_BYTES, 1)
    assert shelf.get("old") == b"old"
    shelf.put("new", b"new")
    shelf.adopt(shelf.survey())
    assert [shelf.get("old"), shelf.get("new")] == [None, b"new"]


def test_on_a_full_disk_values_wait_in_memory_and_no_stale_one_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr("shadow_core.in_engine.streams.shelf.log.disabled", True)
    shelf, successor = (Shelf(tmp_path, MAX_BYTES, 2) for _ in range(2))
    shelf.put("a", b"stale")
    with full_disk():
        for key in "bca":
            shelf.put(key, b"fresh")
    assert [shelf.get(key) for key in "bca"] == [None, b"fresh", b"fresh"]
    assert list(tmp_path.iterdir()) == []
    shelf.put("d", b"room again")
    assert [successor.get(key) for key in "ad"] == [b"fresh", b"room again"]


def test_a_deleted_workers_folder_is_not_made_again(tmp_path):
    folder = Folder.create(tmp_path / "worker")
    shelf = Shelf(folder.responses, MAX_BYTES, MAX_COUNT)
    shelf.put("a", b"text")
    folder.remove_responses()
    assert shelf.get("a") is None
    shutil.rmtree(folder.path)
    shelf.put("b", b"text")
    assert shelf.get("b") == b"text" and not folder.path.exists()
