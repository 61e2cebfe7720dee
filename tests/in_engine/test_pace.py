"""When a step counts as late, on a clock that the test moves."""

import math
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shadow_core.in_engine import pace
from shadow_core.in_engine.pace import ENOUGH_STEPS, Pace


class Engine:
    def __init__(self, patch):
        self.now = self.due = 0.0
        patch.setattr(pace, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.pace = Pace(self, on_gpu=True)

    def beat(self, *_):
        pass

    def expect_step(self, by):
        self.due = by

    def run(self, seconds, *step):
        """Returns how long the step was given, or None for the hang timeout."""
        self.pace.step_issued(*step)
        given = self.due - self.now if self.due < math.inf else None
        self.now += seconds
        self.pace.step_finished()
        return given


def test_a_step_is_judged_only_by_its_like(monkeypatch):
    engine = Engine(monkeypatch)
    assert [engine.run(0.25, 64, 9000) for _ in range(ENOUGH_STEPS)] == [None] * ENOUGH_STEPS
    assert engine.run(0.25, 100, 15_000) == 2.5 and engine.due == 0
    for unlike in ((8192, 9000), (64, 900_000), (64, 9000, False)):
        assert engine.run(0.01, *unlike) is None
    engine.pace.step_issued(64, 9000)
    engine.pace.allow(600)
    assert engine.due == math.inf


@given(st.lists(st.tuples(st.integers(1, 8), st.floats(1, 9.9), st.floats(0, 99)), min_size=50))
def test_steps_that_vary_less_than_tenfold_are_never_late(steps):
    with pytest.MonkeyPatch.context() as patch:
        engine = Engine(patch)
        for tokens, seconds, idle in steps:
            engine.now += idle
            given = engine.run(seconds, tokens)
            assert given is None or seconds < given < 100
