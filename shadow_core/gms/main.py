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
from pathlib import Path
from typing import Any, TypeVar

from shadow_core.base import processes
from shadow_core.base.errors import ShadowError
from shadow_core.base.folder import Folder, try_lock
from shadow_core.base.logs import log
from shadow_core.pages.backend import HOST, PAGE, open_backend
from shadow_core.protocol import transport
from shadow_core.protocol.transport import Channel, Message

PROTOCOL = 1
MAX_PAGES = 65536
MAX_SIZE = 1 << 44
T = TypeVar("T")


def held_lock(folder: Folder, device: str, name: str) -> Path:
    """Engines share this lock while they hold a set's pages, which a new GMS must wait for."""
    return folder.path / f"gms-{device}.{name}.held"


def _field(message: Message, key: str, kind: type[T]) -> T:
    value = message.get(key)
    if type(value) is not kind:
        raise ShadowError(f"GMS needs {key!r} as {kind.__name__}")
    return value


def _name(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[\w-]{1,64}", value, re.ASCII):
        raise ShadowError("GMS names are 1 to 64 letters, digits, _ and -")
    return value


def _size(value: object) -> int:
    if type(value) is not int or not 0 < value <= MAX_SIZE or value % PAGE:
        raise ShadowError(f"GMS sizes are multiples of {PAGE}, up to {MAX_SIZE}")
    return value


@dataclass
class PageSet:
    name: str
    fingerprint: Message
    generation: str
    pages: dict[str, tuple[int, int]] = field(default_factory=dict)  # descriptor, size
    facts: Message | None = None  # set by the commit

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
                message, fds = await channel.next()
                try:
                    sent: list[int] = []
                    if message.get("op") in ("status", "ping"):
                        reply = self._status()
                    elif lease is None:
                        lease = await self._open(message, channel)
                        reply = {"generation": lease.generation, "facts": lease.facts}
                    elif lease.facts is None:
                        reply, sent = self._write(lease, message, fds)
                    else:
                        reply, sent = self._read(lease, message)
                    channel.send(reply, sent)
                except ShadowError as error:
                    channel.send(transport.failure(error))
                finally:
                    transport.close_all(fds)
        finally:
            if lease is not None and lease.facts is None:
                del self._sets[lease.name]
                transport.close_all(fd for fd, _ in lease.pages.values())

    def _status(self) -> Message:
        sizes = (size for held in self._sets.values() for _, size in held.pages.values())
        return {"pid": os.getpid(), "device": self._device, "bytes": sum(sizes)}

    async def _open(self, message: Message, channel: Channel) -> PageSet:
        if message.get("op") != "open":
            raise ShadowError("GMS expects 'open' first")
        if message.get("protocol") != PROTOCOL:
            raise ShadowError(f"GMS speaks protocol {PROTOCOL}, not {message.get('protocol')!r}")
        if message.get("device") != self._device:
            raise ShadowError(f"this GMS serves {self._device}, not {message.get('device')!r}")
        name, fingerprint = _name(message.get("set")), _field(message, "fingerprint", dict)
        returning = _name(message["generation"]) if "generation" in message else None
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
        fd = try_lock(held_lock(self._folder, self._device, name))
        if fd is not None:
            os.close(fd)
        return fd is None

    def _check_fingerprint(self, theirs: Message) -> None:
        for held in self._sets.values():
            ours = held.fingerprint
            if keys := sorted(key for key in ours | theirs if ours.get(key) != theirs.get(key)):
                detail = "; ".join(f"{k} is {ours.get(k)!r}, not {theirs.get(k)!r}" for k in keys)
                raise ShadowError(
                    f"the GMS in {self._folder.path} holds another model or configuration "
                    f"({detail}); use another folder, or stop that worker and its GMS"
                )

    def _write(self, lease: PageSet, message: Message, fds: list[int]) -> tuple[Message, list[int]]:
        match message.get("op"):
            case "allocate":
                page, size = _name(message.get("page")), _size(message.get("size"))
                lease.make_room([page])
                fd = self._backends[message.get("host") is True].create(size)
                lease.pages[page] = fd, size
                return {}, [fd]
            case "free":
                if (page := _name(message.get("page"))) not in lease.pages:
                    raise ShadowError(f"GMS has no page {page}")
                os.close(lease.pages.pop(page)[0])
            case "restore":
                sizes = {_name(k): _size(v) for k, v in _field(message, "pages", dict).items()}
                if len(sizes) != len(fds):
                    raise ShadowError("GMS needs one descriptor for each restored page")
                lease.make_room(list(sizes))
                lease.pages.update(zip(sizes, zip(fds, sizes.values(), strict=True), strict=True))
                fds.clear()
            case "commit":
                lease.facts = _field(message, "facts", dict)
                log.info("holds %s (%d pages)", lease.name, len(lease.pages))
            case op:
                raise ShadowError(f"GMS has no operation {op!r} for a writer")
        return {}, []

    def _read(self, lease: PageSet, message: Message) -> tuple[Message, list[int]]:
        if message.get("op") != "fetch":
            raise ShadowError("a committed set can only be fetched")
        start = _field(message, "start", int)
        batch: list[Any] = list(lease.pages.items())[start:][: transport.MAX_FDS]
        return {"pages": {page: size for page, (_, size) in batch}}, [fd for _, (fd, _) in batch]


async def serve(folder: Folder, device: str) -> int:
    service = Service(folder, device)
    folder.claim(f"gms-{device}")
    server = asyncio.create_task(
        transport.serve(transport.listen(folder.socket(f"gms-{device}")), service.converse)
    )
    processes.on_stop(lambda _: server.cancel())
    log.info("serves %s", device)
    await asyncio.wait([server])
    return 0 if server.cancelled() else 1


if __name__ == "__main__":
    processes.run("gms", serve(Folder(sys.argv[1]), sys.argv[2]))
