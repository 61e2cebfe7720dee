"""The ids in a response, made so that any engine that answers the request makes the same ones."""

import hashlib
import secrets
import uuid
from collections import Counter
from collections.abc import Collection
from types import FrameType


class Ids:
    """Each is a function of a secret seed, the line that asks for it, and how often that has."""

    def __init__(self, seed: bytes | None) -> None:
        self.seed = seed or secrets.token_bytes(16)
        self._made: Counter[str] = Counter()

    def next(self, place: str) -> uuid.UUID:
        self._made[place] += 1
        text = f"{place} {self._made[place]}".encode()
        return uuid.UUID(bytes=hashlib.blake2b(text, key=self.seed).digest()[:16], version=4)


def place_of(caller: FrameType, files: Collection[str]) -> str | None:
    """None unless one of these files asks, by itself or through a helper.

    Any other id may name something inside the engine, and must stay unique.
    """
    for frame in filter(None, (caller, caller.f_back)):
        for file in files:
            if file in (path := frame.f_code.co_filename):
                return f"{path.rpartition(file)[2]} {frame.f_lineno}"
    return None
