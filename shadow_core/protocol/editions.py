"""An *edition* is one command of a worker's. Its engines are all alike, and a reload makes another.

The first engine of an edition takes from the edition before whatever it can show to be the same.
"""

import os

from msgspec import Struct

from shadow_core.base.settings import FIRST_EDITION
from shadow_core.protocol.engine import Order, ProbeAnswer

VARIABLE = "SHADOW_ENGINE_EDITION"  # in all processes of an engine
TO_ADOPT = "to adopt that, use `shadow-engine reload`, or with --shadow-join a new --shadow-edition"


def own() -> str:
    return os.environ.get(VARIABLE, FIRST_EDITION)


class Origins(Struct, frozen=True):
    """Where each thing of a rank's comes from. Two ranks with one origin share that thing."""

    family: str  # the worker's first pages
    model: str  # what its weights mean
    weights: str  # their pages
    cache: str  # what its KV pages hold
    kv: str  # those pages


class Descent(Struct):
    origins: Origins
    server: str  # a digest of the files and options that shape its answers
    reference: ProbeAnswer | None  # from the edition before, if it has the same model
    borrows: bool  # it has that edition's weights, and has yet to show that it can use them


class GetDescent(Order[Descent]):
    """To each rank."""


class Lineage(Struct, frozen=True):
    """What an engine has in common with others: equal fields mean the same thing."""

    edition: str
    family: str
    answers: str
    weights: str
    cache: str
    kv: frozenset[str] = frozenset()
    longest: int | None = None  # of the sequences that it takes, where it says so


def continues(later: Lineage | None, earlier: Lineage | None) -> bool:
    """Whether one engine can go on with the answers that another has begun."""
    if later is None or earlier is None or later.edition == earlier.edition:
        return True
    return later.answers == earlier.answers and (later.longest or 0) >= (earlier.longest or 0)
