"""What every message is, and the one version that all of them share."""

import functools
import json
import os
import re
import typing
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from shadow_core.base.errors import OutOfMemory, ShadowError

# Raise it with any change to this folder that a part of the old version would misread.
VERSION = 4

R = TypeVar("R")
K = TypeVar("K", bound="Record")


class Record(msgspec.Struct):
    """Travels as a JSON object of its fields, its class's name as `op`, and `protocol`."""


class Request(Record, Generic[R], kw_only=True):
    """A record that is answered with a `Reply` whose value is an R, or with a `Refusal`."""

    serial: int = 0  # for a connection that has several requests open at once

    def result(self, answer: "Answer") -> R:
        """The reply's value. Raises here what the other side raised."""
        if isinstance(answer, Refusal):
            raise (OutOfMemory if answer.out_of_memory else ShadowError)(answer.error)
        assert isinstance(answer, Reply)
        (kind,) = typing.get_args(self.__orig_bases__[0])  # type: ignore[attr-defined]
        return typing.cast(R, msgspec.convert(answer.value, kind))


class Answer(Record, kw_only=True):
    serial: int = 0


class Reply(Answer):
    value: Any = None


class Refusal(Answer):
    error: str
    out_of_memory: bool = False

    @classmethod
    def of(cls, error: ShadowError) -> "Refusal":
        return cls(str(error)[:4096], isinstance(error, OutOfMemory))


class BadRecord(ShadowError):
    """Another version's record, or one that is unknown or has a wrong field."""


@functools.cache
def op(kind: type[Record]) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", kind.__name__).lower()


@functools.cache
def _by_op(family: type[K]) -> dict[str, type[K]]:
    members = [_by_op(child) for child in family.__subclasses__()] or [{op(family): family}]
    return {name: kind for member in members for name, kind in member.items()}


def as_plain(value: object) -> object:
    """Engines have kinds of text and number of their own, which msgspec does not take."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    raise TypeError(f"a {type(value).__name__} cannot be sent")


def encode(record: Record) -> bytes:
    # msgspec's own JSON would turn an infinite log-probability into null.
    head = {"protocol": VERSION, "op": op(type(record))}
    return json.dumps(head | msgspec.to_builtins(record, enc_hook=as_plain)).encode()


def decode(data: bytes | str, *families: type[K]) -> K:
    """A record of one of these classes or their subclasses. Raises ValueError if it is no JSON."""
    fields = json.loads(data)
    if not isinstance(fields, dict):
        raise ValueError("not a JSON object")
    if (theirs := fields.get("protocol", 1)) != VERSION:  # version 1 seldom said so
        raise BadRecord(
            f"this part of shadow-engine speaks protocol {VERSION}, not {theirs!r}; "
            "install one version for every part of a worker"
        )
    name = str(fields.get("op"))
    for family in families:
        if kind := _by_op(family).get(name):
            try:
                return typing.cast(K, msgspec.convert(fields, kind))
            except msgspec.ValidationError as error:
                raise BadRecord(f"a bad {name!r} record: {error}") from None
    raise BadRecord(f"no {name!r} record is expected here")


def load(path: Path, kind: type[K]) -> K | None:
    """None unless the file has a whole record of this version."""
    with suppress(OSError, ValueError, BadRecord):
        return decode(path.read_bytes(), kind)
    return None


def save(path: Path, record: Record) -> bool:
    """Replace the file at once. If that fails the old one is removed: none is better than stale."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(encode(record))
        draft.replace(path)
    except OSError:
        for stale in (path, draft):
            with suppress(OSError):
                stale.unlink()
        return False
    return True
