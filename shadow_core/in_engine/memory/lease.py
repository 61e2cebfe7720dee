"""An engine's hold on one set of pages in GMS."""

import fcntl
import os
import threading
import time
from contextlib import suppress
from typing import Any, NamedTuple

from shadow_core.base.errors import ShadowError
from shadow_core.base.folder import Folder
from shadow_core.base.logs import log
from shadow_core.protocol import gms, transport
from shadow_core.protocol.records import Answer
from shadow_core.protocol.transport import Channel


class Page(NamedTuple):
    fd: int
    size: int


class Lease:
    """Opening waits for GMS, and for any other writer. `facts` is None while we are the writer.

    Descriptors alone keep pages alive, so we keep ours and hand them to a restarted GMS.
    """

    def __init__(
        self,
        folder: Folder,
        device: str,
        name: str,
        fingerprint: dict[str, Any],
        edition: str | None = None,
    ) -> None:
        self._folder, self._device = folder, device
        self._name, self._fingerprint, self._edition = name, fingerprint, edition
        self.pages: dict[str, Page] = {}
        opened = self._open()
        self.generation, self.facts = opened.generation, opened.facts
        self.forerunner = opened.forerunner
        if self.facts is not None:
            self._hold()
            while self._fetch():
                pass
            self._keep()

    def allocate(self, page: str, size: int, host: bool = False) -> int:
        _, (fd,) = self._channel.call(gms.Allocate(page, size, host))
        self.pages[page] = Page(fd, size)
        return fd

    def borrow(self, page: str) -> None:
        assert self.forerunner is not None
        _, (fd,) = self._channel.call(gms.Borrow(page))
        self.pages[page] = Page(fd, self.forerunner.pages[page])

    def free(self, page: str) -> None:
        self._channel.call(gms.Free(page))
        os.close(self.pages.pop(page).fd)

    def commit(self, facts: gms.Facts) -> None:
        """Publish the pages, with what later engines must know to use them."""
        self._hold()
        self._channel.call(gms.Commit(facts))
        self.facts = facts
        self._keep()

    def _hold(self) -> None:
        lock = gms.held_lock(self._folder, self._device, self._name, self._edition)
        fcntl.flock(os.open(lock, os.O_RDONLY | os.O_CREAT, 0o600), fcntl.LOCK_SH)

    def _open(self, generation: str | None = None) -> gms.Opened:
        request = gms.Open(self._device, self._name, self._fingerprint, generation, self._edition)
        warn_at = time.monotonic() + 5
        while True:
            with suppress(OSError):
                self._channel = Channel.connect(self._folder.socket(f"gms-{self._device}"))
                try:
                    return self._channel.call(request)[0]
                except BaseException:
                    self._channel.close()
                    raise
            if time.monotonic() > warn_at:
                warn_at += 60
                log.warning(
                    "waiting for `shadow-engine gms --dir %s --device %s`",
                    self._folder.path,
                    self._device,
                )
            time.sleep(0.05)

    def _fetch(self) -> bool:
        sizes, fds = self._channel.call(gms.Fetch(len(self.pages)))
        for (page, size), fd in zip(sizes.items(), fds, strict=True):
            self.pages[page] = Page(fd, size)
        return len(fds) == transport.MAX_FDS

    def _keep(self) -> None:
        threading.Thread(target=self._outlive_services, name="shadow-lease", daemon=True).start()

    def _outlive_services(self) -> None:
        while True:
            with suppress(OSError), self._channel:
                self._channel.receive(Answer)  # GMS says nothing unasked: this awaits its death
            try:
                with suppress(OSError):
                    self._hand_back()
            except ShadowError as error:
                log.error("cannot hand the pages back to GMS: %s", error)
                return

    def _hand_back(self) -> None:
        if self._open(self.generation).facts is not None:
            return  # another engine was first
        pages = list(self.pages.items())
        for start in range(0, len(pages), transport.MAX_FDS):
            batch = pages[start : start + transport.MAX_FDS]
            sizes = {name: page.size for name, page in batch}
            self._channel.call(gms.Restore(sizes), [page.fd for _, page in batch])
        self._channel.call(gms.Commit(self.facts or {}))
        log.info("handed %d pages back to the restarted GMS", len(pages))
