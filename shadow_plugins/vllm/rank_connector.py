"""A rank's KV connector, from its making until the KV pages are real."""

import functools
from collections.abc import Callable
from typing import Any

from shadow_core.in_engine.hooks import Original

_agent: Any = None
_postponed: list[Callable[[], None]] = []


def withhold(connector: Any) -> None:
    global _agent
    _agent = connector


def register(original: Original, *args: Any, **kwargs: Any) -> None:
    """A network card keeps to the pages that were behind an address when it was registered."""
    if _agent is None:
        original(*args, **kwargs)
    else:
        postpone(functools.partial(original, *args, **kwargs))


def postpone(action: Callable[[], None]) -> None:
    """Until the pages are real."""
    _postponed.append(action)


def hide(worker: Any) -> None:
    """Before each step, since the second model runner shows it again after a dummy one."""
    if _agent is not None:
        _show(worker, None)


def _show(worker: Any, agent: Any) -> None:
    from vllm.distributed.kv_transfer import kv_transfer_state

    if own := getattr(worker.model_runner, "kv_connector", None):
        own.set_disabled(agent is None)
    kv_transfer_state._KV_CONNECTOR_AGENT = agent


def connect(worker: Any) -> None:
    global _agent
    from vllm.config import set_current_vllm_config

    agent, _agent = _agent, None
    _show(worker, agent)
    with set_current_vllm_config(worker.vllm_config):
        while _postponed:
            _postponed.pop(0)()
