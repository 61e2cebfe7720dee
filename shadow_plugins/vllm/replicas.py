"""Data parallelism: each replica has an engine core of its own, with its own cache."""

from typing import Any

from shadow_plugins.vllm import versions


def index_of(config: Any) -> int:
    """In an engine core or its workers. A dense model's are told that they are the only replica."""
    return int(config.parallel_config.data_parallel_index)


def are_coupled(config: Any) -> bool:
    """Replicas that share out experts take every step together."""
    return bool(config.parallel_config.data_parallel_size > 1)


def are_several(client: Any) -> bool:
    return len(client.core_engines) > 1


def core_of(client: Any, request: Any) -> Any:
    return client.core_engines[request.data_parallel_rank if are_several(client) else 0]


def place(client: Any, request: Any) -> int | None:
    """Let vLLM choose the request's replica, unless it has one, and count it as running there."""
    if not are_several(client):
        return None
    chosen: int = client.core_engines.index(client.get_core_engine_for_request(request))
    request.data_parallel_rank = chosen
    return chosen


def return_to(client: Any, request: Any, replica: int | None) -> None:
    """That one has its cache."""
    if replica is not None and replica < len(client.core_engines):
        request.data_parallel_rank = replica


async def add_standby(client: Any, request: Any) -> None:
    """vLLM would wake the coupled replicas now. Told of a past wave, a core wakes them itself."""
    from vllm.v1.engine import EngineCoreRequestType

    if not are_several(client):
        return await client.add_request_async(request)  # type: ignore[no-any-return]
    request.current_wave, request.data_parallel_rank = -1, request.data_parallel_rank or 0
    request.client_index = client.client_index
    core = core_of(client, request)
    await client._send_input(EngineCoreRequestType.ADD, versions.for_core(request), core)
    return None
