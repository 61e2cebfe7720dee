"""Kill an engine once for each family of model, and print a table of what was kept.

    python -m benchmarks.families vllm -- vllm serve {} --kv-cache-memory-bytes 2000000000 ...

`{}` is the model's folder. The families start side by side, so the command must leave room for all.
Each runs stock first. The kills come one at a time, while the other engines are idle.
"""

import argparse
import asyncio
import base64
import copy
import json
import secrets
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import uvloop

from benchmarks.parked import Result, armed
from benchmarks.results import write_json
from benchmarks.server import Server, new_session
from shadow_core.base.folder import Folder
from shadow_core.cli import status
from shadow_core.cli.load import Stream

FAMILIES = ("dense", "vision", "recurrent", "mixed", "sliding", "sinks", "latent", "draft")
TOKEN, PLACES, TOP, IMAGE_SIDE = 500, 8, 5, 320
_DRAFTING = "--speculative-num-steps 1 --speculative-eagle-topk 1 --speculative-num-draft-tokens 2"
FLAGS = {
    "vllm": {
        "recurrent": "--enable-prefix-caching --gdn-prefill-backend triton",
        "latent": "-sc.method mtp -sc.num_speculative_tokens 1",
        "draft": "-sc.method draft_model -sc.model {} -sc.num_speculative_tokens 2",
    },
    "sglang": {
        # It works these out only for a Gemma 4 that also has an encoder.
        "mixed": "--json-model-override-args "
        '{"head_dim":512,"v_head_dim":512,"swa_head_dim":256,"swa_v_head_dim":256}',
        "latent": f"--speculative-algorithm EAGLE {_DRAFTING}",
        "draft": "--speculative-algorithm STANDALONE --speculative-draft-model-path {} "
        + _DRAFTING,
    },
}
# Answers are dictated, since in 16 bits another batch can change the likeliest token.
DICTATION = {"vllm": {"allowed_token_ids": [TOKEN]}, "sglang": {"logit_bias": {TOKEN: 100}}}


@dataclass
class Answer(Stream):
    logprobs: list[list[float]] = field(default_factory=list)  # the highest few, for each token

    def _take(self, event: dict[str, Any]) -> None:
        super()._take(event)
        for choice in event.get("choices", ()):
            logprobs = choice.get("logprobs") or {}
            of_chat = (token["top_logprobs"] for token in logprobs.get("content") or ())
            tops = [[top["logprob"] for top in each] for each in of_chat]
            tops += [[*each.values()] for each in logprobs.get("top_logprobs") or ()]
            self.logprobs += [sorted(values)[-TOP:] for values in tops]


def _image(seed: int) -> dict[str, Any]:
    pixels = np.random.default_rng(seed).bytes(3 * IMAGE_SIDE**2)
    image = base64.b64encode(b"P6 %d %d 255\n" % (IMAGE_SIDE, IMAGE_SIDE) + pixels).decode()
    url = f"data:image/x-portable-pixmap;base64,{image}"
    return {"type": "image_url", "image_url": {"url": url}}


class Trial:
    def __init__(self, args: argparse.Namespace, session: aiohttp.ClientSession, name: str) -> None:
        self.name, self._args = name, args
        self.model = args.models / ("dense" if name == "draft" else name)
        own = copy.copy(args)
        words = [*args.command, *FLAGS[args.engine].get(name, "").split()]
        own.command = [str(self.model) if word == "{}" else word for word in words]
        own.name, own.port, own.words = name, args.port + 20 * FAMILIES.index(name), "t{}"
        self._server = Server(own, session)
        self._prompts = [self._server.prompt(args.prompt_tokens) for _ in range(args.streams)]
        self._places = np.linspace(0.75 * args.tokens, args.tokens - 1, PLACES, dtype=int)
        self.result: Result = {}

    async def _ask(
        self, number: int, salt: str, tokens: int, given: int = 0, into: Any = None
    ) -> Any:
        """One of the prompts, followed by the first `given` tokens of its answer.

        Only an image goes in a chat, since one with gpt-oss needs that model's own vocabulary.
        """
        text = f"{self._prompts[number]}" + f" t{TOKEN}" * given
        fields: dict[str, Any] = {"prompt": text, "logprobs": TOP}
        if self.name == "vision":
            content = [_image(number), {"type": "text", "text": text}]
            fields = {"messages": [{"role": "user", "content": content}]}
            fields |= {"logprobs": True, "top_logprobs": TOP}
        fields |= {"model": self._server.model, "max_tokens": tokens, "cache_salt": salt}
        fields |= {"stream_options": {"include_usage": True}, **DICTATION[self._args.engine]}
        answer = await (into or Answer()).run(self._server.session, self._server.url, **fields)
        if answer.error or len(answer.logprobs) != tokens:
            raise RuntimeError(answer.error or f"{len(answer.logprobs)} tokens of {tokens}")
        return answer

    async def _answers(self, into: list[Answer] | None = None) -> Any:
        """The log-probabilities at each answer's places, which all come after the kill."""
        answers, salt = into or [Answer() for _ in self._prompts], secrets.token_hex(8)
        tokens = self._args.tokens
        await asyncio.gather(*(self._ask(n, salt, tokens, into=a) for n, a in enumerate(answers)))
        return np.array([answer.logprobs for answer in answers])[:, self._places]

    async def _hits(self) -> int:
        answers = [await self._ask(n, "kept", 1, given=2) for n in range(len(self._prompts))]
        details = (answer.usage.get("prompt_tokens_details") or {} for answer in answers)
        return sum(each.get("cached_tokens", 0) for each in details)

    async def run_stock(self) -> None:
        self._server.start()
        await self._server.up()
        whole = await self._answers()
        as_prompts = [
            [(await self._ask(n, secrets.token_hex(8), 1, at)).logprobs[0] for at in self._places]
            for n in range(len(self._prompts))
        ]
        self.result["rounding"] = float(np.abs(whole - as_prompts).mean())
        self.result["spread"] = float(np.abs(whole - np.roll(whole, 1, axis=0)).mean())
        await self._server.stop()

    async def arm(self) -> None:
        self._folder = Folder.create(self._args.out / f"{self.name}-worker")
        self._server.start(
            "--shadow-engine", "--shadow-no-spare", "--shadow-dir", str(self._folder.path)
        )
        await self._server.up()
        self._victim = await armed(self._server, self._folder)
        self._whole = await self._answers()
        await asyncio.gather(*(self._ask(n, "kept", 1) for n in range(len(self._prompts))))

    async def kill(self) -> None:
        before, answers = await self._hits(), [Answer() for _ in self._prompts]
        cut = asyncio.create_task(self._answers(answers))
        while statistics.median(len(a.logprobs) for a in answers) < self._args.tokens / 2:
            if (await asyncio.wait([cut], timeout=0.005))[0]:
                cut.result()
        killed, furthest = time.monotonic(), max(len(answer.logprobs) for answer in answers)
        self._server.strike(self._victim["device_pids"][0], "kill")
        if furthest >= self._places[0]:
            raise RuntimeError("an answer was nearly over at the kill; give more --tokens")
        self.result["difference"] = float(np.abs(await cut - self._whole).mean())
        self.result["pause_ms"] = 1000 * max(a.pause_after(killed) or 0 for a in answers)
        self.result["hits"] = [await self._hits(), before]
        self.result["cache"] = (await status.failover_from(self._folder, self._victim["id"])).cache
        await self._server.stop()

    async def attempt(self, step: Callable[["Trial"], Awaitable[None]]) -> None:
        """A family that fails is reported, and the others go on."""
        if "failed" not in self.result:
            try:
                await asyncio.wait_for(_without_exit(step(self)), self._args.timeout)
            except Exception as error:
                self.result["failed"] = f"{step.__name__}: {error!r}"
                await self._server.stop()
            print(f"benchmark: {self.name}: {json.dumps(self.result)}", flush=True)


async def _without_exit(work: Awaitable[None]) -> None:
    try:
        await work
    except SystemExit as error:
        raise RuntimeError(str(error)) from None


def table(results: dict[str, Result]) -> str:
    rows = ["Family | Cache | Hits kept | Longest pause | Log-probabilities differ by | Stock's"]
    rows.append(" | ".join(["---"] * 6))
    for name, seen in results.items():
        if "failed" in seen:
            rows.append(f"`{name}` | {seen['failed']} | | | |")
        else:
            figures = (
                f"{seen['pause_ms']:.0f} ms | {seen['difference']:.2g} | {seen['rounding']:.2g}"
            )
            rows.append(
                f"`{name}` | {seen['cache']} | {'{} of {}'.format(*seen['hits'])} | {figures}"
            )
    return "\n".join(f"| {row} |" for row in rows)


async def make(model: Path) -> None:
    if not model.exists():
        words = "-m", "benchmarks.make_model", model.name, model
        await (await asyncio.create_subprocess_exec(sys.executable, *words)).wait()


async def main(args: argparse.Namespace) -> None:
    args.out.mkdir(parents=True, exist_ok=True)
    async with new_session() as session:
        trials = [Trial(args, session, name) for name in args.families]
        await asyncio.gather(*map(make, {trial.model for trial in trials}))
        for step in (Trial.run_stock, Trial.arm):
            await asyncio.gather(*(trial.attempt(step) for trial in trials))
        for trial in trials:
            await trial.attempt(Trial.kill)
    write_json(
        args.out / f"families-{args.engine}.json", results := {t.name: t.result for t in trials}
    )
    print(table(results))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("engine", choices=FLAGS)
    add("command", nargs="+", help="the stock engine's command, without --host and --port")
    add("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    add("--out", type=Path, default=Path("results"))
    add("--models", type=Path, default=Path("results/models"), help="written unless they are there")
    add("--port", type=int, default=8000, help="the first")
    add("--streams", type=int, default=8)
    add("--prompt-tokens", type=int, default=1500)
    add("--tokens", type=int, default=1200, help="in each answer")
    add("--timeout", type=float, default=600, help="seconds for each step")
    uvloop.run(main(parser.parse_args()))
