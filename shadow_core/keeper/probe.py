"""Requests that an engine answers before it parks: to check it, and to warm it up."""

import asyncio
import json
import math
import secrets
from contextlib import suppress
from typing import Any

import aiohttp

from shadow_core.base.errors import ShadowError
from shadow_core.protocol import stream_notes
from shadow_core.protocol.engine_http import BASE

PROMPTS = (
    "The lighthouse keeper counted 417 ships before the fog came in, and then",
    "def merge(left, right):\n    result = []\n    while left and right:\n",
)
# Two sound engines differ by rounding, most with FP8 experts. Wrong weights differ by far more.
LOGPROB_TOLERANCE = 0.3
MIN_COSINE = 0.99
_ERROR_EVENT = b'data: {"error"'

Answer = dict[str, Any]


def agree(ours: Answer, theirs: Answer) -> bool:
    if ours.keys() != theirs.keys():
        return False
    for a, b in zip(ours.get("logprobs", ()), theirs.get("logprobs", ()), strict=True):
        for one, other in ((a, b), (b, a)):
            floor = min(other.values())  # a token that is not listed is at most this likely
            for token, value in one.items():
                gap = abs(value - other[token]) if token in other else value - floor
                if not gap <= LOGPROB_TOLERANCE:
                    return False
        if not a.keys() & b.keys():
            return False
    for a, b in zip(ours.get("vectors", ()), theirs.get("vectors", ()), strict=True):
        product = sum(x * y for x, y in zip(a, b, strict=True))
        if not product >= MIN_COSINE * math.hypot(*a) * math.hypot(*b):
            return False
    return ours.get("texts") == theirs.get("texts")


class Probe:
    def __init__(self, session: aiohttp.ClientSession, on_scratch: bool) -> None:
        self._session, self._on_scratch = session, on_scratch
        self._model: str | None = None

    async def wait_until_up(self) -> None:
        while True:
            with suppress(aiohttp.ClientError):
                async with self._session.get(f"{BASE}/health") as response:
                    if response.ok:
                        break
            await asyncio.sleep(0.1)
        async with self._session.get(f"{BASE}/v1/models") as response:
            if not response.ok:
                raise ShadowError(f"the engine answers /v1/models with {response.status}")
            self._model = (await response.json())["data"][0]["id"]

    async def check(self, first: Answer | None) -> Answer:
        """This engine's answer, which must be the first engine's, if there has been one."""
        answer = await self._answer()
        if first is not None and not agree(answer, first):
            raise ShadowError(
                f"this engine disagrees with the first on a fixed prompt: {answer} against {first}"
            )
        return answer

    async def _answer(self) -> Answer:
        """One forward pass for each prompt. On scratch KV a second would read junk."""
        greedy = {"max_tokens": 1, "temperature": 0}
        refusals = []
        for kind, route, key, fields in (
            ("logprobs", "/v1/completions", "prompt", greedy | {"logprobs": 5}),
            ("texts", "/v1/completions", "prompt", greedy),
            ("vectors", "/v1/embeddings", "input", {}),
        ):
            bodies = ({key: prompt, **fields, **self._salt()} for prompt in PROMPTS)
            replies = [await self._post(route, body) for body in bodies]
            if all(status == 200 for status, _ in replies):
                with suppress(LookupError, TypeError):
                    return {kind: [self._extract(kind, json.loads(body)) for _, body in replies]}
            refusals.append(f"{route}: {replies[-1][0]} {replies[-1][1][:200]!r}")
        raise ShadowError(
            f"a shadow cannot be checked: the model answers no probe ({'; '.join(refusals[1:])})"
        )

    def _salt(self) -> dict[str, str]:
        """A cache hit would read junk too, and one shared first token is enough for a hit."""
        return {"cache_salt": secrets.token_hex(8)} if self._on_scratch else {}

    @staticmethod
    def _extract(kind: str, reply: Any) -> Any:
        if kind == "vectors":
            return reply["data"][0]["embedding"][:256]
        choice = reply["choices"][0]
        return choice["text"] if kind == "texts" else dict(choice["logprobs"]["top_logprobs"][0])

    async def warm_up(self, *lengths: int) -> None:
        """Run the paths that a takeover needs, so that none is compiled or imported during one."""
        await asyncio.gather(*(self._stream(length, n % 2) for n, length in enumerate(lengths)))

    async def _stream(self, length: int, temperature: int) -> None:
        words = " ".join(["the"] * length)
        fields: Any = {"max_tokens": 4, "temperature": temperature, "stream": True}
        fields |= self._salt()
        if temperature:
            messages = [{"role": "user", "content": words}]
            route, fields = "/v1/chat/completions", fields | {"messages": messages, "top_p": 0.9}
        else:
            route, fields = "/v1/completions", fields | {"prompt": words}
        _, body = await self._post(route, fields, b"")
        notes = stream_notes.split(body)[1]
        if not notes or notes[0] in (stream_notes.END, stream_notes.LOST) or _ERROR_EVENT in body:
            return
        status, rest = await self._post(route, fields, notes[0])
        # A chat may fail for no fault of ours: its parsers are given tokens from scratch KV.
        if not temperature and (status != 200 or _ERROR_EVENT in rest):
            raise ShadowError(f"this engine cannot continue a stream: {status} {rest[-300:]!r}")

    async def _post(self, route: str, fields: Any, notes: bytes | None = None) -> tuple[int, bytes]:
        body = json.dumps({"model": self._model, **fields}).encode()
        headers = {"Content-Type": "application/json"}
        if notes is not None:
            headers[stream_notes.NOTES_HEADER], body = str(len(notes)), notes + body
        async with self._session.post(BASE + route, data=body, headers=headers) as response:
            return response.status, await response.read()
