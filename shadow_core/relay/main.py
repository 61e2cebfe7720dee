"""The relay's process: it passes on the active engine's KV events, in one order."""

import asyncio
import select
from collections.abc import Iterator
from contextlib import suppress

from shadow_core.base import logs, processes
from shadow_core.base.errors import ShadowError
from shadow_core.base.folder import Folder
from shadow_core.base.logs import log
from shadow_core.protocol.control import Start
from shadow_core.protocol.kv_events import SOCKET, CacheNews, Holdings, Unannounced
from shadow_core.protocol.transport import Channel, Listener
from shadow_core.relay.feed import Feed

RECONNECT_WITHIN = 0.5  # ZeroMQ tries every 0.1 s, and a publisher drops what nobody hears


class Relay:
    def __init__(self, feeds: dict[int, Feed]) -> None:
        self._feeds = feeds
        self._channels: set[Channel] = set()

    async def converse(self, channel: Channel) -> None:
        self._channels.add(channel)
        while channel in self._channels:
            await channel.readable()
            # A dead engine's last words come before its successor's first.
            for news, sender in sorted(self._all_news(), key=lambda each: each[0].since):
                if news.since >= (feed := self._feeds[news.replica]).since:
                    feed.since = news.since
                    feed.take(news)
                    if isinstance(news, Holdings) and news.wants_answer:
                        with suppress(OSError):
                            sender.send(Unannounced(feed.unannounced(news.keys)))

    def _all_news(self) -> Iterator[tuple[CacheNews, Channel]]:
        while ready := select.select(self._channels, [], [], 0)[0]:
            for channel in ready:
                try:
                    yield channel.receive(CacheNews)[0], channel
                except (OSError, ShadowError) as error:
                    self._channels.discard(channel)
                    if not isinstance(error, ConnectionResetError):
                        log.warning("dropped a connection: %s", error)


async def serve() -> int:
    spec = Start.take_from_environment()
    logs.use_json(spec.listen.json_logs)
    assert spec.options.dir is not None and spec.kv_events is not None
    folder, stopped = Folder(spec.options.dir), asyncio.Event()
    processes.on_stop(lambda _: stopped.set())
    feeds = {
        replica: Feed(spec.kv_events, replica, folder.path / f"relay-{replica}.count")
        for replica in spec.publishing_replicas()
    }
    for feed in feeds.values():
        processes.background(feed.serve_replays())
    if begun := [feed for feed in feeds.values() if feed.has_begun]:
        log.warning("what was announced is not known, so subscribers are told that all is cleared")
        await asyncio.sleep(RECONNECT_WITHIN)
        for feed in begun:
            feed.clear()
    processes.background(Listener(folder.socket(SOCKET)).serve(Relay(feeds).converse))
    await stopped.wait()
    return 0


if __name__ == "__main__":
    processes.run("relay", serve())
