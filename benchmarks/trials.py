"""Several small engines side by side, each run stock and then killed once with a shadow.

Whatever is timed goes one engine at a time, while the others are idle.
"""

import argparse
import asyncio
import base64
import copy
import json
import os
import secrets
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import numpy as np
import uvloop

from benchmarks.parked import Result, armed, host_ms, nvidia_smi
from benchmarks.results import write_json
from benchmarks.server import Server, new_session
from shadow_core.base.folder import Folder
from shadow_core.cli import status
from shadow_core.cli.load import Stream

TOKEN, PLACES, TOP, IMAGE_SIDE = 500, 8, 5, 320
PORTS = 300  # for each trial; an engine takes some that follow from its own
# Answers are dictated, since in 16 bits another batch can change the likeliest token.
DICTATION = {"vllm": {"allowed_token_ids": [TOKEN]}, "sglang": {"logit_bias": {TOKEN: 100}}}

Columns = dict[str, str]  # each heading's cell, as a format for a trial's result


class Case(NamedTuple):
    """In its flags, as in the command, `{}` is the model's folder. `{port}` is a free port."""

    model: str
    flags: str = ""
    follower: str | None = None  # further flags, for a second command on the last GPU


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
    def __init__(
        self,
        args: argparse.Namespace,
        session: aiohttp.ClientSession,
        name: str,
        case: Case,
        port: int,
    ) -> None:
        self.name, self.model, self._args = name, args.models / case.model, args

        def server(name: str, flags: str, offset: int, env: dict[str, str]) -> Server:
            own = copy.copy(args)
            words = [*args.command, *flags.replace("{port}", str(port + 2)).split()]
            own.command = [str(self.model) if word == "{}" else word for word in words]
            own.name, own.port, own.words = name, port + offset, "t{}"
            return Server(own, session, env)

        self._server = server(name, case.flags, 0, {})
        self._hosts = [self._server]
        if case.follower:
            last = {"CUDA_VISIBLE_DEVICES": str(len(nvidia_smi("--query-gpu=index")) - 1)}
            self._hosts.append(server(f"{name}-follower", f"{case.flags} {case.follower}", 1, last))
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
        if self.model.name == "vision":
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

    async def _stop(self) -> None:
        await asyncio.gather(*(host.stop() for host in self._hosts))

    async def run_stock(self) -> None:
        for host in self._hosts:
            host.start()
        await self._server.up()
        whole = await self._answers()
        as_prompts = [
            [(await self._ask(n, secrets.token_hex(8), 1, at)).logprobs[0] for at in self._places]
            for n in range(len(self._prompts))
        ]
        self.result["rounding"] = float(np.abs(whole - as_prompts).mean())
        self.result["spread"] = float(np.abs(whole - np.roll(whole, 1, axis=0)).mean())

    async def time_stock(self) -> None:
        salt = secrets.token_hex(8)
        answers = await asyncio.gather(*(self._ask(n, salt, 64) for n in range(len(self._prompts))))
        gaps = (later - at for answer in answers for at, later in pairwise(answer.times))
        self.result["step_ms"] = 1000 * statistics.median(gaps)
        await self._stop()

    async def arm(self) -> None:
        folders = [Folder.create(self._args.out / f"{h.args.name}-worker") for h in self._hosts]
        for host, folder in zip(self._hosts, folders, strict=True):
            host.start("--shadow-engine", "--shadow-no-spare", "--shadow-dir", str(folder.path))
        self._folder = folders[0]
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
        self.result["host_ms"] = host_ms()
        self.result["hits"] = [await self._hits(), before]
        failover = await status.failover_from(self._folder, self._victim["id"])
        self.result["cache"] = failover.cache
        self.result["phases_ms"] = failover.phases_since(killed)
        self.result["next_tokens_ms"] = [
            [round(1000 * (at - killed)) for at in answer.times if at > killed][:4]
            for answer in answers
        ]
        await self._stop()

    async def attempt(self, step: Callable[["Trial"], Awaitable[None]]) -> None:
        """A trial that fails is reported, and the others go on."""
        if "failed" not in self.result:
            try:
                await asyncio.wait_for(_without_exit(step(self)), self._args.timeout)
            except Exception as error:
                self.result["failed"] = f"{step.__name__}: {error!r}"
                await self._stop()
            print(f"benchmark: {self.name}: {json.dumps(self.result)}", flush=True)


async def _without_exit(work: Awaitable[None]) -> None:
    try:
        await work
    except SystemExit as error:
        raise RuntimeError(str(error)) from None


async def _make(model: Path) -> None:
    if not model.exists():
        words = "-m", "benchmarks.make_model", model.name, model
        await (await asyncio.create_subprocess_exec(sys.executable, *words)).wait()


async def _run(args: argparse.Namespace, cases: dict[str, Case]) -> dict[str, Result]:
    args.out.mkdir(parents=True, exist_ok=True)
    async with new_session() as session:
        trials = [
            Trial(args, session, name, case, args.port + PORTS * number)
            for number, (name, case) in enumerate(cases.items())
            if name in (args.only or cases)
        ]
        await asyncio.gather(*map(_make, {trial.model for trial in trials}))
        for together, alone in ((Trial.run_stock, Trial.time_stock), (Trial.arm, Trial.kill)):
            await asyncio.gather(*(trial.attempt(together) for trial in trials))
            for trial in trials:
                await trial.attempt(alone)
    return {trial.name: trial.result for trial in trials}


def _table(title: str, own: Columns, results: dict[str, Result]) -> str:
    columns = {
        "Cache": "{cache}",
        **own,
        "Longest pause": "{pause_ms:.0f} ms",
        "Log-probabilities differ by": "{difference:.2g}",
        "Stock's": "{rounding:.2g}",
        "Another prompt's": "{spread:.2g}",
    }
    rows = [[title.title(), *columns], ["---"] * (1 + len(columns))]
    for name, seen in results.items():
        cells = (
            [seen["failed"]] if "failed" in seen else [c.format(**seen) for c in columns.values()]
        )
        rows.append([f"`{name}`", *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main(about: str, title: str, cases: dict[str, dict[str, Case]], columns: Columns) -> None:
    parser = argparse.ArgumentParser(description=about)
    add = parser.add_argument
    add("engine", choices=cases)
    add("command", nargs="+", help="the stock engine's command, without --host and --port")
    add("--only", nargs="+", metavar=title.upper())
    add("--out", type=Path, default=Path("results"))
    add("--models", type=Path, default=Path("results/models"), help="written unless they are there")
    add("--port", type=int, default=8000, help="the first")
    add("--streams", type=int, default=8)
    add("--prompt-tokens", type=int, default=1500)
    add("--tokens", type=int, default=1200, help="in each answer")
    add("--timeout", type=float, default=600, help="seconds for each step")
    args = parser.parse_args()
    if unknown := {*(args.only or ())} - {*cases[args.engine]}:
        parser.error(f"--only takes {', '.join(cases[args.engine])}, not {', '.join(unknown)}")
    os.environ.setdefault("SHADOW_PEER_KEY", secrets.token_hex())
    results = uvloop.run(_run(args, cases[args.engine]))
    write_json(args.out / f"{title}-{args.engine}.json", results)
    print(_table(title, columns, results))
