"""Prose: an output whose text the engine's parsers passed on whole, in one event.

A run of it leaves the parsers as one output with all of its text would, and is far quicker to
replay so. A tool call's arguments are never prose, since parsers take those piece by piece.
"""

import json
import re
from collections.abc import Sequence

from shadow_core.protocol.notes import Prose, Step

# Of chats, Messages and Responses.
_EVENT = re.compile(rb"data: |event: (content_block_delta|response\.\w+_text\.delta)\n")
_FIELD = re.compile(rb'"(content|reasoning|reasoning_content|text|thinking|delta)": ?(?="[^"])')
_TOOL_CALL = re.compile(rb'"tool_calls": ?\[\{')
# How parsers' markers begin. One that a parser missed in pieces, it would find in a run.
_OPENING = re.compile(r"[<\[◁]")
_DATA = re.compile(rb"(?m)^data: (\{.*)")

_spell = json.JSONEncoder(ensure_ascii=False).encode


def kind_of(events: Sequence[bytes], text: str) -> bytes | None:
    """What tells reasoning from an answer, or None if these events are not this text as prose."""
    if len(events) != 1 or (event := events[0]).count(b"\n\n") != 1:
        return None
    name, field = _EVENT.match(event), _FIELD.search(event)
    if not (name and field) or _TOOL_CALL.search(event):
        return None
    is_whole = event.startswith(_spell(text).encode(errors="replace"), field.end())
    return name[0] + field[1] if is_whole else None


class Runs:
    """Finds the runs of prose among one request's outputs, of which one is out at a time."""

    def __init__(self, continues: bool) -> None:
        self.replayed = 0  # outputs that were prose again
        self._kind: bytes | None = b"" if continues else None  # the open run's; b"" forces an edge
        self._has_one_sequence = True
        self._text = ""
        self._events: list[bytes] = []

    def begin(self, text: str) -> None:
        """An output with this new text is about to be formatted."""
        self._text, self._events = text, []

    def hear(self, event: bytes) -> None:
        if self._text:
            self._events.append(event)

    def end_replayed(self) -> None:
        self.replayed += kind_of(self._events, self._text) is not None

    def end_live(self, call: int, steps: list[Step]) -> Prose | None:
        """The edge to note before this output's steps, if there is one."""
        self._has_one_sequence &= call == 0 and all(step["index"] == 0 for step in steps)
        kind = kind_of(self._events, self._text) if self._has_one_sequence else None
        earlier = self._kind
        self._kind = b"" if kind and _OPENING.search(self._text) else kind
        return None if kind == earlier else Prose(follows=kind is not None)


def renumbered(events: bytes, counter: str, by: int) -> bytes:
    """An engine that has replayed runs of prose has counted too few events."""

    def count_on(data: re.Match[bytes]) -> bytes:
        if counter in (fields := json.loads(data[1])):
            fields[counter] += by
        return b"data: " + json.dumps(fields, separators=(",", ":")).encode()

    return _DATA.sub(count_on, events)
