"""Whether this machine and its engines can run a shadow, found out by trying."""

import argparse
import asyncio
import functools
import importlib
import importlib.metadata
import os
import pkgutil
import signal
import sys
from collections.abc import Awaitable, Callable

from shadow_core.base.allocator import check_allocator
from shadow_core.base.errors import ShadowError
from shadow_core.base.processes import Child, module_command
from shadow_core.pages.backend import HOST, PAGE
from shadow_core.pages.devices import open_backend

PLUGINS = "shadow_plugins"


async def _kernel() -> str:
    child = Child(["sleep", "5"], {})
    child.cut_tether()
    try:
        code = await child.exited()
    except OSError as error:
        raise ShadowError(f"pidfds are missing ({error}); Linux 5.3 or newer is needed") from None
    if code != -signal.SIGKILL:
        raise ShadowError("this kernel does not kill a process group when its pipe closes")
    return f"Linux {os.uname().release} can tether and watch processes"


async def _allocator() -> str:
    check_allocator()
    return "no setting keeps weights out of shared pages"


async def _memory(device: str) -> str:
    try:
        os.close(open_backend(device).create(PAGE))
    except ShadowError as error:
        raise ShadowError(f"{device} cannot export pages: {error}") from None
    return f"{device} can share pages" + " (no GPU is visible: CPU engines only)" * (device == HOST)


async def _engine(plugin: str) -> str:
    """In a process of its own, since engines print, crash and disagree when imported."""
    process = await asyncio.create_subprocess_exec(
        *module_command("shadow_core.in_engine.check", f"{PLUGINS}.{plugin}"), stdout=-1, stderr=-2
    )
    output = (await process.communicate())[0].decode(errors="replace").strip().splitlines()
    verdicts = [line.removeprefix("verdict: ") for line in output if line.startswith("verdict: ")]
    if process.returncode or not verdicts:
        raise ShadowError((verdicts or output or ["it crashed when imported"])[-1])
    return verdicts[-1]


def _is_installed(plugin: str) -> bool:
    name = importlib.import_module(f"{PLUGINS}.{plugin}").DISTRIBUTION
    return any(importlib.metadata.distributions(name=name))


async def run(_: argparse.Namespace) -> int:
    from shadow_core.pages.cuda import visible_gpus

    checks: list[tuple[str, Callable[[], Awaitable[str]]]]
    checks = [("kernel", _kernel), ("allocator", _allocator)]
    checks += [("memory", functools.partial(_memory, gpu)) for gpu in visible_gpus() or [HOST]]
    folders = importlib.import_module(PLUGINS).__path__
    plugins = [module.name for module in pkgutil.iter_modules(folders)]
    engines = list(filter(_is_installed, plugins))
    checks += [(plugin, functools.partial(_engine, plugin)) for plugin in engines]
    failed = not engines
    for name, check in checks:
        try:
            print(f"ok    {name:10} {await check()}", flush=True)
        except ShadowError as error:
            print(f"FAIL  {name:10} {error}", flush=True)
            failed = True
    if not engines:
        print(f"FAIL  {'engine':10} none of {', '.join(plugins)} is installed for {sys.executable}")
    return int(failed)
