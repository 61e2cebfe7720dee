import argparse
import asyncio
import json
import os
import socket
import subprocess
import sys

import uvicorn
import yaml
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

KNOWN = {"model", "backend", "tensor_parallel_size", "skip_estimation", "encoder"}


class LLM:
    def __init__(self, **args):
        if unknown := args.keys() - KNOWN:
            raise ValueError(f"unknown arguments: {unknown}")
        # As with MPI: a fresh interpreter, in a session of its own, with few of our variables.
        passed = ("TRTLLM", "TLLM", "PYTHON", "PATH", "LD_", "CUDA")
        env = {name: value for name, value in os.environ.items() if name.startswith(passed)}
        ours, theirs = socket.socketpair()
        code = "from tensorrt_llm.executor.base_worker import worker_main; worker_main()"
        command = [sys.executable, "-c", code, json.dumps(args), str(theirs.fileno())]
        subprocess.Popen(command, env=env, pass_fds=[theirs.fileno()], start_new_session=True)
        self.link = ours.makefile("rw")
        self.link.readline()

    def next_token(self, token):
        print(token, file=self.link, flush=True)
        return int(self.link.readline())


def launch_server(host, port, llm_args, tool_parser=None, server_role=None):
    with socket.socket() as sock:
        sock.bind((host, port))
        llm = LLM(**llm_args)

        async def completions(request):
            body = await request.json()

            async def words():
                token = len(body["prompt"])
                for _ in range(body["max_tokens"]):
                    await asyncio.sleep(0.005)
                    yield f" w{(token := llm.next_token(token))}"

            def reply(text):
                return {"choices": [{"index": 0, "text": text, "logprobs": None}]}

            if body.get("stream"):
                events = (f"data: {json.dumps(reply(word))}\n\n" async for word in words())
                return StreamingResponse(events, media_type="text/event-stream")
            return JSONResponse(reply("".join([word async for word in words()])))

        routes = [
            Route("/health", Response()),
            Route("/v1/models", JSONResponse({"data": [{"id": llm_args["model"]}]})),
            Route("/v1/completions", completions, methods=["POST"]),
        ]
        config = uvicorn.Config(Starlette(routes=routes), host=host, port=port)
        asyncio.run(uvicorn.Server(config).serve(sockets=[sock]))


def launch_grpc_server(host, port, llm_args):
    LLM(**llm_args)


def main():
    parser = argparse.ArgumentParser()
    for name in ("model", "--config", "--host"):
        parser.add_argument(name)
    parser.add_argument("--port", type=int)
    parser.add_argument("--grpc", action="store_true")
    args = parser.parse_args()
    with open(args.config) as file:
        extra = yaml.safe_load(file) or {}
    launch = launch_grpc_server if args.grpc else launch_server
    launch(args.host, args.port, {"model": args.model, "backend": "pytorch"} | extra)
