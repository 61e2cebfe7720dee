"""The HTTP server's start and its routes."""

import inspect
import os
import socket
from typing import Any

from shadow_core.in_engine import hub, keeper_link, metrics, snapshot
from shadow_core.in_engine.hooks import Original
from shadow_core.in_engine.streams.routes import Routes

ROUTES = Routes(refused={"/release_memory", "/resume_memory", "/update_weights"})


def serve_privately(original: Original, call: inspect.BoundArguments) -> Any:
    os.environ["TRTLLM_RESPONSES_API_DISABLE_STORE"] = "1"  # a takeover would lose the store
    # It insists on binding a port, but never gets to listen on it.
    with socket.create_server(("127.0.0.1", 0)) as spare:
        call.arguments["host"], call.arguments["port"] = spare.getsockname()
    link = keeper_link.connect()
    with link.explain("TensorRT-LLM"), hub.downloads():
        if template := call.arguments.get("chat_template"):
            call.arguments["chat_template"] = snapshot.copy_of(template)
        metrics.keep_apart()
        link.before_parking(metrics.forget)
        return original(*call.args, **call.kwargs)
