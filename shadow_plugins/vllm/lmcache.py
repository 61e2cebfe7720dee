"""LMCache's own server, which has the host memory and outlives every engine.

On a GPU it would read and write KV pages itself, and go on after the engine that asked has died. So
the engine is made to do the copying.
"""

import argparse
import os
from typing import Any

from shadow_core.base.errors import ShadowError

NAME = "LMCacheMPConnector"
CLASSES = (NAME, f"{NAME}Upstream")
MODULE = "lmcache.integration.vllm.lmcache_mp_connector"
_MODE, _VARIABLE, _OURS = "lmcache.mp.mp_transfer_mode", "LMCACHE_MP_TRANSFER_MODE", "engine_driven"
_AUTOSTART = "lmcache.mp.autostart"


def is_backend(args: argparse.Namespace) -> bool:
    return args.kv_offloading_size is not None and args.kv_offloading_backend == "lmcache"


def unsupported(configs: list[dict[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for extra in (config.get("kv_connector_extra_config") or {} for config in configs):
        if _MODE in extra:
            found[f"{_MODE} {extra[_MODE]}"] = str(extra[_MODE]).strip().lower() != _OURS
        if str(extra.get(_AUTOSTART)).strip().lower() not in ("none", "false", "0", "no", "off"):
            found[_AUTOSTART] = True  # that server would die with the engine
    return found


def prepare() -> None:
    os.environ[_VARIABLE] = _OURS


def stay_registered(connector: Any) -> None:
    """The server forgets an engine that has been silent for an hour, as a parked one would be."""
    try:
        adapter = connector.worker_adapter
        transfer, start_heartbeat = adapter.transfer_ctx, adapter._ensure_heartbeat_started
    except AttributeError as error:
        raise ShadowError(f"this version of LMCache cannot have a shadow: {error}") from None
    if "EngineDriven" not in type(transfer).__name__:
        raise ShadowError(f"a shadow needs an LMCache that has the transfer mode {_OURS}")
    start_heartbeat()
