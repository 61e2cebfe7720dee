"""A scheduler's line to the relay of KV events. It never waits for the relay."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from shadow_core.base.folder import Folder
from shadow_core.base.logs import log
from shadow_core.protocol.kv_events import (
    ALL,
    OFFLOADED,
    SOCKET,
    Batch,
    CacheNews,
    Cleared,
    Holdings,
    Unannounced,
)
from shadow_core.protocol.transport import Channel

_MARKS = {None: b"", "GPU": b"", "CPU": OFFLOADED, "CPU_PINNED": OFFLOADED}  # by medium


def batch_of(
    batch: Any, key: Callable[[Any, Any], bytes], removal: Callable[..., Any], cleared: bytes = ALL
) -> Batch:
    """Both functions take an engine's event, and the hash of one of its blocks.

    `cleared` is what the engine has lost when it says that all blocks are.
    What a connector has stored elsewhere is passed on, but a takeover changes nothing of it.
    """
    changes: list[tuple[bytes, bytes | None]] = []
    for event in batch.events:
        if (kind := type(event).__name__) == "AllBlocksCleared":
            changes.append((cleared, None))
            continue
        for block in event.block_hashes if event.medium in _MARKS else ():
            undo = msgspec.msgpack.encode(removal(event, block)) if kind == "BlockStored" else None
            changes.append((_MARKS[event.medium] + key(event, block), undo))
    return Batch(msgspec.msgpack.encode(batch), changes)


class Announcer:
    """News is sent at once, so what a step has cached is announced before it is in the journal."""

    def __init__(self, folder: Folder, replica: int, longest_backlog: int) -> None:
        self._folder, self._replica, self._longest = folder, replica, longest_backlog
        self._channel: Channel | None = None
        self._backlog: deque[CacheNews] = deque()
        self._has_begun, self._since = False, 0.0
        self._describe: Callable[[bytes], Iterable[Batch]] | None = None
        self._awaits_answer = False

    def begin(self) -> None:
        """The engine is about to park. News until now was of our own requests, and was dropped."""
        self._has_begun = True

    def tell(self, news: CacheNews) -> None:
        if not self._has_begun:
            return
        self._since = self._since or time.monotonic()
        if 0 < self._longest <= len(self._backlog):
            log.warning("the relay takes no KV events, so %d batches are lost", self._longest)
            self._backlog, self._describe = deque([Cleared()]), lambda _: ()
        self._backlog.append(news)
        self.catch_up()

    def reconcile(self, keys: bytes, describe: Callable[[bytes], Iterable[Batch]]) -> None:
        """For a cache that may hold more than was announced. Later news waits until that is."""
        self._describe = describe
        self.tell(Holdings(keys, wants_answer=True))

    def catch_up(self) -> None:
        try:
            while self._backlog or self._awaits_answer:
                self._channel = self._channel or Channel.connect(self._folder.socket(SOCKET))
                if self._awaits_answer:
                    if not self._channel.is_readable():
                        return
                    self._hear(self._channel.receive(Unannounced)[0])
                    continue
                news = self._backlog[0]
                news.replica, news.since = self._replica, self._since
                self._channel.send(news)
                self._backlog.popleft()
                self._awaits_answer = isinstance(news, Holdings) and news.wants_answer
        except ConnectionError:
            if self._channel is not None:
                self._channel.close()
            self._channel, self._awaits_answer = None, False
        except OSError:  # it is behind, or is yet to start
            pass

    def _hear(self, answer: Unannounced) -> None:
        assert self._describe is not None
        self._backlog.extendleft(reversed([*self._describe(answer.keys)]))
        self._describe, self._awaits_answer = None, False
