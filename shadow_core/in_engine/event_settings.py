"""From an engine's `--kv-events-config` to the relay's settings. The engines' fields are alike."""

from typing import Any

import msgspec

from shadow_core.base.errors import ShadowError
from shadow_core.base.settings import KvEvents


def unsupported(config: Any) -> dict[str, Any]:
    given = [str(config.endpoint), str(config.replay_endpoint)]
    found = {
        "with a publisher other than zmq": config.publisher != "zmq",
        "with port 0": any(endpoint.endswith(":0") for endpoint in given),
        "with inproc://": any(endpoint.startswith("inproc") for endpoint in given),
    }
    return {f"--kv-events-config {how}": is_so for how, is_so in found.items()}


def is_everywhere(endpoint: str) -> bool:
    """A publisher binds such an address, and connects to one that names a host."""
    return "*" in endpoint or "::" in endpoint or "ipc://" in endpoint


def of(config: Any, events: Any, replicas: int, binds: bool, replays_topic: bool) -> KvEvents:
    """`events` is the engine's module of them."""
    offset = events.ZmqEventPublisher.offset_endpoint_port
    try:
        endpoints = [
            (offset(config.endpoint, replica), offset(config.replay_endpoint, replica))
            for replica in range(replicas)
        ]
    except ValueError as error:
        raise ShadowError(f"--kv-events-config: {error}") from None
    cleared, kept = msgspec.to_builtins(events.AllBlocksCleared()), config.buffer_steps
    return KvEvents(endpoints, config.topic, config.hwm, kept, cleared, binds, replays_topic)
