"""`trtllm-serve`: the `shadow_engine` key of its YAML, what we refuse, and starting a worker."""

import inspect
import os
import sys
from typing import Any

from shadow_core.base import settings
from shadow_core.base.errors import ShadowError
from shadow_core.base.settings import IN_ENGINE_VARIABLE, Listen, Options
from shadow_core.in_engine import plugin
from shadow_core.in_engine.hooks import Original

KEYS = ("shadow_engine", "shadow-engine")
WARNING = "the TensorRT-LLM plugin is experimental, and has never run against TensorRT-LLM itself"

_SWITCHES = """
    sleep_config enable_sleep gms_config kv_connector_config cache_transceiver_config dwdp_config
    encode_only mm_encoder_only orchestrator_type skip_tokenizer_init
"""
_COUNTS = """
    tensor_parallel_size pipeline_parallel_size context_parallel_size moe_expert_parallel_size
    num_serve_frontends
"""
_SERVER = "server_role disagg_cluster_config metadata_server_cfg report_addr"
_CONFIG_FLAGS = ("--config", "--extra_llm_api_options")


def read_options(value: Any) -> Options | None:
    if value is False:
        return None
    if value is not True and not isinstance(value, dict):
        found = "empty" if value is None else repr(value)
        raise ShadowError(f"shadow_engine must be true, false or a mapping, not {found}")
    options = Options.from_mapping({} if value is True else value, {"kv": "deferred"})
    if options.kv != "deferred":
        raise ShadowError("shadow_engine: kv: shared cannot be used with TensorRT-LLM")
    return options


def unsupported(llm_args: dict[str, Any], server_args: dict[str, Any]) -> dict[str, Any]:
    found = {name: llm_args.get(name) for name in _SWITCHES.split()}
    found |= {f"{name} above 1": (llm_args.get(name) or 1) > 1 for name in _COUNTS.split()}
    found |= {name: server_args.get(name) for name in _SERVER.split()}
    for name, usual in (("backend", "pytorch"), ("load_format", "auto")):
        value = llm_args.get(name, usual)
        found[f"{name} {value}"] = str(getattr(value, "name", value)).lower() != usual
    moe = llm_args.get("moe_config")
    balancer = (
        moe.get("load_balancer") if isinstance(moe, dict) else getattr(moe, "load_balancer", None)
    )
    return found | {"moe_config.load_balancer": balancer}


def _take_options(llm_args: dict[str, Any]) -> Options | None:
    """TensorRT-LLM refuses a key that it does not know."""
    values = [llm_args.pop(key) for key in KEYS if key in llm_args]
    if len(values) > 1:
        raise ShadowError("the YAML has both shadow_engine and shadow-engine")
    return read_options(values[0]) if values else None


def launch_server(original: Original, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    with settings.refusals():
        options = _take_options(call.arguments["llm_args"])
        if options and IN_ENGINE_VARIABLE not in os.environ:
            _become_worker(options, call.arguments)
    if IN_ENGINE_VARIABLE in os.environ:
        from shadow_plugins.trtllm import server

        return server.serve_privately(original, call)
    return original(*args, **kwargs)


def launch_grpc_server(
    original: Original, host: str, port: int, llm_args: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    with settings.refusals():
        settings.refuse({"--grpc": _take_options(llm_args)})
    return original(host, port, llm_args, *args, **kwargs)


def _become_worker(options: Options, arguments: dict[str, Any]) -> None:
    from shadow_core.in_engine import launch
    from shadow_core.in_engine.snapshot import Snapshot, values_of

    print(f"shadow-engine: warning: {WARNING}", file=sys.stderr)
    settings.refuse(unsupported(arguments["llm_args"], arguments))
    snapshot, words = Snapshot(), sys.orig_argv[1:]
    snapshot.keep(arguments.get("chat_template"))
    for path in values_of(*_CONFIG_FLAGS):  # it is read before any hook of ours runs
        copy = snapshot.keep(path) or path
        moved = {path: copy} | {f"{flag}={path}": f"{flag}={copy}" for flag in _CONFIG_FLAGS}
        words = [moved.get(word, word) for word in words]
    hooks = plugin.checked()
    hooks.check()
    listen = Listen(arguments["host"], arguments["port"])
    launch.become_worker(
        hooks, options, listen, None, parks_early=True, snapshot=snapshot, arguments=words
    )
