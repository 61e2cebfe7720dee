"""The stand-in's HTTP process, in the shape of an OpenAI server."""

import asyncio
import itertools
import json
import logging
import multiprocessing
import os
import socket
import subprocess
import sys
import time
import uuid
from multiprocessing.shared_memory import SharedMemory

import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route, WebSocketRoute

from shadow_core.in_engine import keeper_link, shared_files
from shadow_core.in_engine.hooks import Hook, Hooks
from shadow_core.in_engine.streams import frontend, transcript
from shadow_core.in_engine.streams.routes import Answers, Change, Routes
from tests.standin import model

ROUTES = Routes(
    continued={"/v1/completions": Answers(has_effects=lambda _, body: b'"acts"' in body)},
    ids_from=["/standin/"] * ("FORGETS_IDS" not in os.environ),
    refused={"/sleep"},
    replayed={"/load": Change("name"), "/unload": Change("name", removes=True)},
)


class Server:
    def __init__(self, args):
        self.args, self.queues, self.ids, self.adapters = args, {}, itertools.count(), set()
        self.followed = 0  # tokens that standbys have taken in

    async def listen_to_scheduler(self, reader):
        while line := await reader.readline():
            for id, *output in json.loads(line):
                if id in self.queues:
                    self.queues[id].put_nowait(output)

    async def tokens(self, prompt, choice, generated, count, body=None):
        id, queue, body = next(self.ids), asyncio.Queue(), body or {}
        self.queues[id] = queue
        request = {"prompt": model.tokenize(prompt), "generated": generated, "choice": choice}
        if "held_while" in body:
            request |= {"held_while": body["held_while"], "held_at": body.get("held_at", count - 1)}
        self.writer.write(json.dumps({"id": id, **request}).encode() + b"\n")
        try:
            for position in range(len(generated), count):
                if position == body.get("fault_at"):  # a bug, as one of the scheduler's prompts
                    await anext(self.tokens(body["fault"], 0, [], 1))
                yield await queue.get()
        finally:
            del self.queues[id]
            self.writer.write(b'{"abort": %d}\n' % id)

    async def outputs(self, record, choice, body):
        """Yields (tokens so far, new tokens, cached), and the steps behind them."""
        generated, replays = [], record and self.args["resume_fails_with"] != "restart"
        if replays:
            async for steps in record.replay(choice, merge=body.get("merge", True)):
                while record.is_standby and os.path.exists(body.get("no_replay_while", "")):
                    await asyncio.sleep(0.01)
                new = [token for step in steps for token in step["tokens"]]
                generated += new
                self.followed += len(new) * record.is_standby
                yield (len(generated), new, 0), None
        live = self.tokens(body["prompt"], choice, list(generated), body["max_tokens"], body)
        try:
            async for token, cached in live:
                generated.append(token)
                yield (len(generated), [token], cached), [{"index": 0, "tokens": [token]}]
        finally:
            await live.aclose()

    async def completions(self, request):
        body, record = await request.json(), transcript.current.get()
        key = self.args["api_key"]
        if key and request.headers.get("Authorization") != f"Bearer {key}":
            return JSONResponse({"error": "Unauthorized"}, 401)
        if "adapter" in body and body["adapter"] not in self.adapters:
            return JSONResponse({"error": "no such adapter"}, 404)
        how = self.args["resume_fails_with"]
        if how in ("status", "event") and record and record.continues:
            if how == "status":
                return JSONResponse({"error": "no replay"}, 500)
            event = 'data: {"error": "no replay"}\n\n'
            return StreamingResponse(iter([event]), media_type="text/event-stream")
        head = {"id": f"cmpl-{uuid.uuid4().hex}", "created": time.monotonic_ns() % 2**31}
        head |= {"object": "text_completion", "model": self.args["model"]}
        sources = [self.outputs(record, choice, body) for choice in range(body.get("n", 1))]
        if body.get("late_headers"):  # like SGLang, which sends none until it has a token
            record.remember(body["prompt"], model.tokenize(body["prompt"]))
            await asyncio.sleep(3 * frontend.NOTE_INTERVAL)
        if body.get("stream"):
            events = self.events(record, sources, head, body["max_tokens"])
            return StreamingResponse(events, media_type="text/event-stream")
        choices, made = [], 0
        for index, source in enumerate(sources):
            tokens = []
            async for (_, new, cached), steps in source:  # noqa: B007
                tokens += new
                made += bool(steps)
                if record and steps:
                    record.record(index, steps)
            choices.append({"index": index, "text": model.detokenize(tokens)})
        usage = {"cached_tokens": cached, "made_here": made}
        return JSONResponse(head | {"choices": choices, "usage": usage}, headers={"X-Made": "here"})

    async def events(self, record, sources, head, count):
        async def plain(source):
            async for output, _ in source:
                yield output

        relays = [record.relay(n, s, False) if record else plain(s) for n, s in enumerate(sources)]
        waits = {asyncio.ensure_future(anext(relay, None)): n for n, relay in enumerate(relays)}
        try:
            while waits:
                for done in (await asyncio.wait(waits, return_when="FIRST_COMPLETED"))[0]:
                    index = waits.pop(done)
                    if done.result() is not None:
                        waits[asyncio.ensure_future(anext(relays[index], None))] = index
                        total, new, _ = done.result()
                        choices = [{"index": index, "text": model.detokenize(new)}]
                        yield f"data: {json.dumps(head | {'choices': choices})}\n\n"
                        if total == count:  # a second event from one output
                            choices = [{"index": index, "text": "", "finish_reason": "length"}]
                            yield f"data: {json.dumps(head | {'choices': choices})}\n\n"
            yield "data: [DONE]\n\n"
        finally:
            for wait in waits:
                wait.cancel()

    async def uncontinued(self, request):
        count = (await request.json())["max_tokens"]

        async def events():
            async for token, _ in self.tokens("other", 0, [], count):
                yield f'data: {{"token": {token}'
                yield "}\n\n"

        return StreamingResponse(events(), media_type="text/event-stream")

    async def lines(self, request):
        count = (await request.json())["max_tokens"]
        lines = (f"{token}\n" async for token, _ in self.tokens("other", 0, [], count))
        return StreamingResponse(lines, media_type="application/x-ndjson")

    async def print_lines(self, request):
        sys.stdout.write((await request.json())["line"] * (await request.json())["count"])
        return Response()

    async def embeddings(self, request):
        body = await request.json()
        vector = [token async for token, _ in self.tokens(body["input"], 0, [], 50, body)]
        return JSONResponse({"data": [{"embedding": vector}]})

    async def change(self, request):
        name = (await request.json())["name"]
        (self.adapters.add if request.url.path == "/load" else self.adapters.discard)(name)
        return Response()

    async def state(self, request):
        state = {"running": len(self.queues), "adapters": sorted(self.adapters)}
        return JSONResponse(state | {"followed": self.followed, "tasks": len(asyncio.all_tasks())})

    async def echo(self, request):
        seen = {
            "headers": request.headers.items(),
            "body": (await request.body()).decode("latin-1"),
        }
        seen |= {"target": request.scope["raw_path"].decode(), "query": request.url.query}
        seen |= {"client": request.client.host, "scheme": request.url.scheme}
        return JSONResponse(seen, 201, {"X-Own": request.headers.get("X-Own", "")})

    async def socket(self, websocket):
        await websocket.accept()
        async for text in websocket.iter_text():
            await websocket.send_text(text.upper())

    async def serve(self):
        me = keeper_link.connect()
        if self.args["shared_memory"]:
            self.memory = (
                SharedMemory(create=True, size=4096),
                multiprocessing.get_context("spawn").Lock(),
            )
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-m", "tests.standin.scheduler", json.dumps(self.args)]
        subprocess.Popen([*command, str(theirs.fileno())], pass_fds=[theirs.fileno()])
        self.helper = subprocess.Popen(["sleep", "86400"])  # a process that never joins
        reader, self.writer = await asyncio.open_connection(sock=ours, limit=1 << 24)
        await reader.readline()
        self.listening = asyncio.create_task(self.listen_to_scheduler(reader))
        models = JSONResponse({"data": [{"id": self.args["model"]}]})
        routes = [
            Route("/health", Response()),
            Route("/metrics", PlainTextResponse("standin_up 1\n")),
            Route("/v1/models", models),
            Route("/state", self.state),
            Route("/v1/completions", self.completions, methods=["POST"]),
            Route("/v1/responses", self.uncontinued, methods=["POST"]),
            Route("/v1/embeddings", self.embeddings, methods=["POST"]),
            Route("/lines", self.lines, methods=["POST"]),
            Route("/print", self.print_lines, methods=["POST"]),
            Route("/load", self.change, methods=["POST"]),
            Route("/unload", self.change, methods=["POST"]),
            Route("/echo/{rest:path}", self.echo, methods=["GET", "PUT"]),
            WebSocketRoute("/socket", self.socket),
        ]
        app = Starlette(routes=routes)
        if self.args["root_path"]:
            from fastapi import FastAPI  # as vLLM has it; slow to import

            app = FastAPI(routes=routes, root_path=self.args["root_path"])
        config = uvicorn.Config(app, log_level="warning")
        logging.getLogger("uvicorn.access").setLevel(logging.INFO)
        with me.guard():
            await uvicorn.Server(config).serve()


def main(args):
    hooks = [*frontend.hooks(ROUTES), *shared_files.HOOKS]
    hooks += [Hook(target, lambda original: original()) for target in args["hook"]]
    keeper_link.install(Hooks("shadow-engine", [], hooks))
    asyncio.run(Server(args).serve())
