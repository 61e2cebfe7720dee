"""The kinds of traffic through which an engine is killed."""

from collections.abc import Callable
from typing import Any, NamedTuple

TEXT = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
TOOLS = [{"type": "function", "function": {"name": "note", "parameters": TEXT}}]


def completion(prompt: Any) -> dict[str, Any]:
    return {"prompt": prompt}


def chat_with_tools(prompt: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": prompt}], "tools": TOOLS}


def under_a_schema(prompt: str) -> dict[str, Any]:
    """With a reasoning parser, a grammar applies only once the reasoning has ended."""
    schema = {"type": "json_schema", "json_schema": {"name": "note", "schema": TEXT}}
    return {"prompt": f"{prompt} </think>", "response_format": schema}


class Load(NamedTuple):
    body: Callable[[Any], dict[str, Any]]
    streams: int
    tokens: int  # in each answer
    tokens_in: int  # that the typical answer has at a kill, at least
    tokens_left: int  # and that it lacks


LOADS = {
    "plain": Load(completion, 64, 400, 200, 140),
    "many": Load(completion, 256, 450, 200, 120),
    "schema": Load(under_a_schema, 64, 400, 200, 140),
    "agent": Load(chat_with_tools, 64, 11_200, 1500, 3000),
    "long-agent": Load(chat_with_tools, 64, 11_200, 6500, 100),  # the third kill is near 8,000
}
