"""The process that the user started: it keeps a gateway, GMS, two engines and a spare running."""

import asyncio
import dataclasses
import itertools
import os
import socket
import time
from contextlib import suppress

from shadow_core.base import listener, logs, processes
from shadow_core.base.errors import ShadowError, TransientError
from shadow_core.base.folder import Folder, default_path
from shadow_core.base.logs import log
from shadow_core.base.settings import FIRST_EDITION, Spec
from shadow_core.monitoring import sidecar
from shadow_core.monitoring.sidecar import Sidecar
from shadow_core.protocol.control import GetSupervisorStatus, Start, SupervisorStatus
from shadow_core.protocol.hosts import GetHosts, Roll
from shadow_core.protocol.records import Record
from shadow_core.protocol.reload import Launch, Reload
from shadow_core.protocol.transport import Channel, Listener, close_all
from shadow_core.supervisor import leftovers
from shadow_core.supervisor.edition import Edition
from shadow_core.supervisor.engines import Engines
from shadow_core.supervisor.hosts import Hosts
from shadow_core.supervisor.reload import Reloading


class Supervisor:
    def __init__(self, folder: Folder, spec: Spec, sock: socket.socket) -> None:
        self._folder = folder
        self._news = asyncio.Event()
        self._engines = Engines(folder, Edition(spec, Launch(spec.command)), self._news.set)
        self._gateway = self._keep(sidecar.gateway(spec, sock))
        self._relays = [self._keep(sidecar.relay(spec))] if spec.publishing_replicas() else []
        self._gms: dict[str, Sidecar] = {}
        self._hosts = Hosts(folder, spec.peers, spec.options.hang_timeout, self._news.set)
        self._epoch = ""  # of the pages that the hosts hold
        self._editions = itertools.count(int(FIRST_EDITION) + 1)
        self._reloading = asyncio.Lock()
        self._stopping: asyncio.Task[None] | None = None

    @property
    def _spec(self) -> Spec:
        return self._engines.edition.spec

    def _keep(self, part: Sidecar) -> Sidecar:
        part.failed.add_done_callback(lambda _: self._news.set())
        return part

    async def run(self) -> int:
        processes.on_stop(self._stop)
        processes.background(Listener(self._folder.socket("supervisor")).serve(self._converse))
        processes.background(self._engines.roster.run())
        address = self._spec.listen.url()
        log.info("serving %s once an engine is up; state in %s", address, self._folder.path)
        try:
            await self._hosts.listen()
            while self._stopping is None or not self._stopping.done():
                self._news.clear()
                self._check_sidecars()
                if (code := self._engines.bury()) is not None:
                    return code
                if self._hosts.epoch not in (None, self._epoch):
                    await self._start_afresh()
                if self._hosts.epoch == self._epoch:
                    self._replenish()
                names = [*self._engines.roster.engines]
                self._hosts.publish(Roll(self._epoch, sorted(names), self._stopping is not None))
                await self._news.wait()
            return 0
        finally:
            await self._shut_down()

    async def _start_afresh(self) -> None:
        """Ranks size and check their pages together, so one host's cannot be made alone."""
        epoch = self._hosts.epoch
        if self._epoch:
            log.warning("a host has come back without its pages, so all hosts load anew")
        await self._engines.stop()
        self._engines.bury()
        await asyncio.gather(*(gms.stop() for gms in self._gms.values()))
        self._epoch, self._gms = epoch or "", {}

    async def _converse(self, channel: Channel) -> None:
        request: Record
        request, fds = await channel.next(GetSupervisorStatus, GetHosts, Reload)
        close_all(fds)
        match request:
            case GetSupervisorStatus():
                channel.reply(request, self._status())
            case GetHosts():
                channel.reply(request, self._hosts.statuses())
            case Reload() if self._spec.peers:
                raise ShadowError("a worker on several hosts cannot be reloaded")
            case Reload():
                if self._reloading.locked():
                    raise ShadowError("another reload is under way")
                async with self._reloading:
                    reloading = Reloading(self._folder, self._engines, request, channel)
                    await reloading.run(str(next(self._editions)))

    def _status(self) -> SupervisorStatus:
        return SupervisorStatus(
            pid=os.getpid(),
            failed_starts=self._engines.failures,
            retry_in=round(max(self._engines.retry_at - time.monotonic(), 0), 1),
            last_error=self._engines.last_error,
            reloading=self._reloading.locked(),
        )

    def _stop(self, drain: bool) -> None:
        """The engines outlast the gateway's drain, so that a death in it is still a takeover."""
        if self._stopping is not None:
            return self._gateway.current.ask_to_stop(drain=False)
        seconds = self._spec.drain_timeout if drain else 0
        self._stopping = processes.background(self._gateway.stop(seconds))
        self._stopping.add_done_callback(lambda _: self._news.set())
        self._news.set()
        return self._engines.withdraw()

    def _check_sidecars(self) -> None:
        served = self._engines.has_served
        for device, gms in list(self._gms.items()):
            if gms.failed.done() and served:  # engines that have their pages need no GMS
                log.error("%s", gms.failed.exception())
                del self._gms[device]
                self._engines.back_off("no new engine can start without GMS")
        for part in (self._gateway, *self._relays, *self._gms.values()):
            if part.failed.done():
                raise (TransientError if served else ShadowError)(part.failed.exception())

    def _replenish(self) -> None:
        if time.monotonic() < self._engines.retry_at:
            return
        try:
            self._start_missing()
        except OSError as error:  # no memory, process or descriptor is to be had for now
            self._engines.own_error = f"cannot start an engine: {error}"
            self._engines.back_off(self._engines.own_error)

    def _start_missing(self) -> None:
        states = self._engines.roster.engines.values()
        devices = {device for state in states for device in state.devices}
        has_devices = bool(self._gms) or any(state.needs_devices for state in states)
        missing = self._engines.missing(has_devices)
        if not missing and devices <= self._gms.keys():
            return
        if self._folder.is_deleted():
            raise OSError(f"{self._folder.path} was deleted, so the worker needs a restart")
        for device in devices - self._gms.keys():
            gms = sidecar.gms(self._folder, device, self._spec.options.hang_timeout)
            self._gms[device] = self._keep(gms)
        for _ in range(missing):
            self._engines.start_next()

    async def _shut_down(self) -> None:
        self._engines.is_stopping = True
        await self._gateway.stop()
        await self._engines.stop()
        self._hosts.publish(Roll("", [], False))
        await asyncio.gather(*(part.stop() for part in (*self._relays, *self._gms.values())))
        if not self._folder.is_deleted():
            with suppress(OSError):
                leftovers.clear(self._folder)


async def supervise() -> int:
    spec = Start.take_from_environment()
    logs.use_json(spec.listen.json_logs)
    sock = listener.bind(spec.listen)
    try:
        listen = spec.listen
        if not listen.uds:
            listen = dataclasses.replace(listen, port=sock.getsockname()[1])
        folder = Folder.create(spec.options.dir or default_path(listen.port, listen.uds))
        leftovers.take(folder)
        options = dataclasses.replace(spec.options, dir=str(folder.path))
        spec = dataclasses.replace(spec, options=options, listen=listen)
        sidecar.announce_gateway(folder, spec)
        return await Supervisor(folder, spec, sock).run()
    finally:
        listener.close(sock)


if __name__ == "__main__":
    processes.run("supervisor", supervise())
