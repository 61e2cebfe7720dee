"""What a plugin says of its engine's routes."""

import json
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Answers:
    """A route whose answers can be continued."""

    # Its events are numbered, or open and close blocks, so it is replayed as if it had a parser.
    stateful: bool = False
    clock: str | None = "created"  # the field that has the time of the response
    counter: str | None = None  # the field that numbers its events
    # Given the application and the body: whether the engine itself may act on the world.
    has_effects: Callable[[Any, bytes], bool] | None = None


@dataclass(frozen=True)
class Change:
    """A route that makes, or removes, the thing that the body's `key` field names."""

    key: str
    removes: bool = False


@dataclass(frozen=True)
class Events:
    """The methods behind a background response that is streamed, and can be read again."""

    source: str  # yields its events
    writer: str  # its task, which keeps them
    reader: str  # yields those that are kept, after a given one


@dataclass(frozen=True)
class Stored:
    """What the engine's Responses server keeps, besides the responses themselves."""

    server: str  # its class, as a hook's target names one
    tables: Collection[str]  # its other dicts by a response's id
    events: Events | None = None


@dataclass(frozen=True)
class Routes:
    continued: Mapping[str, Answers] = field(default_factory=dict)  # ROUTE/* is any ROUTE/NAME
    refused: Collection[str] = ()  # these, and ROUTE/NAME, change state that a takeover would lose
    replayed: Mapping[str, Change] = field(default_factory=dict)
    ids_from: Collection[str] = ()  # parts of the paths of the files that make a response's ids
    stored: Stored | None = None


def _runs_tools(app: Any, body: bytes) -> bool:
    server = getattr(getattr(app.state, "openai_serving_responses", None), "tool_server", None)
    with suppress(ValueError, TypeError, AttributeError):  # then the engine will refuse it
        tools = server and json.loads(body).get("tools")
        return any(tool.get("type") not in ("function", "custom") for tool in tools or ())
    return False


# The routes that vLLM and SGLang both have.
USUAL = {
    "/v1/completions": Answers(),
    "/v1/chat/completions": Answers(),
    "/v1/messages": Answers(stateful=True, clock=None),
    "/v1/responses": Answers(
        stateful=True, clock="created_at", counter="sequence_number", has_effects=_runs_tools
    ),
}
