"""The relay's process: it passes on the active engine's KV events, in one order."""

import asyncio
import select
from collections.abc import Iterator

from shadow_core.base import logs, processes
from shadow_core.base.errors import ShadowError
from shadow_core.base.folder import Folder
from shadow_core.base.logs import log
from shadow_core.protocol.control import Start
from shadow_core.protocol.kv_events import SOCKET, CacheNews
from shadow_core.protocol.transport import Channel, Listener
from shadow_core.relay.feed import Feed

RECONNECT_WITHIN = 0.5  # ZeroMQ tries every 0.1 s, and a publisher drops what nobody hears


class Relay:
    def __init__(self, feeds: list[Feed]) -> None:
        self._feeds = feeds
        self._channels: set[Channel] = set()

    async def converse(self, channel: Channel) -> None:
        self._channels.add(channel)
        while channel in self._channels:
            await channel.readable()
            # A dead engine's last words come before its successor's first.
            for news in sorted(self._all_news(), key=lambda news: news.since):
                if news.since >= (feed := self._feeds[news.replica]).since:
                    feed.since = news.since
                    feed.take(news)

    def _all_news(self) -> Iterator[CacheNews]:
        while ready := select.select(self._channels, [], [], 0)[0]:
            for channel in ready:
                try:
                    yield channel.receive(CacheNews)[0]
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
    feeds = [
        Feed(spec.kv_events, replica, folder.path / f"relay-{replica}.count")
        for replica in range(len(spec.kv_events.endpoints))
    ]
    for feed in feeds:
        processes.background(feed.serve_replays())
    if begun := [feed for feed in feeds if feed.has_begun]:
        log.warning("what was announced is not known, so subscribers are told that all is cleared")
        await asyncio.sleep(RECONNECT_WITHIN)
        for feed in begun:
            feed.clear()
    processes.background(Listener(folder.socket(SOCKET)).serve(Relay(feeds).converse))
    await stopped.wait()
    return 0


if __name__ == "__main__":
    processes.run("relay", serve())
