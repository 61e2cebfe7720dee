"""An engine's command under benchmark, and the load that its clients put on it."""

import argparse
import asyncio
import os
import random
import signal
import statistics
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from benchmarks.loads import LOADS, Load
from shadow_core.base.processes import Child
from shadow_core.base.settings import KEEP_IDLE
from shadow_core.cli.load import Stream

MIDWAY_DEADLINE = 600.0
FAULTS = Path(__file__).resolve().with_name("faults")


def new_session() -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_IDLE)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())


class Server:
    def __init__(
        self, args: argparse.Namespace, session: aiohttp.ClientSession, env: Mapping[str, str] = {}
    ) -> None:
        self.args, self.session, self._env = args, session, env
        self.url = f"http://127.0.0.1:{args.port}"
        self.random = random.Random(0)
        self.model = ""
        self.child: Child
        self._fault = args.out.resolve() / f"{args.name}-fault"

    def start(self, *flags: str) -> None:
        path = [*filter(None, [os.environ.get("PYTHONPATH")]), str(FAULTS)]
        env = {"PYTHONPATH": ":".join(path), "FAULTS": str(self._fault), **self._env}
        address = ["--host", "127.0.0.1", "--port", str(self.args.port)]
        self.child = Child([*self.args.command, *address, *flags], env)

    async def stop(self) -> None:
        family = psutil.Process(self.child.pid).children(recursive=True)
        self.child.reap()
        await asyncio.to_thread(psutil.wait_procs, family, 2)

    def strike(self, pid: int, fault: str) -> None:
        self._fault.write_text(fault.replace("-", ","))
        os.kill(pid, signal.SIGKILL if fault == "kill" else signal.SIGUSR2)

    async def pause(self) -> None:
        if psutil.Process(self.child.pid).status() == psutil.STATUS_ZOMBIE:
            raise SystemExit("the server has exited")
        await asyncio.sleep(0.1)

    async def up(self) -> None:
        while True:
            with suppress(aiohttp.ClientError):
                async with self.session.get(f"{self.url}/v1/models") as response:
                    if response.ok:
                        self.model = (await response.json())["data"][0]["id"]
                        return
            await self.pause()

    def prompt(self, length: int, source: random.Random | None = None) -> str | list[int]:
        tokens = (source or self.random).choices(range(100, 30_000), k=length)
        return " ".join(map(self.args.words.format, tokens)) if self.args.words else tokens

    def sized(self, name: str) -> Load:
        load, scale = LOADS[name.partition("+")[0]], self.args.scale
        return Load(load.body, *(max(round(scale * count), 1) for count in load[1:]))

    async def ask(
        self, prompt: Any, tokens: int, stream: Stream | None = None, load: Load = LOADS["plain"]
    ) -> Stream:
        usage = {"include_usage": True, "continuous_usage_stats": stream is not None}
        fields = load.body(prompt) | {"max_tokens": tokens, "stream_options": usage}
        return await (stream or Stream()).run(self.session, self.url, model=self.model, **fields)

    async def greedy(self) -> list[str]:
        """One request at a time, so that every run has the same batches."""
        prompts = [self.prompt(20 + 60 * n, random.Random(n)) for n in range(8)]
        return ["".join((await self.ask(prompt, 32)).texts) for prompt in prompts]

    async def first_token_ms(self) -> float:
        """The median for short prompts, sent one at a time to an idle engine."""
        streams = [await self.ask(self.prompt(16), 1) for _ in range(100)]
        return 1000 * statistics.median(stream.times[0] - stream.sent for stream in streams)

    async def throughput(self) -> list[float]:
        """Generated tokens a second over whole batches of new prompts, after one to warm up."""
        rates, load = [], self.sized("plain")
        for tokens in [16] + [load.tokens] * self.args.rounds:
            prompts = [self.prompt(self.args.prompt_tokens) for _ in range(load.streams)]
            began = time.monotonic()
            streams = await asyncio.gather(*(self.ask(prompt, tokens) for prompt in prompts))
            made = sum((stream.usage or {})["completion_tokens"] for stream in streams)
            rates.append(made / (time.monotonic() - began))
        return rates[1:]

    @asynccontextmanager
    async def load(self, load: Load) -> AsyncIterator[list[Stream]]:
        """Each client sends a new prompt as soon as its last answer ends."""
        streams: list[Stream] = []

        async def client() -> None:
            while True:
                streams.append(stream := Stream())
                await self.ask(self.prompt(self.args.prompt_tokens), load.tokens, stream, load)
                await asyncio.sleep(0.25 if stream.error else 0)

        clients = [asyncio.create_task(client()) for _ in range(load.streams)]
        try:
            yield streams
        finally:
            for task in clients:
                task.cancel()

    async def midway(self, streams: list[Stream], load: Load) -> list[Stream]:
        """Wait until every client is in mid-answer, and the typical one is far enough in."""
        give_up = time.monotonic() + MIDWAY_DEADLINE
        while True:
            if error := next((stream.error for stream in streams if stream.error), None):
                raise SystemExit(f"a request failed before the kill: {error}")
            open_ = [stream for stream in streams if not stream.finished and not stream.error]
            counts = [stream.counts[-1] if stream.counts else 0 for stream in open_]
            all_begun = len(counts) == load.streams and min(counts) > 0
            latest = load.tokens - load.tokens_left
            if all_begun and load.tokens_in <= statistics.median(counts) < latest:
                return open_
            if time.monotonic() > give_up:
                raise SystemExit(f"the streams never ran together; is KV short? Tokens: {counts}")
            await asyncio.sleep(0.02)
