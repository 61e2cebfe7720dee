"""A scheduler's line to the relay of KV events. It never waits for the relay."""

import time
from collections import deque

from shadow_core.base.folder import Folder
from shadow_core.base.logs import log
from shadow_core.protocol.kv_events import SOCKET, CacheNews, Cleared
from shadow_core.protocol.transport import Channel


class Announcer:
    """News is sent at once, so what a step has cached is announced before it is in the journal."""

    def __init__(self, folder: Folder, replica: int, longest_backlog: int) -> None:
        self._folder, self._replica, self._longest = folder, replica, longest_backlog
        self._channel: Channel | None = None
        self._backlog: deque[CacheNews] = deque()
        self._has_begun, self._since = False, 0.0

    def begin(self) -> None:
        """The engine is about to park. News until now was of our own requests, and was dropped."""
        self._has_begun = True

    def tell(self, news: CacheNews) -> None:
        if not self._has_begun:
            return
        self._since = self._since or time.monotonic()
        if 0 < self._longest <= len(self._backlog):
            log.warning("the relay takes no KV events, so %d batches are lost", self._longest)
            self._backlog = deque([Cleared()])
        self._backlog.append(news)
        self.catch_up()

    def catch_up(self) -> None:
        try:
            while self._backlog:
                self._channel = self._channel or Channel.connect(self._folder.socket(SOCKET))
                news = self._backlog[0]
                news.replica, news.since = self._replica, self._since
                self._channel.send(news)
                self._backlog.popleft()
        except ConnectionError:
            if self._channel is not None:
                self._channel.close()
            self._channel = None
        except OSError:  # it is behind, or is yet to start
            pass
