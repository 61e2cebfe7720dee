"""Telling an operator what happened when engines died."""

import argparse
import json
import sys
import textwrap
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import msgspec

from shadow_core.base.errors import ShadowError
from shadow_core.base.folder import Folder
from shadow_core.monitoring import crashes
from shadow_core.monitoring.crashes import Crash


def _block(title: str, text: str) -> str:
    return f"{title}:\n{textwrap.indent(textwrap.dedent(text), '  ')}"


def _details(crash: Crash) -> Iterator[str]:
    yield f"{crash.cause}: {crash.reason}"
    if crash.traceback:
        yield _block("Its last output", crash.traceback)
    for pid, stack in crash.stacks.items():
        yield _block(f"Process {pid} was at", stack)
    if over := crash.takeover:
        yield f"{over.to} took over in {over.milliseconds:.1f} ms, with the cache {over.cache}."
    else:
        yield "It served no client." if crash.role == "shadow" else "No engine took over."
    if clients := crash.clients:
        yield (
            f"Requests in flight: {clients.continued} continued, {clients.resent} sent again, "
            f"{clients.failed} failed, {clients.suspected} held back as suspects."
        )
        for title, requests in (("Suspected", clients.suspects), ("Failed", clients.failures)):
            if requests:
                yield _block(title, "\n".join(requests))


def _files(args: argparse.Namespace) -> list[Path]:
    if args.crash_dir and args.dir:
        raise ShadowError("give either --dir or --crash-dir")
    try:
        folder = Path(args.crash_dir) if args.crash_dir else Folder.find(args.dir).crashes
    except ShadowError as error:
        raise ShadowError(f"{error}, or a folder of reports with --crash-dir") from None
    try:
        return crashes.files(folder) if args.crash_dir or folder.exists() else []
    except OSError as error:
        raise ShadowError(f"cannot read {folder}: {error.strerror}") from None


async def show(args: argparse.Namespace) -> int:
    found, unread = [], False
    for path in _files(args):
        try:
            found.append(crashes.read(path))
        except ShadowError as error:
            unread = True
            print(f"shadow-engine: error: {error}", file=sys.stderr)
    shown = sorted(found, key=lambda crash: crash.time)[-args.last :]
    if args.json:
        print(json.dumps(msgspec.to_builtins(shown), indent=2))
        return unread
    for crash in shown:
        when = datetime.fromtimestamp(crash.time).astimezone().isoformat(" ", "milliseconds")
        print(f"{when}  {crash.engine} of {crash.worker}, while {crash.role}")
        print(textwrap.indent("\n".join(_details(crash)), "  "), end="\n\n")
    print(f"Crashes shown: {len(shown)} of {len(found)}.")
    return unread
