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


def launch_server(original: Original, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    llm_args = call.arguments["llm_args"]
    values = [llm_args.pop(key) for key in KEYS if key in llm_args]
    if IN_ENGINE_VARIABLE in os.environ:
        from shadow_plugins.trtllm import server

        return server.serve_privately(original, call)
    with settings.refusals():
        if len(values) > 1:
            raise ShadowError("the YAML has both shadow_engine and shadow-engine")
        if values and (options := read_options(values[0])):
            _become_worker(options, call.arguments)
    return original(*args, **kwargs)


def _become_worker(options: Options, arguments: dict[str, Any]) -> None:
    from shadow_core.in_engine import launch

    print(f"shadow-engine: warning: {WARNING}", file=sys.stderr)
    settings.refuse(unsupported(arguments["llm_args"], arguments))
    hooks = plugin.checked()
    hooks.check()
    listen = Listen(arguments["host"], arguments["port"])
    launch.become_worker(hooks, options, listen, api_key=None, parks_early=True)
