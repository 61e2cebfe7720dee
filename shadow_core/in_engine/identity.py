"""Refusing to be the shadow of an engine that is another server than this one.

A snapshot cannot hold a model's folder, and engines that join a worker each take their own. So an
engine also describes itself in its folder, and compares that with the engines that are alive.
"""

import fcntl
import hashlib
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from shadow_core.base.errors import ShadowError
from shadow_core.base.folder import is_locked
from shadow_core.in_engine.keeper_link import KeeperLink
from shadow_core.protocol import records
from shadow_core.protocol.engine import Identity

FILE = "identity.json"
# The files in a model's or an adapter's folder that say what it answers. The weights of a model
# are left out: the engines share one copy.
_SETTINGS = """
    *config.json params.json chat_template* *.jinja tokenizer* tekken.json vocab.* merges.txt
    special_tokens_map.json added_tokens.json modeling*.py adapter_model.*
"""


def _digest(file: Path) -> str:
    with file.open("rb") as contents:
        return hashlib.file_digest(contents, "sha256").hexdigest()[:12]


def describe(
    options: Mapping[str, Any], files: Mapping[str, str], folders: Iterable[Any]
) -> dict[str, Any]:
    """`files` are by option. Those `folders` that are names on a hub are passed over."""
    described = {f"--{name.replace('_', '-')}": value for name, value in options.items()}
    for name, file in files.items():
        described[f"the file of --{name.replace('_', '-')}"] = _digest(Path(file))
    for folder in {folder for folder in folders if folder and os.path.isdir(folder)}:
        for found in {found for name in _SETTINGS.split() for found in Path(folder).glob(name)}:
            with suppress(OSError):
                described[str(found)] = _digest(found)
    return described


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    return sorted(key for key in {*ours, *theirs} if ours.get(key) != theirs.get(key))


def check(link: KeeperLink, described: dict[str, Any]) -> None:
    own, data = link.folder.engines / link.engine / FILE, records.encode(Identity(described))
    ours = records.decode(data, Identity).parts  # with lists for tuples, as theirs has
    for other in link.folder.engines.glob(f"*/{FILE}"):
        theirs = records.load(other, Identity)
        if theirs and is_locked(other) and (changed := differences(ours, theirs.parts)):
            raise ShadowError(
                f"this engine would be another server than {other.parent.name}, since these "
                f"have changed: {', '.join(changed)}; change them back, or restart the worker"
            )
    own.write_bytes(data)
    fcntl.flock(os.open(own, os.O_RDONLY), fcntl.LOCK_EX)  # for as long as this process lives
