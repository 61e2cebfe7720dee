"""Whether this machine and its engines, or one command, can run a shadow."""

import argparse
import asyncio
import functools
import importlib
import importlib.metadata
import importlib.util
import json
import os
import pkgutil
import signal
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from shadow_core.base.allocator import check_allocator
from shadow_core.base.errors import ShadowError
from shadow_core.base.processes import Child, module_command
from shadow_core.cli import verdict
from shadow_core.cli.interpreter import invocation_of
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


async def _ask_engine(
    python: list[str], plugin: str, *words: str, env: dict[str, str] | None = None
) -> str:
    """In a process of its own, since engines print, crash and disagree when imported."""
    module = module_command("shadow_core.in_engine.check", f"{PLUGINS}.{plugin}", *words)[1:]
    try:
        process = await asyncio.create_subprocess_exec(
            *python, *module, stdout=-1, stderr=-2, env=env
        )
    except OSError as error:
        raise ShadowError(f"{python[0]} cannot be run: {error.strerror}") from None
    output = (await process.communicate())[0].decode(errors="replace").strip().splitlines()
    verdicts = [line.removeprefix("verdict: ") for line in output if line.startswith("verdict: ")]
    if process.returncode or not verdicts:
        raise ShadowError((verdicts or output or ["it crashed when imported"])[-1])
    return verdicts[-1]


def _plugins() -> list[str]:
    folders = importlib.import_module(PLUGINS).__path__
    return [module.name for module in pkgutil.iter_modules(folders)]


def _is_installed(plugin: str) -> bool:
    name = importlib.import_module(f"{PLUGINS}.{plugin}").DISTRIBUTION
    return any(importlib.metadata.distributions(name=name))


async def _no_engine() -> str:
    raise ShadowError(f"none of {', '.join(_plugins())} is installed for {sys.executable}")


def _show(mark: str, topic: str, text: str) -> None:
    print(f"{mark:5} {topic:10} {text}", flush=True)


async def _try_machine(as_json: bool) -> bool:
    from shadow_core.pages.cuda import visible_gpus

    checks: list[tuple[str, Callable[[], Awaitable[str]]]]
    checks = [("kernel", _kernel), ("allocator", _allocator)]
    checks += [("memory", functools.partial(_memory, gpu)) for gpu in visible_gpus() or [HOST]]
    checks += [
        (plugin, functools.partial(_ask_engine, [sys.executable], plugin))
        for plugin in filter(_is_installed, _plugins())
    ] or [("engine", _no_engine)]
    results = []
    for name, check in checks:
        try:
            ok, text = True, await check()
        except ShadowError as error:
            ok, text = False, str(error)
        results.append({"name": name, "ok": ok, "text": text})
        if not as_json:
            _show("ok" if ok else "FAIL", name, text)
    if as_json:
        print(json.dumps({"checks": results}, indent=2))
    return all(result["ok"] for result in results)


async def _judge(command: list[str]) -> dict[str, Any]:
    python, words, env = invocation_of(command)
    known = []
    for plugin in _plugins():
        if importlib.util.find_spec(name := f"{PLUGINS}.{plugin}.preview") is None:
            continue
        preview = importlib.import_module(name)
        known += preview.STARTS
        for start in map(str.split, preview.STARTS):
            if words[: len(start)] == start:
                try:
                    said = await _ask_engine(python, plugin, "--", *words[len(start) :], env=env)
                    reading = msgspec.json.decode(said, type=verdict.Reading)
                except (ShadowError, msgspec.DecodeError) as error:
                    needs = f"{plugin} and this shadow-engine"
                    raise ShadowError(f"does {' '.join(python)} have {needs}? {error}") from None
                return verdict.judge(reading, preview.FAMILIES, preview.COST)
    raise ShadowError(f"doctor can judge only commands that begin: {', '.join(known)}")


async def run(args: argparse.Namespace) -> int:
    if not args.words:
        return int(not await _try_machine(args.json))
    found = await _judge(args.words)
    if args.json:
        print(json.dumps(found, indent=2))
    else:
        for line in verdict.lines(found):
            _show(*line)
    return int(not found["accepted"])
