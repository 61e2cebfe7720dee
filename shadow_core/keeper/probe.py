"""Requests that an engine answers before it parks: to check it, and to warm it up."""

import asyncio
import base64
import copy
import json
import math
import re
import secrets
import struct
from contextlib import suppress
from typing import Any, Self

from shadow_core.base.errors import ShadowError
from shadow_core.base.logs import log
from shadow_core.protocol.engine import ProbeAnswer
from shadow_core.protocol.engine_client import EngineClient, Response, json_request
from shadow_core.protocol.notes import ERROR_EVENTS, count_tokens
from shadow_core.protocol.tunnel import Body

PROMPTS = (
    "The lighthouse keeper counted 417 ships before the fog came in, and then",
    "def merge(left, right):\n    result = []\n    while left and right:\n",
)
# Two sound engines differ by rounding, most with FP8 experts. Wrong weights differ by far more.
LOGPROB_TOLERANCE = 0.3
MIN_COSINE = 0.99
IMAGE_SIDE = 448
SMALL_STEPS = 16, 32, 48, 64, 96, 128, 256, 512  # tokens, at which kernels change
EXPERTS_STEPS = 8, 160, 192, 224  # OpenAI's kernels for experts have one for every 32 tokens


class Disagreement(ShadowError):
    pass


def agree(ours: ProbeAnswer, theirs: ProbeAnswer) -> bool:
    if (len(ours.logprobs), len(ours.vectors)) != (len(theirs.logprobs), len(theirs.vectors)):
        return False
    for a, b in zip(ours.logprobs, theirs.logprobs, strict=True):
        for one, other in ((a, b), (b, a)):
            floor = min(other.values())  # a token that is not listed is at most this likely
            for token, value in one.items():
                gap = abs(value - other[token]) if token in other else value - floor
                if not gap <= LOGPROB_TOLERANCE:
                    return False
        if not a.keys() & b.keys():
            return False
    for u, v in zip(ours.vectors, theirs.vectors, strict=True):
        product = sum(x * y for x, y in zip(u, v, strict=True))
        if not product >= MIN_COSINE * math.hypot(*u) * math.hypot(*v):
            return False
    return ours.texts == theirs.texts


def _length(parts: list[Body]) -> tuple[int, int]:
    """A completion's tokens by its notes, and its events that have text."""
    lines = (line for part in parts for line in part.data.splitlines())
    events = (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))
    texts = [choice for event in events for choice in event["choices"] if choice["text"]]
    return sum(count_tokens(part.notes or b"") for part in parts), len(texts)


def _has_failed(response: Response) -> bool:
    return any(error in response.body for error in ERROR_EVENTS)


def _noise() -> bytes:
    """A BMP file. It is new each time, since engines cache what they made of an image."""
    pixels = secrets.token_bytes(3 * IMAGE_SIDE**2)
    head = struct.pack("<2sI4xI", b"BM", 54 + len(pixels), 54)
    return head + struct.pack("<IiiHH24x", 40, IMAGE_SIDE, IMAGE_SIDE, 1, 24) + pixels


class Probe:
    def __init__(self, client: EngineClient, api_key: str | None, on_scratch: bool) -> None:
        self._client, self._api_key, self._on_scratch = client, api_key, on_scratch
        self._model: str | None = None
        self._longest = math.inf
        self._headers: list[tuple[bytes, bytes]] = []

    def of_replicas(self, count: int) -> list[Self]:
        """With data parallelism, one for each replica."""
        probes = [copy.copy(self) for _ in range(count)]
        for replica, probe in enumerate(probes if count > 1 else ()):
            probe._headers = [(b"x-data-parallel-rank", b"%d" % replica)]
        return probes

    def by(self, client: EngineClient) -> Self:
        """For another of the engine's HTTP servers."""
        probe = copy.copy(self)
        probe._client = client
        return probe

    @property
    def served(self) -> tuple[str | None, int | None]:
        """The model's name, and the length of its longest sequence."""
        return self._model, None if self._longest == math.inf else int(self._longest)

    async def wait_until_up(self) -> None:
        health = json_request("/health", api_key=self._api_key)  # under a root path it may need one
        while (await self._client.fetch(health)).status >= 400:
            await asyncio.sleep(0.1)
        models = await self._client.fetch(json_request("/v1/models", api_key=self._api_key))
        if models.status >= 400:
            raise ShadowError(f"the engine answers /v1/models with {models.status}")
        model = json.loads(models.body)["data"][0]
        self._model, self._longest = model["id"], model.get("max_model_len") or math.inf

    async def check(self, first: ProbeAnswer | None) -> ProbeAnswer:
        """This engine's answer, which must be the first engine's, if there has been one."""
        answer = await self._answer()
        if first is not None and not agree(answer, first):
            raise Disagreement(
                f"this engine disagrees with the first on a fixed prompt: {answer} against {first}"
            )
        return answer

    async def _answer(self) -> ProbeAnswer:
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
            if all(reply.status == 200 for reply in replies):
                with suppress(LookupError, TypeError):
                    values = [self._extract(kind, json.loads(reply.body)) for reply in replies]
                    return ProbeAnswer(**{kind: values})
            refusals.append(f"{route}: {replies[-1].status} {replies[-1].body[:200]!r}")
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

    async def try_small_steps(self, has_experts: bool) -> None:
        """Open answers come back in a step of any size, and Triton compiles a kernel for each kind.

        Multiples of 16 are kinds too, and one of the first two lengths is that, with or without a
        first token. With experts, each remainder of 4 may be a kind.
        """
        sizes = SMALL_STEPS + EXPERTS_STEPS * has_experts
        for length in (size - less for size in sizes for less in range(6 if has_experts else 2)):
            fields = {"prompt": self._words(length), "max_tokens": 1, "temperature": 0}
            await self._post("/v1/completions", fields | self._salt())

    def _words(self, count: int) -> str:
        return " ".join(["the"] * int(min(count, 0.9 * self._longest)))

    async def show_image(self) -> None:
        """Its answer is not judged: the user's limits may allow no image, or no chat."""
        picture = {"url": f"data:image/bmp;base64,{base64.b64encode(_noise()).decode()}"}
        content = [{"type": "image_url", "image_url": picture}, {"type": "text", "text": "the"}]
        fields = {"messages": [{"role": "user", "content": content}], "max_tokens": 2}
        reply = await self._post("/v1/chat/completions", fields | self._salt())
        if reply.status != 200:
            log.info("no image was tried: %d %r", reply.status, reply.body[:300])

    async def _stream(self, length: int, temperature: int) -> None:
        words = self._words(length)
        fields: Any = {"max_tokens": 4, "temperature": temperature, "stream": True}
        fields["ignore_eos"] = True
        fields |= self._salt()
        if temperature:
            messages = [{"role": "user", "content": words}]
            route, fields = "/v1/chat/completions", fields | {"messages": messages, "top_p": 0.9}
        else:
            route, fields = "/v1/completions", fields | {"prompt": words}
        whole = await self._post(route, fields, b"")
        cut = next((part for part in whole.parts if part.notes and part.more), None)
        if cut is None or _has_failed(whole):
            return
        rest = await self._post(route, fields, cut.notes)
        # A chat may fail for no fault of ours: its parsers are given tokens from scratch KV.
        if temperature:
            return
        if rest.status != 200 or _has_failed(rest):
            said = f"{rest.status} {rest.body[-300:]!r}"
            raise ShadowError(f"this engine cannot continue a stream: {said}")
        if len(ids := set(re.findall(rb'"id": ?"[^"]*"', cut.data + rest.body))) > 1:
            raise ShadowError(f"this engine cannot continue a stream: it gave the ids {ids}")
        # On scratch KV the two answers need not be equal, but they must be as long.
        tokens, events = _length([cut, *rest.parts])
        if not events <= tokens == (unbroken := _length(whole.parts)[0]):
            raise ShadowError(
                f"this engine cannot continue a stream: it gave {tokens} tokens in {events} "
                f"events, where an unbroken one had {unbroken} tokens"
            )

    async def _post(self, route: str, fields: Any, notes: bytes | None = None) -> Response:
        body = json.dumps({"model": self._model, **fields}).encode()
        head = json_request(route, body, self._api_key)
        head.headers += self._headers
        return await self._client.fetch(head, body, notes)
