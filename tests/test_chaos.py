import pytest

from tests import chaos


@pytest.mark.slow
def test_a_short_chaos_run(standin, tmp_path):
    worker = standin("--shadow-hang-timeout", 2, patience=60, spare=True)
    result = chaos.run(worker, count=20, seed=1, bad_step=tmp_path / "quirk.step")
    assert result["failovers"] > 0 and result["answers"]["right"] > 10
    assert result["culprits"]
