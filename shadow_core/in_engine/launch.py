"""From the user's command to a worker."""

import dataclasses
import os
import sys
from typing import NoReturn

from shadow_core.base.errors import ShadowError
from shadow_core.base.processes import module_command
from shadow_core.base.settings import Listen, Options, Spec
from shadow_core.in_engine.hooks import Hooks


def check_allocator() -> None:
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        value = "".join(os.environ.get(name, "").lower().split())
        for setting in ("expandable_segments:True", "backend:cudaMallocAsync"):
            if setting.lower() in value:
                raise ShadowError(f"{name}={setting} keeps weights out of shared pages; remove it")
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") not in ("", "0"):
        raise ShadowError("PYTORCH_NO_CUDA_MEMORY_CACHING keeps weights out of shared pages")


def become_worker(
    hooks: Hooks,
    options: Options,
    listen: Listen,
    api_key: str | None,
    admin_key: str | None = None,
    parks_early: bool = False,
) -> NoReturn:
    """Replace this process, and the engine that it has imported, with a small one of ours.

    Each engine is then the user's own command, run again.
    """
    check_allocator()
    if warning := hooks.version_warning():
        print(f"shadow-engine: warning: {warning}", file=sys.stderr)
    if listen.uds:
        listen = dataclasses.replace(listen, uds=os.path.abspath(listen.uds))
        if options.router and not options.advertise:
            raise ShadowError("--shadow-router with --uds needs --shadow-advertise")
    spec = Spec(
        [sys.executable, *sys.orig_argv[1:]], options, listen, api_key, admin_key, parks_early
    )
    module = "shadow_core.keeper.main" if options.join else "shadow_core.supervisor.main"
    sys.stdout.flush()
    os.execve(sys.executable, module_command(module), os.environ | spec.environment())
