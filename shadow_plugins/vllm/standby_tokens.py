"""Each standby's tokens as an array, for the second model runner.

It copies all tokens of each request that is new to it. From lists, that is a quarter of the pause.
"""

from array import array
from typing import Any

import numpy as np

from shadow_core.in_engine.hooks import Original

_arrays: dict[int, tuple[list[int], "array[int]"]] = {}  # by the identity of the list


class _Staged(array):  # type: ignore[type-arg]
    """In place of the list in which vLLM gathers them before 0.35."""

    def clear(self) -> None:
        del self[:]


def follow(request: Any) -> None:
    tokens = request._all_token_ids
    _, ready = _arrays.setdefault(id(tokens), (tokens, array("i")))
    ready.fromlist(tokens[len(ready) :])


def forget(request: Any) -> None:
    _arrays.pop(id(request._all_token_ids), None)


def forget_all() -> None:
    _arrays.clear()


def stage(original: Original, tensor: Any, index: int, start: int, values: Any) -> None:
    if _arrays and (known := _arrays.pop(id(values), None)):
        known[1].fromlist(values[len(known[1]) :])
        values = known[1]
        if type(tensor._staged_write_contents) is list:
            tensor._staged_write_contents = _Staged("i", tensor._staged_write_contents)
    original(tensor, index, start, values)


def upload(original: Original, data: Any, *args: Any, **kwargs: Any) -> Any:
    return original(np.array(data) if type(data) is _Staged else data, *args, **kwargs)
