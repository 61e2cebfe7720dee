"""Ask a worker to change its engines' command, and show how that goes."""

import argparse
import asyncio
import json
import os
import signal
import subprocess
import sys
import time

import msgspec

from shadow_core.base.errors import ShadowError
from shadow_core.base.folder import Folder
from shadow_core.base.settings import DRAIN_TIMEOUT
from shadow_core.cli.interpreter import invocation_of, locate
from shadow_core.protocol.records import VERSION, Record, Refusal
from shadow_core.protocol.reload import Launch, Reload, Reloaded, ReloadNews, Step
from shadow_core.protocol.transport import Channel

_ASK_VERSION = "from shadow_core.protocol.records import VERSION; print(VERSION)"


def _launch_of(words: list[str]) -> Launch:
    """A shadow-engine that knows no reload, or none at all, would start a server of its own."""
    python, _, env = invocation_of(words)
    try:
        asked = subprocess.run([*python, "-P", "-c", _ASK_VERSION], env=env, capture_output=True)
    except OSError as error:
        raise ShadowError(f"the command's Python cannot be run: {error}") from None
    if asked.returncode:
        raise ShadowError(f"shadow-engine is not installed for {python[0]}")
    if (theirs := asked.stdout.decode().strip().rpartition("\n")[2]) != str(VERSION):
        raise ShadowError(
            f"the shadow-engine of {python[0]} speaks protocol {theirs}, not {VERSION}; "
            "changing that takes a restart of the worker"
        )
    given, command = locate(words)
    return Launch(command, os.getcwd(), given)


async def _follow(folder: Folder, request: Reload) -> Reloaded:
    began = time.monotonic()
    try:
        channel = Channel.connect(folder.socket("supervisor"))
    except OSError:
        raise ShadowError(
            f"no supervisor runs in {folder.path}; a joined worker is changed by starting its "
            "engines anew, one at a time, with a new --shadow-edition"
        ) from None
    with channel:
        try:
            channel.send(request)
            while True:
                news: Record = (await channel.next(ReloadNews, Refusal))[0]
                if isinstance(news, Refusal):
                    raise ShadowError(news.error)
                if isinstance(news, Reloaded):
                    return news
                assert isinstance(news, Step)
                note = "" if news.armed else " (not armed)"
                print(f"{time.monotonic() - began:6.1f} s  {news.text}{note}", file=sys.stderr)
        except OSError:
            raise ShadowError("the worker ended during the reload") from None


async def run(args: argparse.Namespace) -> int:
    began = time.monotonic()
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, os._exit, 128 + signal.SIGINT)
    timeout = args.timeout or (0 if args.force else DRAIN_TIMEOUT)
    try:
        folder = Folder.find(args.dir)
        launch = _launch_of(args.words) if args.words else None
        result = await _follow(folder, Reload(launch, timeout, args.force))
    except ShadowError as error:
        result = Reloaded(str(error))
    seconds = round(time.monotonic() - began, 1)
    if args.json:
        print(json.dumps(msgspec.to_builtins(result) | {"seconds": seconds}, indent=2))
    elif result.to is not None:
        print(
            f"{result.to} took over from {result.source}. Weights: {result.weights}. "
            f"Cache: {result.cache}. Open answers: {result.answers}."
        )
    if result.error is not None:
        print(f"shadow-engine: error: {result.error}", file=sys.stderr)
    if result.armed is not None and not args.json:
        print("Armed." if result.armed else "NOT ARMED.")
    return int(result.error is not None)
