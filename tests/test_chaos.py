import pytest

from tests import chaos


@pytest.mark.slow
def test_a_short_chaos_run(standin):
    result = chaos.run(standin("--shadow-hang-timeout", 2, patience=60), count=20, seed=1)
    assert result["failovers"] > 0 and result["answers"]["right"] > 10
    assert result["culprits"]
