"""GMS, the GPU memory service: it holds one device's pages and never maps them.

Pages come in named sets. A connection is the lease on one set: the first to open it writes it,
others wait, and if the writer leaves before it commits, the set is gone. Each edition has sets
of its own, which may hold the same pages as those of the edition before.
"""

import asyncio
import os
import re
import secrets
import sys
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shadow_core.base import processes
from shadow_core.base.errors import ShadowError
from shadow_core.base.folder import Folder, try_lock
from shadow_core.base.logs import log
from shadow_core.pages.backend import HOST, PAGE
from shadow_core.pages.devices import open_backend
from shadow_core.protocol import editions, gms, transport
from shadow_core.protocol.records import Refusal
from shadow_core.protocol.transport import Channel, Listener

MAX_PAGES = 65536
MAX_SIZE = 1 << 44


def _name(value: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,64}", value, re.ASCII):
        raise ShadowError("GMS names are 1 to 64 letters, digits, _, . and -")
    return value


def _size(value: int) -> int:
    if not 0 < value <= MAX_SIZE or value % PAGE:
        raise ShadowError(f"GMS sizes are multiples of {PAGE}, up to {MAX_SIZE}")
    return value


class Key(NamedTuple):
    name: str
    edition: str | None


@dataclass(eq=False)
class Page:
    """Several sets may hold it. Its memory is ours until none does."""

    fd: int
    size: int

    def __post_init__(self) -> None:
        weakref.finalize(self, os.close, self.fd)


@dataclass
class PageSet:
    key: Key
    fingerprint: dict[str, Any]
    generation: str
    pages: dict[str, Page] = field(default_factory=dict)
    facts: gms.Facts | None = None  # set by the commit
    on_offer: dict[str, Page] = field(default_factory=dict)  # the forerunner's, until then
    clients: int = 0

    def fetch(self, start: int) -> tuple[dict[str, int], list[int]]:
        batch = list(self.pages.items())[start:][: transport.MAX_FDS]
        return {name: page.size for name, page in batch}, [page.fd for _, page in batch]

    def make_room(self, pages: list[str]) -> None:
        if len({*self.pages, *pages}) != len(self.pages) + len(pages):
            raise ShadowError("GMS already has a page of that name")
        if len(self.pages) + len(pages) > MAX_PAGES:
            raise ShadowError(f"GMS holds at most {MAX_PAGES} pages in a set")


class Service:
    def __init__(self, folder: Folder, device: str) -> None:
        self._folder, self._device = folder, device
        self._backends = {False: open_backend(device), True: open_backend(HOST)}
        self._sets: dict[Key, PageSet] = {}
        self._retained: gms.Retain | None = None

    async def converse(self, channel: Channel) -> None:
        lease: PageSet | None = None
        try:
            while True:
                fds: list[int] = []
                try:
                    request, fds = await channel.next(gms.GmsRequest)
                    if isinstance(request, gms.GetGmsStatus):
                        channel.reply(request, self._status())
                    elif isinstance(request, gms.Retain):
                        self._retained = request
                        self._drop_unused()
                        channel.reply(request, None)
                    elif lease is None:
                        if not isinstance(request, gms.Open):
                            raise ShadowError("GMS expects 'open' first")
                        lease = await self._open(request, channel)
                        lease.clients += 1
                        earlier = self._offer_forerunner(lease) if lease.facts is None else None
                        channel.reply(request, gms.Opened(lease.generation, lease.facts, earlier))
                    elif lease.facts is None:
                        channel.reply(request, None, self._write(lease, request, fds))
                    elif isinstance(request, gms.Fetch):
                        channel.reply(request, *lease.fetch(request.start))
                    else:
                        raise ShadowError("a committed set can only be fetched")
                except ShadowError as error:
                    channel.send(Refusal.of(error))
                finally:
                    transport.close_all(fds)
        finally:
            if lease is not None:
                lease.clients -= 1
                if lease.facts is None:
                    self._drop(lease)
                self._drop_unused()

    def _status(self) -> gms.GmsStatus:
        pages = {page for held in self._sets.values() for page in held.pages.values()}
        return gms.GmsStatus(os.getpid(), self._device, sum(page.size for page in pages))

    def _is_retained(self, key: Key) -> bool:
        if (retained := self._retained) is None:
            return True
        return key.edition == retained.edition if key.edition else key.name in retained.common

    def _drop_unused(self) -> None:
        for held in list(self._sets.values()):
            if not (held.clients or self._is_retained(held.key)):
                self._drop(held)
                with suppress(OSError):
                    gms.held_lock(self._folder, self._device, *held.key).unlink()

    def _drop(self, held: PageSet) -> None:
        del self._sets[held.key]
        held.pages, held.on_offer = {}, {}

    def _offer_forerunner(self, new: PageSet) -> gms.Forerunner | None:
        """That of the edition which serves, or else the oldest."""
        others = sorted(self._sets.values(), key=lambda held: not self._is_retained(held.key))
        for other in others:
            if other.key.name == new.key.name and other.facts is not None:
                new.on_offer = other.pages
                sizes = {name: page.size for name, page in other.pages.items()}
                return gms.Forerunner(other.fingerprint, other.facts, sizes)
        return None

    async def _open(self, request: gms.Open, channel: Channel) -> PageSet:
        if request.device != self._device:
            raise ShadowError(f"this GMS serves {self._device}, not {request.device!r}")
        key = Key(_name(request.set), None if request.edition is None else _name(request.edition))
        fingerprint = request.fingerprint
        returning = None if request.generation is None else _name(request.generation)
        while True:
            if (found := self._sets.get(key)) is not None:
                self._check_fingerprint(found.fingerprint, fingerprint)
            elif returning or not self._held_elsewhere(key):
                self._sets[key] = PageSet(key, fingerprint, returning or secrets.token_hex(8))
                return self._sets[key]
            if found is not None and found.facts is not None:
                if returning not in (None, found.generation):
                    raise ShadowError("GMS holds other pages under this name")
                return found
            with suppress(TimeoutError):
                await asyncio.wait_for(channel.readable(), 0.02)
                raise ConnectionResetError("the client left while it waited")

    def _held_elsewhere(self, key: Key) -> bool:
        fd = try_lock(gms.held_lock(self._folder, self._device, *key))
        if fd is not None:
            os.close(fd)
        return fd is None

    def _check_fingerprint(self, ours: dict[str, Any], theirs: dict[str, Any]) -> None:
        if keys := sorted(key for key in ours | theirs if ours.get(key) != theirs.get(key)):
            detail = "; ".join(f"{k} is {ours.get(k)!r}, not {theirs.get(k)!r}" for k in keys)
            raise ShadowError(
                f"the GMS in {self._folder.path} holds another model or configuration ({detail}); "
                f"{editions.TO_ADOPT}"
            )

    def _write(self, lease: PageSet, request: gms.GmsRequest[Any], fds: list[int]) -> list[int]:
        """Returns the descriptors for the reply."""
        match request:
            case gms.Allocate():
                page, size = _name(request.page), _size(request.size)
                lease.make_room([page])
                lease.pages[page] = Page(self._backends[request.host].create(size), size)
                return [lease.pages[page].fd]
            case gms.Borrow():
                if _name(request.page) not in lease.on_offer:
                    raise ShadowError(f"the edition before has no page {request.page}")
                lease.make_room([request.page])
                lease.pages[request.page] = lease.on_offer[request.page]
                return [lease.pages[request.page].fd]
            case gms.Free():
                if _name(request.page) not in lease.pages:
                    raise ShadowError(f"GMS has no page {request.page}")
                del lease.pages[request.page]
            case gms.Restore():
                sizes = {_name(page): _size(size) for page, size in request.pages.items()}
                if len(sizes) != len(fds):
                    raise ShadowError("GMS needs one descriptor for each restored page")
                lease.make_room(list(sizes))
                lease.pages.update(zip(sizes, map(Page, fds, sizes.values()), strict=True))
                fds.clear()
            case gms.Commit():
                lease.facts, lease.on_offer = request.facts, {}
                log.info("holds %s (%d pages)", lease.key.name, len(lease.pages))
            case _:
                raise ShadowError(f"a writer cannot send {type(request).__name__}")
        return []


async def serve(path: str, device: str) -> int:
    folder = Folder(path)
    service = Service(folder, device)
    folder.claim(f"gms-{device}")
    processes.background(Listener(folder.socket(f"gms-{device}")).serve(service.converse))
    stopped = asyncio.Event()
    processes.on_stop(lambda _: stopped.set())
    log.info("serves %s", device)
    await stopped.wait()
    return 0


if __name__ == "__main__":
    processes.run("gms", serve(*sys.argv[1:]))
