"""A bridge that makes a worker one of NVIDIA Dynamo's, which has no way to add a URL."""

import argparse
import asyncio
import json
import os
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import aiohttp

from shadow_core.base import processes
from shadow_core.base.errors import ShadowError
from shadow_core.base.logs import log
from shadow_core.base.settings import KEEP_IDLE

KEY_VARIABLE = "SHADOW_ENGINE_API_KEY"
CHECK_INTERVAL = 1.0
MAX_EVENT = 64 << 20


class Bridge:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url = session, url

    async def model(self) -> str | None:
        """What the worker serves, or None if it cannot serve. A takeover only delays this."""
        with suppress(aiohttp.ClientError, TimeoutError):
            timeout = aiohttp.ClientTimeout(total=10)
            async with self._session.get(f"{self._url}/v1/models", timeout=timeout) as reply:
                if reply.status in (401, 403):
                    raise ShadowError(f"{self._url} wants its API key in {KEY_VARIABLE}")
                if reply.ok:
                    return str((await reply.json())["data"][0]["id"])
        return None

    async def generate(self, request: dict[str, Any], context: Any) -> AsyncIterator[Any]:
        """The frontend always wants chunks, and joins them for clients that do not stream."""
        from dynamo.llm import HttpError

        body = {
            key: value for key, value in request.items() if value is not None and key != "nvext"
        }
        if not body.get("stream"):
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        async with self._session.post(self._url + route, json=body) as reply:
            if not reply.ok:
                raise HttpError(reply.status, await reply.text())
            async for line in reply.content:
                if context.is_stopped():
                    return
                if line.startswith(b"data: {"):
                    chunk = json.loads(line[6:])
                    if error := chunk.get("error"):
                        raise HttpError(502, str(error))
                    yield chunk

    async def follow(self, endpoint: Any) -> None:
        """Be discoverable only while the worker can serve."""
        listed = True
        while True:
            await asyncio.sleep(CHECK_INTERVAL)
            if listed != (serving := await self.model() is not None):
                listed = serving
                log.warning("%s is %s", self._url, "back" if serving else "down, and withdrawn")
                if serving:
                    await endpoint.register_endpoint_instance()
                else:
                    await endpoint.unregister_endpoint_instance()


async def run(args: argparse.Namespace) -> int:
    try:
        from dynamo.llm import ModelInput, ModelType, WorkerType, register_model
        from dynamo.runtime import DistributedRuntime
    except ImportError:
        raise ShadowError(
            "the bridge needs ai-dynamo-runtime: install the `dynamo` extra"
        ) from None
    key = os.environ.get(KEY_VARIABLE, "").strip()
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_IDLE),
        headers={"Authorization": f"Bearer {key}"} if key else None,
        timeout=aiohttp.ClientTimeout(),
        read_bufsize=MAX_EVENT,
    ) as session:
        bridge = Bridge(session, args.url)
        log.info("waiting for %s", args.url)
        while (model := await bridge.model()) is None:
            await asyncio.sleep(CHECK_INTERVAL)
        try:
            runtime = DistributedRuntime(
                asyncio.get_running_loop(),
                os.environ.get("DYN_DISCOVERY_BACKEND", "etcd"),
                os.environ.get("DYN_REQUEST_PLANE", "tcp"),
            )
            endpoint = runtime.endpoint(args.endpoint)
        except Exception as error:  # the runtime has no narrower type
            raise ShadowError(f"Dynamo: {error}") from None
        await register_model(
            ModelInput.Text,
            ModelType.Chat | ModelType.Completions,
            endpoint,
            model,
            model,
            worker_type=WorkerType.Aggregated,
            skip_model_assets=True,  # the engine has the tokeniser and the chat template
        )
        processes.on_stop(lambda _: runtime.shutdown())
        following = asyncio.create_task(bridge.follow(endpoint))
        log.info("registered %s at %s", model, args.endpoint)
        await endpoint.serve_endpoint(bridge.generate)
        following.cancel()
    return 0
