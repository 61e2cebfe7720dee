"""Notes: from the engine that began an answer to the one that continues it.

They say which tokens lie behind the bytes that a client has. The gateway keeps them unread, as
JSON values parted by commas. The commonest, the next tokens of a request's only sequence, is just
a number or a list of numbers.
"""

import json
from typing import Any

import msgspec

from shadow_core.protocol.records import as_plain

# How an engine's event begins if it says that the answer has failed.
ERROR_EVENTS = (b'data: {"error"', b"event: error")

# What one sequence gained in one engine step: `index`, `tokens`, and whatever else the plugin
# needs to rebuild that step.
Step = dict[str, Any]


class Pins(msgspec.Struct, tag=True):
    """What must stay the same in every event of a response."""

    seed: bytes  # of its ids
    time: str | None  # that field, as it was first sent


class PromptTokens(msgspec.Struct, tag=True):
    digest: str  # of the prompt's text
    tokens: bytes  # as 32-bit numbers


class Steps(msgspec.Struct, tag=True):
    """The steps behind one output of one call."""

    call: int
    steps: list[Step]


class Prose(msgspec.Struct, tag=True):
    """An edge among the outputs of a request's only sequence. See `in_engine.streams.prose`."""

    follows: bool  # up to the next edge


Note = int | list[int] | Pins | PromptTokens | Steps | Prose


def encode(note: Note) -> bytes:
    if type(note) is int:
        return b"%d" % note
    # msgspec's own JSON would turn an infinite log-probability into null.
    return json.dumps(msgspec.to_builtins(note, enc_hook=as_plain), separators=(",", ":")).encode()


def decode(notes: bytes) -> list[Note]:
    return msgspec.convert(json.loads(b"[%b]" % notes), list[Note])


def count_tokens(notes: bytes) -> int:
    count = 0
    for note in decode(notes):
        if isinstance(note, Steps):
            count += sum(len(step["tokens"]) for step in note.steps)
        elif isinstance(note, int | list):
            count += 1 if isinstance(note, int) else len(note)
    return count
