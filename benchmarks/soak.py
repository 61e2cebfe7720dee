"""Run a worker under load for long, with clients that leave, and watch its shadow.

    python -m benchmarks.soak --minutes 60 -- vllm serve MODEL

It prints the shadow's host memory each minute. A failover is a false alarm, and ends the run.
"""

import argparse
import asyncio
import itertools
import time
from collections import Counter
from pathlib import Path
from typing import Any

import uvloop

from benchmarks.loads import TEXT, chat_with_tools
from benchmarks.parked import armed, healthy, own_host_bytes, shadow_pids
from benchmarks.server import Server, new_session
from shadow_core.base.folder import Folder
from shadow_core.cli.load import Stream

KINDS = {"plain": 70, "chat": 15, "sampled": 10, "grammar": 4, "long": 1}  # of 100 requests
SAMPLING = {"top_p": 0.9, "top_k": 5, "min_p": 0.1, "presence_penalty": 1, "logprobs": 2}


def request_of(server: Server) -> tuple[str, dict[str, Any]]:
    """Mostly plain, and now and then what makes a step slow for no fault."""
    chance, args = server.random, server.args
    kind = chance.choices([*KINDS], [*KINDS.values()])[0]
    length = args.long_prompt if kind == "long" else chance.randint(1, args.tokens)
    fields: dict[str, Any] = {"prompt": chance.choices(range(100, args.vocabulary), k=length)}
    if kind == "chat":
        fields = chat_with_tools(" ".join(map(str, fields["prompt"][::4])))
    elif kind == "grammar":
        keys = {f"k{chance.getrandbits(32)}": TEXT for _ in range(chance.randint(1, 50))}
        schema = {"type": "object", "properties": keys, "required": [*keys]}
        fields["response_format"] = {"type": "json_schema"}
        fields["response_format"]["json_schema"] = {"name": "new", "schema": schema}
    elif kind == "sampled":
        fields |= dict(chance.sample([*SAMPLING.items()], 2)) | {"temperature": 1}
    return kind, {"model": server.model, "max_tokens": chance.randint(1, args.tokens)} | fields


async def client(server: Server, counts: Counter[str]) -> None:
    """Half of its requests are left after a random time."""
    while True:
        outcome, fields = request_of(server)
        try:
            async with asyncio.timeout(server.random.choice([None, server.random.random()])):
                stream = await Stream().run(server.session, server.url, **fields)
                outcome = f"failed: {stream.error}" if stream.error else outcome
        except TimeoutError:
            outcome = "left"
        counts[outcome] += 1
        await asyncio.sleep(server.args.rest)


async def load_adapters(server: Server, counts: Counter[str]) -> None:
    """Each is loaded under a new name, used once and unloaded."""
    for number in itertools.count() if server.args.adapter else ():
        body = {"lora_name": f"a{number}", "lora_path": server.args.adapter}
        await server.session.post(f"{server.url}/v1/load_lora_adapter", json=body)
        fields = {"model": body["lora_name"], "prompt": [100], "max_tokens": 8}
        stream = await Stream().run(server.session, server.url, **fields)
        await server.session.post(f"{server.url}/v1/unload_lora_adapter", json=body)
        counts[f"failed: {stream.error}" if stream.error else "adapter"] += 1
        await asyncio.sleep(30)


async def watch(server: Server, folder: Folder, counts: Counter[str]) -> None:
    began = time.monotonic()
    for minute in range(server.args.minutes + 1):
        await asyncio.sleep(began + 60 * minute - time.monotonic())
        state = await healthy(folder)
        if state["failovers"] or not state["armed"]:
            raise SystemExit(f"an engine was ended: {state['last_failovers']}")
        held = own_host_bytes(shadow_pids(state))
        print(f"benchmark: minute {minute}: {held / 2**20:.0f} MiB, {dict(counts)}", flush=True)


async def main(args: argparse.Namespace) -> None:
    folder, counts = Folder.create(args.out / f"{args.name}-worker"), Counter[str]()
    async with new_session() as session:
        server = Server(args, session)
        server.start("--shadow-engine", "--shadow-dir", str(folder.path))
        await server.up()
        await armed(server, folder)
        clients = [asyncio.create_task(client(server, counts)) for _ in range(args.clients)]
        clients.append(asyncio.create_task(load_adapters(server, counts)))
        await watch(server, folder, counts)
        for task in clients:
            task.cancel()
        await server.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("command", nargs="+", help="the stock engine's command, without --host and --port")
    add("--out", type=Path, default=Path("results"))
    add("--name", default="soak")
    add("--port", type=int, default=8000)
    add("--minutes", type=int, default=60)
    add("--clients", type=int, default=64)
    add("--tokens", type=int, default=400, help="at most, in a prompt and in an answer")
    add("--long-prompt", type=int, default=16_000)
    add("--adapter", help="a LoRA adapter's folder, for vLLM to load again and again")
    add("--vocabulary", type=int, default=10_000, help="the highest token in a prompt")
    add("--rest", type=float, default=0, help="seconds between a client's requests")
    uvloop.run(main(parser.parse_args()))
