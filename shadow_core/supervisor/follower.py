"""The process that the user started on a follower: it keeps GMS, and a part of each engine."""

import asyncio
import dataclasses
import secrets
from contextlib import suppress
from typing import Any

from aiohttp import web

from shadow_core.base import listener, logs, processes
from shadow_core.base.errors import ShadowError, TransientError
from shadow_core.base.folder import Folder, default_path
from shadow_core.base.logs import log
from shadow_core.base.peers import Peers
from shadow_core.base.settings import Spec
from shadow_core.monitoring import overview, sidecar
from shadow_core.monitoring.roster import Roster
from shadow_core.monitoring.sidecar import Sidecar, Watched
from shadow_core.protocol import hosts
from shadow_core.protocol.control import Start, State
from shadow_core.protocol.peer_link import PeerLink
from shadow_core.protocol.records import Answer, Record
from shadow_core.protocol.transport import Channel, Listener, close_all
from shadow_core.supervisor import leftovers

RETRY_AFTER = 0.5
REPORT_INTERVAL = 2.0
SIGNALS_TOGETHER = 2.0  # a group's pods are all signalled at about one time
ASK_WITHIN = 3.0


class Follower:
    def __init__(self, folder: Folder, spec: Spec, peers: Peers) -> None:
        self._folder, self._spec, self._peers = folder, spec, peers
        self._timeout = spec.options.hang_timeout
        self._news = asyncio.Event()
        self._roster = Roster(folder, self._hear_deputy)
        self._has_started = False
        self._roll, self._epoch, self._is_connected = hosts.Roll("", [], False), "", False
        self._deputies: dict[str, Watched] = {}
        self._gms: dict[str, Sidecar] = {}
        self._relays = [self._keep(sidecar.relay(spec))] if spec.publishing_replicas() else []

    def _keep(self, part: Sidecar) -> Sidecar:
        part.failed.add_done_callback(lambda _: self._news.set())
        return part

    async def run(self) -> int:
        stops: asyncio.Queue[bool] = asyncio.Queue()
        processes.on_stop(stops.put_nowait)
        processes.background(Listener(self._folder.socket("follower")).serve(self._converse))
        processes.background(self._roster.run())
        work = [*map(asyncio.create_task, (self._follow(), self._comply(), self._outlast(stops)))]
        try:
            (await asyncio.wait(work, return_when="FIRST_COMPLETED"))[0].pop().result()
            return 0
        finally:
            for task in work:
                task.cancel()
            await asyncio.gather(self._give_up_all(), *(part.stop() for part in self._relays))

    async def _outlast(self, stops: asyncio.Queue[bool]) -> None:
        """Until we are asked to stop. If the head is draining too, it needs this host for that."""

        async def wait_for_head() -> None:
            await asyncio.sleep(SIGNALS_TOGETHER)
            while self._is_connected and self._roll.is_stopping:
                await asyncio.sleep(0.05)

        if await stops.get():
            waits = [*map(asyncio.ensure_future, (wait_for_head(), stops.get()))]
            await asyncio.wait(waits, return_when="FIRST_COMPLETED")

    async def _follow(self) -> None:
        greeting, said = hosts.Enlist(self._peers.share, secrets.token_hex(8)), ""
        head = f"the head at {self._peers.address}, port {self._peers.port}"
        while True:
            try:
                with await PeerLink.connect(self._peers, self._timeout, greeting) as link:
                    self._hear(await link.next(hosts.Roll, hosts.Rejection))
                    log.info("%s", said := f"joined {head}")
                    await self._stay(link)
            except (OSError, TransientError) as error:
                if (news := f"waiting for {head}: {str(error) or 'it does not answer'}") != said:
                    log.warning("%s", said := news)
            await asyncio.sleep(RETRY_AFTER)

    async def _stay(self, link: PeerLink) -> None:
        async def report() -> None:
            while True:
                link.send(hosts.Holding(await overview.services(self._folder)))
                await asyncio.sleep(REPORT_INTERVAL)

        reporting, self._is_connected = processes.background(report()), True
        try:
            while True:
                self._hear(await link.next(hosts.Roll))
        finally:
            reporting.cancel()
            self._is_connected = False

    def _hear(self, record: Record) -> None:
        if isinstance(record, hosts.Rejection):
            raise (ShadowError if record.is_final else TransientError)(record.reason)
        assert isinstance(record, hosts.Roll)
        self._roll = record
        self._news.set()

    def _hear_deputy(self, state: State) -> None:
        self._has_started |= state.parked
        self._news.set()

    async def _comply(self) -> None:
        """A deputy ends by itself, when its keeper says so or can no longer be heard."""
        while await self._news.wait():
            self._news.clear()
            if (roll := self._roll).epoch != self._epoch:
                await self._give_up_all()
                self._epoch = roll.epoch
            for part in (*self._relays, *self._gms.values()):
                if part.failed.done():
                    raise TransientError(part.failed.exception())
            try:
                self._start_missing(roll)
            except OSError as error:  # no memory, process or descriptor is to be had for now
                log.warning("cannot start a process for now: %s", error)
                asyncio.get_running_loop().call_later(1, self._news.set)

    def _start_missing(self, roll: hosts.Roll) -> None:
        for name, deputy in list(self._deputies.items()):
            if deputy.ended.done() and name not in roll.engines:
                del self._deputies[name]
        env = Start(self._spec).environment()
        for name in (name for name in roll.engines if name not in self._deputies):
            command = processes.module_command("shadow_core.keeper.deputy", roll.epoch, name)
            self._deputies[name] = Watched(name, command, self._timeout, env)
        devices = {device for state in self._roster.engines.values() for device in state.devices}
        for device in devices - self._gms.keys():
            self._gms[device] = self._keep(sidecar.gms(self._folder, device, self._timeout))

    async def _give_up_all(self) -> None:
        await asyncio.gather(*(deputy.stop() for deputy in self._deputies.values()))
        await asyncio.gather(*(gms.stop() for gms in self._gms.values()))
        self._deputies, self._gms = {}, {}
        leftovers.clear_engines(self._folder)

    async def _converse(self, channel: Channel) -> None:
        request: Record
        request, fds = await channel.next(hosts.GetOverview, hosts.GetHosts)
        close_all(fds)
        if isinstance(request, hosts.GetOverview):
            channel.reply(request, await self._ask_head(request) if self._is_connected else None)
        elif isinstance(request, hosts.GetHosts):
            head = hosts.HostStatus(0, self._peers.address, self._is_connected, [])
            channel.reply(request, [head])

    async def _ask_head(self, request: hosts.GetOverview) -> dict[str, Any] | None:
        with suppress(OSError):
            async with asyncio.timeout(ASK_WITHIN):
                with await PeerLink.connect(self._peers, self._timeout, request) as link:
                    return request.result(await link.next(Answer))
        return None

    async def serve_health(self) -> None:
        """As the stock engine does, from when its ranks are up."""

        async def answer(_: web.Request) -> web.Response:
            return web.Response(status=200 if self._has_started else 503)

        app = web.Application()
        app.add_routes(web.get(route, answer) for route in self._peers.health_routes)
        await (runner := web.AppRunner(app, access_log=None)).setup()
        await web.SockSite(runner, listener.bind(self._spec.listen)).start()


async def follow() -> int:
    spec = Start.take_from_environment()
    logs.use_json(spec.listen.json_logs)
    peers = spec.peers
    assert peers is not None
    usual = default_path(spec.listen.port, spec.listen.uds)
    folder = Folder.create(spec.options.dir or f"{usual}-host{peers.share.first}")
    leftovers.take(folder)
    spec = dataclasses.replace(
        spec, options=dataclasses.replace(spec.options, dir=str(folder.path))
    )
    follower = Follower(folder, spec, peers)
    if peers.health_routes:
        await follower.serve_health()
    return await follower.run()


if __name__ == "__main__":
    processes.run("supervisor", follow())
