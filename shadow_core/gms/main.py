"""GMS, the GPU memory service: it holds one device's pages and never maps them.

Pages come in named sets. A connection is the lease on one set: the first to open it writes it,
others wait, and if the writer leaves before it commits, the set is gone.
"""

import asyncio
import os
import re
import secrets
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from shadow_core.base import processes
from shadow_core.base.errors import ShadowError
from shadow_core.base.folder import Folder, try_lock
from shadow_core.base.logs import log
from shadow_core.pages.backend import HOST, PAGE
from shadow_core.pages.devices import open_backend
from shadow_core.protocol import gms, transport
from shadow_core.protocol.records import Refusal
from shadow_core.protocol.transport import Channel, Listener

MAX_PAGES = 65536
MAX_SIZE = 1 << 44


def _name(value: str) -> str:
    if not re.fullmatch(r"[\w-]{1,64}", value, re.ASCII):
        raise ShadowError("GMS names are 1 to 64 letters, digits, _ and -")
    return value


def _size(value: int) -> int:
    if not 0 < value <= MAX_SIZE or value % PAGE:
        raise ShadowError(f"GMS sizes are multiples of {PAGE}, up to {MAX_SIZE}")
    return value


@dataclass
class PageSet:
    name: str
    fingerprint: dict[str, Any]
    generation: str
    pages: dict[str, tuple[int, int]] = field(default_factory=dict)  # descriptor, size
    facts: gms.Facts | None = None  # set by the commit

    def make_room(self, pages: list[str]) -> None:
        if len({*self.pages, *pages}) != len(self.pages) + len(pages):
            raise ShadowError("GMS already has a page of that name")
        if len(self.pages) + len(pages) > MAX_PAGES:
            raise ShadowError(f"GMS holds at most {MAX_PAGES} pages in a set")


class Service:
    def __init__(self, folder: Folder, device: str) -> None:
        self._folder, self._device = folder, device
        self._backends = {False: open_backend(device), True: open_backend(HOST)}
        self._sets: dict[str, PageSet] = {}

    async def converse(self, channel: Channel) -> None:
        lease: PageSet | None = None
        try:
            while True:
                fds: list[int] = []
                try:
                    request, fds = await channel.next(gms.GmsRequest)
                    if isinstance(request, gms.GetGmsStatus):
                        channel.reply(request, self._status())
                    elif lease is None:
                        if not isinstance(request, gms.Open):
                            raise ShadowError("GMS expects 'open' first")
                        lease = await self._open(request, channel)
                        channel.reply(request, gms.Opened(lease.generation, lease.facts))
                    elif lease.facts is None:
                        channel.reply(request, None, self._write(lease, request, fds))
                    elif isinstance(request, gms.Fetch):
                        batch = list(lease.pages.items())[request.start :][: transport.MAX_FDS]
                        sizes = {page: size for page, (_, size) in batch}
                        channel.reply(request, sizes, [fd for _, (fd, _) in batch])
                    else:
                        raise ShadowError("a committed set can only be fetched")
                except ShadowError as error:
                    channel.send(Refusal.of(error))
                finally:
                    transport.close_all(fds)
        finally:
            if lease is not None and lease.facts is None:
                del self._sets[lease.name]
                transport.close_all(fd for fd, _ in lease.pages.values())

    def _status(self) -> gms.GmsStatus:
        sizes = (size for held in self._sets.values() for _, size in held.pages.values())
        return gms.GmsStatus(os.getpid(), self._device, sum(sizes))

    async def _open(self, request: gms.Open, channel: Channel) -> PageSet:
        if request.device != self._device:
            raise ShadowError(f"this GMS serves {self._device}, not {request.device!r}")
        name, fingerprint = _name(request.set), request.fingerprint
        returning = None if request.generation is None else _name(request.generation)
        while True:
            self._check_fingerprint(fingerprint)
            found = self._sets.get(name)
            if found is None and (returning or not self._held_elsewhere(name)):
                self._sets[name] = PageSet(name, fingerprint, returning or secrets.token_hex(8))
                return self._sets[name]
            if found is not None and found.facts is not None:
                if returning not in (None, found.generation):
                    raise ShadowError("GMS holds other pages under this name")
                return found
            with suppress(TimeoutError):
                await asyncio.wait_for(channel.readable(), 0.02)
                raise ConnectionResetError("the client left while it waited")

    def _held_elsewhere(self, name: str) -> bool:
        fd = try_lock(gms.held_lock(self._folder, self._device, name))
        if fd is not None:
            os.close(fd)
        return fd is None

    def _check_fingerprint(self, theirs: dict[str, Any]) -> None:
        for held in self._sets.values():
            ours = held.fingerprint
            if keys := sorted(key for key in ours | theirs if ours.get(key) != theirs.get(key)):
                detail = "; ".join(f"{k} is {ours.get(k)!r}, not {theirs.get(k)!r}" for k in keys)
                raise ShadowError(
                    f"the GMS in {self._folder.path} holds another model or configuration "
                    f"({detail}); use another folder, or stop that worker and its GMS"
                )

    def _write(self, lease: PageSet, request: gms.GmsRequest[Any], fds: list[int]) -> list[int]:
        """Returns the descriptors for the reply."""
        match request:
            case gms.Allocate():
                page, size = _name(request.page), _size(request.size)
                lease.make_room([page])
                fd = self._backends[request.host].create(size)
                lease.pages[page] = fd, size
                return [fd]
            case gms.Free():
                if _name(request.page) not in lease.pages:
                    raise ShadowError(f"GMS has no page {request.page}")
                os.close(lease.pages.pop(request.page)[0])
            case gms.Restore():
                sizes = {_name(page): _size(size) for page, size in request.pages.items()}
                if len(sizes) != len(fds):
                    raise ShadowError("GMS needs one descriptor for each restored page")
                lease.make_room(list(sizes))
                lease.pages.update(zip(sizes, zip(fds, sizes.values(), strict=True), strict=True))
                fds.clear()
            case gms.Commit():
                lease.facts = request.facts
                log.info("holds %s (%d pages)", lease.name, len(lease.pages))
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
