"""Prose: an output whose text the engine's parsers passed on whole, in one event.

A run of it leaves the parsers as one output with all of its text would, and is far quicker to
replay so. A tool call's arguments are never prose, since parsers take those piece by piece.
"""

import json
import re
from collections.abc import Sequence

# Of chats, Messages and Responses.
_EVENT = re.compile(rb"data: |event: (content_block_delta|response\.\w+_text\.delta)\n")
_FIELD = re.compile(rb'"(content|reasoning|reasoning_content|text|thinking|delta)": ?(?="[^"])')
_TOOL_CALL = re.compile(rb'"tool_calls": ?\[\{')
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


def renumbered(events: bytes, counter: str, by: int) -> bytes:
    """An engine that has replayed runs of prose has counted too few events."""

    def count_on(data: re.Match[bytes]) -> bytes:
        if counter in (fields := json.loads(data[1])):
            fields[counter] += by
        return b"data: " + json.dumps(fields, separators=(",", ":")).encode()

    return _DATA.sub(count_on, events)
