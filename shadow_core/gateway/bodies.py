"""Knowing a request again by its body, without keeping the body."""

import hashlib
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from shadow_core.protocol.tunnel import RequestHead


class Fingerprint(NamedTuple):
    size: int
    digest: bytes

    @classmethod
    def of(cls, head: RequestHead, body: Sequence[bytes]) -> "Fingerprint":
        digest = hashlib.sha256(ascii((head.method, head.path, head.query_string)).encode())
        for part in body:
            digest.update(part)
        return cls(sum(map(len, body)), digest.digest())


class Memory:
    """A number for each of the latest bodies. Their sizes spare most requests from being hashed."""

    def __init__(self, most: int, seconds: float) -> None:
        self._most, self._seconds = most, seconds
        self._entries: OrderedDict[Fingerprint, tuple[float, int]] = OrderedDict()
        self._sizes: Counter[int] = Counter()

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, body: Fingerprint | None) -> bool:
        return body in self._entries

    def has_size(self, size: int) -> bool:
        return size in self._sizes

    def get(self, body: Fingerprint) -> int:
        return self._entries.get(body, (0, 0))[1]

    def add(self, body: Fingerprint, now: float, number: int = 0) -> None:
        self.discard(body)
        self._entries[body] = now + self._seconds, number
        self._sizes[body.size] += 1
        if len(self._entries) > self._most:
            self.discard(next(iter(self._entries)))

    def discard(self, body: Fingerprint) -> None:
        if self._entries.pop(body, None):
            self._sizes[body.size] -= 1
            if not self._sizes[body.size]:
                del self._sizes[body.size]

    def expire(self, now: float) -> None:
        while self._entries and (oldest := next(iter(self._entries.items())))[1][0] <= now:
            self.discard(oldest[0])

    def clear(self) -> None:
        self._entries.clear()
        self._sizes.clear()
