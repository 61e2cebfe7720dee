"""The HTTP server's start and its routes."""

import inspect
import os
import socket
from typing import Any

from shadow_core.in_engine import keeper_link
from shadow_core.in_engine.hooks import Original
from shadow_core.in_engine.streams import frontend

ROUTES = frontend.Routes(refused={"/release_memory", "/resume_memory", "/update_weights"})


def serve_privately(original: Original, call: inspect.BoundArguments) -> Any:
    os.environ["TRTLLM_RESPONSES_API_DISABLE_STORE"] = "1"  # a takeover would lose the store
    # It insists on binding a port, but never gets to listen on it.
    with socket.create_server(("127.0.0.1", 0)) as spare:
        call.arguments["host"], call.arguments["port"] = spare.getsockname()
    with keeper_link.connect().explain("TensorRT-LLM"):
        return original(*call.args, **call.kwargs)
