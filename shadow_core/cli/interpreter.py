"""Which Python an engine's command would run in, which need not be ours."""

import itertools
import os
import re
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from shadow_core.base.errors import ShadowError

_PYTHON = re.compile(r"python[\d.]*")


class Invocation(NamedTuple):
    python: list[str]
    words: list[str]  # the first is the program's bare name, or `python`
    env: dict[str, str]


def _python_of(script: Path) -> list[str]:
    with script.open(errors="replace") as file:
        first = file.readline(4096)
    if first.startswith("#!") and "python" in first:
        return first[2:].split()
    beside = script.resolve().with_name("python")  # installers wrap long paths in a shell script
    return [str(beside) if beside.exists() else sys.executable]


def locate(command: list[str]) -> tuple[dict[str, str], list[str]]:
    """The `NAME=value` with which it may begin, as in a shell, and the rest with a whole path."""
    command = command[command[:1] == ["env"] :]
    words = list(itertools.takewhile(re.compile(r"\w+=").match, command))
    given = dict(word.split("=", 1) for word in words)
    program, *rest = command[len(words) :] or [""]
    if (path := shutil.which(program, path=(os.environ | given).get("PATH"))) is None:
        raise ShadowError(f"the program {program!r} was not found")
    return given, [os.path.abspath(path), *rest]


def invocation_of(command: list[str]) -> Invocation:
    given, (path, *rest) = locate(command)
    env = os.environ | given
    if _PYTHON.fullmatch(name := Path(path).name):
        return Invocation([path], ["python", *itertools.dropwhile("-u".__eq__, rest)], env)
    return Invocation(_python_of(Path(path)), [name, *rest], env)
