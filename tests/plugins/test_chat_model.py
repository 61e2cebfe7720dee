"""A trained chat model, whose tokenizer, template and text are what users have."""

import pytest

from tests.plugins import setups
from tests.plugins.clients import assert_a_kill_changes_no_answer
from tests.plugins.kinds import both_ways

pytestmark = [pytest.mark.engine, pytest.mark.extended]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("kind", [setups.Vllm, setups.Sglang])
def test_every_kind_of_request_survives_the_api_servers_death(serve, kind):
    engine, model = kind(), setups.downloaded(MODEL)
    worker, bodies = serve(*engine.command(model)), both_ways(engine, model=model)
    assert_a_kill_changes_no_answer(worker, bodies, lambda active: active["pids"][1])
