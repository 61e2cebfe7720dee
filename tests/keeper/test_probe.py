"""The check that a shadow agrees with the first engine."""

import asyncio

import aiohttp
import pytest
from aiohttp import web

from shadow_core.keeper.probe import Probe, agree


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
    assert agree({"logprobs": [{"a": -1.0, "b": -2.0, "c": -3.0}]}, {"logprobs": [other]}) == same


def test_embeddings_agree_by_direction():
    assert agree({"vectors": [[1, 0.01]]}, {"vectors": [[1, 0]]})
    assert not agree({"vectors": [[1, 1]]}, {"vectors": [[1, 0]]})


@pytest.mark.parametrize(("on_scratch", "salts"), [(True, 2), (False, 0)])
def test_no_probe_can_hit_the_cache_on_scratch(tmp_path, on_scratch, salts):
    bodies = []

    async def complete(request):
        bodies.append(await request.json())
        return web.json_response({"choices": [{"logprobs": {"top_logprobs": [{"a": -1.0}]}}]})

    async def check():
        path = str(tmp_path / "s")
        server = await asyncio.get_running_loop().create_unix_server(web.Server(complete), path)
        async with server, aiohttp.ClientSession(connector=aiohttp.UnixConnector(path)) as session:
            return await Probe(session, on_scratch).check(None)

    assert asyncio.run(check()) == {"logprobs": [{"a": -1.0}] * 2}
    assert len({body["cache_salt"] for body in bodies if "cache_salt" in body}) == salts
