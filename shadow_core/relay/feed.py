"""One replica's events as subscribers get them: numbered, and kept for those who missed some."""

import mmap
import time
from collections import deque
from pathlib import Path

import msgspec
import zmq
import zmq.asyncio

from shadow_core.base.errors import ShadowError
from shadow_core.base.settings import KvEvents
from shadow_core.protocol.kv_events import (
    ALL,
    ALL_ON_DEVICE,
    KEY_BYTES,
    OFFLOADED,
    Batch,
    CacheNews,
    Holdings,
    split_keys,
)

END_OF_REPLAY = b"\xff" * 8
REMOVALS_IN_A_BATCH = 1000


def _open(kind: int, endpoint: str, high_water_mark: int, binds: bool = True) -> zmq.Socket[bytes]:
    sock: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    sock.set_hwm(high_water_mark)
    try:
        (sock.bind if binds else sock.connect)(endpoint)
    except zmq.ZMQError as error:
        cause = zmq.strerror(error.errno or 0)
        raise ShadowError(f"cannot publish KV events at {endpoint}: {cause}") from None
    return sock


class Feed:
    def __init__(self, settings: KvEvents, replica: int, counter: Path) -> None:
        """`counter` is a file, so that the numbers go on after the relay's own death."""
        self._settings, self._replica, self._topic = settings, replica, settings.topic.encode()
        endpoint, replay_endpoint = settings.endpoints[replica]
        self._subscribers = _open(zmq.PUB, endpoint, settings.high_water_mark, settings.binds)
        room = 2 * (settings.replayed_batches + 1)  # or a whole replay would lose its end
        self._askers = _open(zmq.ROUTER, replay_endpoint, room) if replay_endpoint else None
        self._recent: deque[tuple[bytes, bytes]] = deque(maxlen=settings.replayed_batches)
        self._announced: dict[bytes, bytes] = {}  # with the event that removes each
        with counter.open("a+b") as file:
            file.truncate(8)
            self._next = memoryview(mmap.mmap(file.fileno(), 8)).cast("Q")
        self.has_begun = self._next[0] > 0
        self.since = 0.0

    def take(self, news: CacheNews) -> None:
        if isinstance(news, Batch):
            self._publish(news.payload)
            for key, removal in news.changes:
                if removal is not None:
                    self._announced[key] = removal
                elif key == ALL:
                    self._announced.clear()
                elif key == ALL_ON_DEVICE:
                    announced = self._announced.items()
                    self._announced = {k: event for k, event in announced if len(k) > KEY_BYTES}
                else:
                    self._announced.pop(key, None)
        elif isinstance(news, Holdings):
            mark = OFFLOADED * news.are_offloaded
            held, size = {mark + key for key in split_keys(news.keys)}, len(mark) + KEY_BYTES
            ends_first = reversed(self._announced)
            gone = [key for key in ends_first if len(key) == size and key not in held]
            removals = [msgspec.Raw(self._announced.pop(key)) for key in gone]
            for start in range(0, len(removals), REMOVALS_IN_A_BATCH):
                self._publish_own(removals[start : start + REMOVALS_IN_A_BATCH])
        else:
            self.clear()

    def unannounced(self, keys: bytes) -> bytes:
        return b"".join(key for key in split_keys(keys) if key not in self._announced)

    def clear(self) -> None:
        self._announced.clear()
        self._publish_own([self._settings.cleared])

    def _publish_own(self, events: object) -> None:
        self._publish(msgspec.msgpack.encode((time.time(), events, self._replica)))

    def _publish(self, payload: bytes) -> None:
        number = self._next[0].to_bytes(8)
        self._next[0] += 1
        self._subscribers.send_multipart((self._topic, number, payload))
        self._recent.append((number, payload))

    async def serve_replays(self) -> None:
        if self._askers is None:
            return
        askers = zmq.asyncio.Socket.from_socket(self._askers)
        while True:
            asker, *request = await askers.recv_multipart()
            if len(request) != 2:
                continue
            first = int.from_bytes(request[1])
            wanted = [(self._topic, *b) for b in self._recent if int.from_bytes(b[0]) >= first]
            for frames in (*wanted, (b"", END_OF_REPLAY, b"")):
                skipped = 0 if self._settings.replays_topic else 1
                await askers.send_multipart((asker, b"", *frames[skipped:]))
