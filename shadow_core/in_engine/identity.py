"""Refusing to be the shadow of an engine that is another server than this one.

A snapshot cannot hold a model's folder, and engines that join a worker each take their own. So an
engine also describes itself in its folder, and compares that with the living engines of its
edition.
"""

import fcntl
import fnmatch
import hashlib
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from shadow_core.base.errors import ShadowError
from shadow_core.base.folder import is_locked
from shadow_core.in_engine.keeper_link import KeeperLink
from shadow_core.protocol import editions, records
from shadow_core.protocol.engine import Identity

# The files in a model's or an adapter's folder that say what it answers. The weights of a model
# are left out: the engines share one copy.
_SETTINGS = """
    *config.json params.json chat_template* *.jinja tokenizer* tekken.json vocab.* merges.txt
    special_tokens_map.json added_tokens.json modeling*.py adapter_model.*
"""
# What a change leaves true. One that is in neither list may change the weights.
_LEAVES_CACHE = """
    generation_config.json chat_template* *.jinja tokenizer* tekken.json vocab.* merges.txt
    special_tokens_map.json added_tokens.json
    --served-model-name *-template *-parser *-parser-plugin *log*-config-file
"""
_LEAVES_WEIGHTS = "adapter_* *processor_config.json --lora-* --mm-*"


def _file() -> str:
    return f"identity-{editions.own()}.json"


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


def _is_among(part: str, patterns: str) -> bool:
    return any(fnmatch.fnmatch(os.path.basename(part), pattern) for pattern in patterns.split())


def bears_on_cache(part: str) -> bool:
    return not _is_among(part, _LEAVES_CACHE)


def bears_on_weights(part: str) -> bool:
    return bears_on_cache(part) and not _is_among(part, _LEAVES_WEIGHTS)


def own(link: KeeperLink) -> dict[str, Any]:
    """In any process of an engine, once one has called `check`."""
    saved = records.load(link.folder.engines / link.engine / _file(), Identity)
    return saved.parts if saved else {}


def check(link: KeeperLink, described: dict[str, Any]) -> None:
    file, data = link.folder.engines / link.engine / _file(), records.encode(Identity(described))
    ours = records.decode(data, Identity).parts  # with lists for tuples, as theirs has
    for other in link.folder.engines.glob(f"*/{_file()}"):
        theirs = records.load(other, Identity)
        if theirs and is_locked(other) and (changed := differences(ours, theirs.parts)):
            raise ShadowError(
                f"this engine would be another server than {other.parent.name}, since these "
                f"have changed: {', '.join(changed)}; {editions.TO_ADOPT}"
            )
    file.write_bytes(data)
    fcntl.flock(os.open(file, os.O_RDONLY), fcntl.LOCK_EX)  # for as long as this process lives
