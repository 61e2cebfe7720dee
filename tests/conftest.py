import os

import pytest
from hypothesis import settings

from shadow_core.pages.cuda import visible_gpus
from tests.harness import STANDIN, Process, Worker

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100)
settings.load_profile("seeded")
# A worker lowers the priority of a start, which the tests that run beside it would then starve.
os.nice(19)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not visible_gpus():
            item.add_marker(pytest.mark.skip(reason="no CUDA device is visible"))


@pytest.fixture
def started(tmp_path):
    """The processes of a test, which end with it."""
    processes = []
    yield processes
    for process in processes:
        print(f"--- {process.log_path}\n{process.log[-20000:]}")
        process.stop()


@pytest.fixture
def spawn(started, tmp_path):
    def spawn(*command, env=None):
        started.append(Process(command, tmp_path / f"process-{len(started)}.log", env))
        return started[-1]

    return spawn


@pytest.fixture
def standin(started, tmp_path):
    """Starts a worker on the stand-in engine."""

    def standin(*flags, **options):
        command = [*STANDIN, "--quirks", tmp_path / "quirk", *flags]
        started.append(Worker(command, tmp_path / f"w{len(started)}", **options))
        return started[-1]

    return standin


@pytest.fixture
def worker(standin):
    worker = standin()
    worker.armed()
    return worker
