"""The check that a shadow agrees with the first engine."""

import asyncio
import json

import pytest

from shadow_core.keeper.probe import SMALL_STEPS, Probe, agree
from shadow_core.protocol.engine import ProbeAnswer
from shadow_core.protocol.engine_client import Response
from shadow_core.protocol.tunnel import Body


@pytest.mark.parametrize(
    ("other", "same"),
    [
        ({"a": -1.0, "b": -2.0, "c": -3.0}, True),
        ({"a": -1.1, "b": -1.9, "d": -2.95}, True),  # a tie for the last place
        ({"a": -1.0, "b": -2.5, "c": -3.0}, False),
        ({"x": -1.0, "b": -2.0, "c": -3.0}, False),
        ({"x": -3.0, "y": -3.0, "z": -3.0}, False),
        ({"a": float("nan"), "b": -2.0, "c": -3.0}, False),
    ],
)
def test_answers_agree_only_up_to_rounding(other, same):
    assert agree(ProbeAnswer([{"a": -1.0, "b": -2.0, "c": -3.0}]), ProbeAnswer([other])) == same


def test_embeddings_agree_by_direction():
    assert agree(ProbeAnswer(vectors=[[1, 0.01]]), ProbeAnswer(vectors=[[1, 0]]))
    assert not agree(ProbeAnswer(vectors=[[1, 1]]), ProbeAnswer(vectors=[[1, 0]]))


@pytest.mark.parametrize(("on_scratch", "salts"), [(True, 2), (False, 0)])
def test_no_probe_can_hit_the_cache_on_scratch(on_scratch, salts):
    bodies = []

    class Engine:
        async def fetch(self, head, body, notes):
            bodies.append(json.loads(body))
            reply = {"choices": [{"logprobs": {"top_logprobs": [{"a": -1.0}]}}]}
            return Response(200, parts=[Body(0, json.dumps(reply).encode(), False)])

    def check():
        return Probe(Engine(), None, on_scratch).check(None)

    assert asyncio.run(check()) == ProbeAnswer([{"a": -1.0}] * 2)
    assert len({body["cache_salt"] for body in bodies if "cache_salt" in body}) == salts


def small_steps(first_tokens, has_experts):
    bodies = []

    class Engine:
        async def fetch(self, head, body, notes):
            bodies.append(json.loads(body))

    asyncio.run(Probe(Engine(), None, True).try_small_steps(has_experts))
    assert len({body["cache_salt"] for body in bodies}) == len(bodies)
    return [len(body["prompt"].split()) + first_tokens for body in bodies]


@pytest.mark.parametrize("first_tokens", [0, 1])
def test_small_steps_are_of_both_kinds_that_triton_tells_apart(first_tokens):
    steps = small_steps(first_tokens, has_experts=False)
    assert {step for step in steps if step % 16 == 0} == {*SMALL_STEPS}
    assert sum(step % 2 for step in steps) == len(SMALL_STEPS)


@pytest.mark.parametrize("first_tokens", [0, 1])
def test_with_experts_every_kind_of_step_up_to_256_tokens_is_tried(first_tokens):
    def kind(tokens):
        block = min(max((2 * tokens - 1).bit_length(), 4), 7)
        return block, -(-tokens // 32), tokens % 16 == 0, tokens % 4

    tried = {*map(kind, small_steps(first_tokens, has_experts=True))}
    assert {*map(kind, range(2, 257))} <= tried
