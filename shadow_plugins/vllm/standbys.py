"""Standbys wait in the engine core, just outside the scheduler, with their blocks hashed and their
grammars up to date. The API server tells the core of their tokens through vLLM's own channel.
"""

import asyncio
from typing import Any, Literal, NamedTuple

from shadow_core.in_engine.hooks import Original
from shadow_plugins.vllm import replicas, resume, standby_tokens
from shadow_plugins.vllm.cache import BlockCache

MARK = "shadow_engine_standby"  # in a request's extra_args, and as the name of our utility call


class Update(NamedTuple):
    request_id: str
    tokens: list[int]
    then: Literal["wait", "run", "drop"]


class Sender:
    """In the API server. The updates of one pass of the event loop go together."""

    def __init__(self) -> None:
        self.waiting: dict[str, Any] = {}  # requests, by id
        self._updates: dict[Any, list[Update]] = {}  # by engine core

    async def add(self, client: Any, request: Any) -> None:
        self.waiting[request.request_id] = request
        await replicas.add_standby(client, request)

    def send(self, client: Any, update: Update) -> None:
        request = self.waiting[update.request_id]
        if update.then != "wait":
            del self.waiting[update.request_id]
        if update.then == "run":
            replicas.place(client, request)
        if not self._updates:
            asyncio.get_running_loop().call_soon(self.flush, client)
        self._updates.setdefault(replicas.core_of(client, request), []).append(update)

    def flush(self, client: Any) -> None:
        from vllm.v1.engine import EngineCoreRequestType

        while self._updates:
            core, updates = self._updates.popitem()
            client._send_input(EngineCoreRequestType.UTILITY, (0, 0, MARK, updates), core)


class Waiting:
    """In the engine core, on the scheduler's thread."""

    def __init__(self, core: Any, cache: BlockCache) -> None:
        self._core, self._cache = core, cache
        self._requests: dict[str, Any] = {}  # as the core would have been given them

    def take(self, handle: Original, kind: Any, message: Any) -> bool:
        """False if the message is not about standbys. `handle` is the core's own way with one."""
        if kind.name == "ADD" and is_standby(message[0]):
            self._requests[message[0].request_id] = kind, message
            self._hold(message[0])
        elif kind.name == "UTILITY" and message[2] == MARK:
            for update in message[3]:
                self._update(handle, Update(*update))
        else:
            return False
        return True

    def _hold(self, request: Any) -> None:
        if self._cache.journal is None:  # once promoted, the engine has checked all that is held
            self._cache.prefixes.hold(request)
            standby_tokens.follow(request)

    def _update(self, handle: Original, update: Update) -> None:
        if (added := self._requests.get(update.request_id)) is None:
            return  # vLLM has refused it, and has said so
        if update.then != "drop":
            resume.extend(self._core.scheduler, added[1][0], update.tokens)
            self._hold(added[1][0])
        else:
            self._cache.prefixes.let_go(added[1][0])
            standby_tokens.forget(added[1][0])
        if update.then != "wait":
            del self._requests[update.request_id]
        if update.then == "run":
            handle(*added)


def is_standby(request: Any) -> bool:
    params = request.sampling_params
    return bool(params and params.extra_args and MARK in params.extra_args)
