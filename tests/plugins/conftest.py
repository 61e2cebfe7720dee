"""Real engines are slow to start, so each has one stock server and one worker for a whole run.

A test that takes `engine`, `stock` or `shared` runs once for each engine and version, or for those
of one engine if it is marked `vllm` or `sglang`. Every takeover costs another start, so a case
should join the one in test_takeover.py. A test that causes or needs one on the shared worker is
marked `kills`, and runs after those that do not.
"""

import re
import signal

import pytest

from tests.plugins.setups import ENGINES, RealWorker, Stock

pytest.register_assert_rewrite("tests.plugins.clients", "tests.plugins.kinds")


def runs_for_each_engine(test):
    """Whether it uses the `engine` fixture, and not a parameter of its own by that name."""
    own = (re.findall(r"\w+", str(mark.args[0])) for mark in test.iter_markers("parametrize"))
    return "engine" in test.fixturenames and not any("engine" in names for names in own)


def case(engine):
    marks = [getattr(pytest.mark, engine.name), *[pytest.mark.extended] * bool(engine.version)]
    return pytest.param(engine, id=engine.venv, marks=marks)


def pytest_generate_tests(metafunc):
    if runs_for_each_engine(metafunc.definition):
        named = [e for e in ENGINES if metafunc.definition.get_closest_marker(e.name)]
        cases = [case(engine) for engine in named or ENGINES]
        metafunc.parametrize("engine", cases, indirect=True, scope="session")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    def turn(item):
        if not runs_for_each_engine(item):
            return -1, False
        kills = item.get_closest_marker("kills") is not None
        return ENGINES.index(item.callspec.params["engine"]), kills

    items.sort(key=turn)


@pytest.fixture(scope="session")
def engine(request):
    return request.param


@pytest.fixture(scope="session")
def running(engine, tmp_path_factory):
    """The shared worker, armed or not."""
    worker = RealWorker(engine.command(), tmp_path_factory.mktemp("w"), dict(engine.env))
    yield worker
    assert worker.stop(signal.SIGTERM) == 0


@pytest.fixture(scope="session")
def stock(engine, running, tmp_path_factory):
    """The shared worker's command without a shadow. The two start side by side."""
    server = Stock(engine.command(), tmp_path_factory.mktemp("s"), dict(engine.env))
    try:
        yield server.up()
    finally:
        server.stop()


@pytest.fixture
def shared(running):
    """The shared worker, serving. Requests need `setups.AUTH`."""
    running.wait_for_role("active")
    yield running
    print(running.log[-20000:])


@pytest.fixture
def serve(started, tmp_path):
    """Starts a worker of the test's own, for options that the shared one cannot have."""

    def serve(*command, **options):
        started.append(RealWorker(command, tmp_path / f"w{len(started)}", **options))
        return started[-1]

    return serve
