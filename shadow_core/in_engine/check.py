"""`doctor` runs this in an engine's environment, to check its plugin or to read a command."""

import argparse
import importlib
import io
import json
import sys
from collections.abc import Callable
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

from shadow_core.base import listener
from shadow_core.base.allocator import check_allocator
from shadow_core.base.errors import ShadowError
from shadow_core.base.settings import Options
from shadow_core.in_engine import launch, plugin


def check_hooks(package: str) -> str:
    hooks = plugin.checked(package)
    hooks.check()
    warning = hooks.version_warning()
    verdict = f"{hooks.engine} has every hook and attribute"
    return verdict + (f", but {warning}" if warning else "")


def _parse(preview: Any, words: list[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
    try:
        with redirect_stderr(io.StringIO()) as said:
            args = preview.parse(words)
            return args, preview.describe(args)
    except SystemExit:
        raise ShadowError(said.getvalue().partition("error: ")[2] or "it starts nothing") from None
    except (ImportError, AttributeError):
        raise  # the engine is not as we know it, which says nothing of the command
    except Exception as error:  # engines have no one class for a wrong option
        raise ShadowError(str(error)) from None


def _config_of(model: str, revision: str | None, overrides: Any) -> dict[str, Any] | str:
    """The model's config.json, or why there is none."""
    try:
        path = Path(model, "config.json")
        if not (path.parent.exists() or path.is_absolute()):
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(model, path.name, revision=revision))
        config = json.loads(path.read_bytes(), parse_constant=str)  # some have Infinity
        return {**config, **(overrides or {})}
    except Exception as error:  # nor has the hub's client
        cause = str(error).strip().partition("\n")[0]
        return f"the config.json of {model} cannot be read: {cause}"


def read_command(package: str, words: list[str]) -> dict[str, Any]:
    """The fields of `cli.verdict.Reading`."""
    preview, hooks = importlib.import_module(f"{package}.preview"), plugin.load(package, False)
    reading = {"engine": hooks.engine, "warning": hooks.version_warning()}
    try:
        args, facts = _parse(preview, words)
    except ShadowError as error:
        return reading | {"parsed": False, "refused": [" ".join(str(error).split())]}
    refused = [name for name, used in facts["unsupported"].items() if used]
    refused = [f"{name} cannot be used with a shadow engine" for name in refused]

    def attempt(step: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return step(*arguments)
        except ShadowError as error:
            return refused.append(str(error))

    if not hasattr(args, "shadow_engine"):
        refused.append(f"{hooks.engine} does not load our plugin, so it has no --shadow-engine")
    args.shadow_engine = True  # a stock command is judged as if it had the flag
    options = attempt(Options.from_flags, args) or Options()
    if facts["listen"].uds and options.router and not options.advertise:
        refused.append("--shadow-router with --uds needs --shadow-advertise")
    attempt(listener.tls_context, facts["listen"])
    attempt(check_allocator)
    attempt(launch.check_peers, attempt(facts["peers_of"], args), options)
    attempt(plugin.checked, package)
    deferred = ("cold", "--shadow-kv deferred") if options.kv == "deferred" else None
    return reading | {
        "refused": refused,
        "cache": deferred or facts["cache"],
        "config": _config_of(facts["model"], facts["revision"], facts["overrides"]),
        "families": facts.get("families", {}),
        "has_spare": not (options.no_spare or options.join),
    }


def main(package: str, *command: str) -> None:
    """A command's options follow `--`."""
    try:
        if command:
            print(f"\nverdict: {json.dumps(read_command(package, [*command[1:]]))}")
        else:
            print(f"\nverdict: {check_hooks(package)}")
    except ShadowError as error:
        sys.exit(f"\nverdict: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
