"""An engine's top process on a follower. The keeper decides, and this host's own fence protects.

No order is trusted to have arrived in time: a part serves only once it has this host's lock, and
has seen the processes that had it before die.
"""

import asyncio
import os
import sys
import time
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from shadow_core.base import logs, processes
from shadow_core.base.errors import EXIT_DIED, ShadowError, TransientError
from shadow_core.base.folder import Folder
from shadow_core.base.logs import log
from shadow_core.base.settings import Spec
from shadow_core.keeper import survey
from shadow_core.keeper.crew import Member
from shadow_core.keeper.custody import Custody
from shadow_core.monitoring.heartbeat import TICK
from shadow_core.monitoring.roster import PARKED_SCAN_INTERVAL
from shadow_core.protocol import control, hosts, records
from shadow_core.protocol.engine import EngineSettings, Offer, OpenJournal, Order, TakeTurn
from shadow_core.protocol.history import Ending
from shadow_core.protocol.peer_link import PeerLink
from shadow_core.protocol.records import Answer, Record, Reply
from shadow_core.protocol.transport import Channel

_OWN_ORDERS = (
    *(hosts.GetLoad, hosts.GetPart, hosts.Parked),
    *(hosts.PassNear, hosts.PassFar, hosts.Settled),
)


class Deputy(Custody):
    def __init__(
        self, folder: Folder, spec: Spec, settings: EngineSettings, link: PeerLink, host: int
    ) -> None:
        super().__init__(folder, spec, settings)
        self._link, self._host, self._survey = link, host, survey.Survey(self._processes)
        self._turns: set[tuple[int, int]] = set()  # the process and serial of each that is asked

    async def run(self) -> int:
        stopped = Ending("killed", "it was asked to stop")
        processes.on_stop(lambda _: self._processes.end(stopped))
        self._send_up(0, Offer([*map(records.op, _OWN_ORDERS)]))
        ending = await self._until_ended(self._obey(), self._send_pulses(), self._keep_informed())
        self._link.send(hosts.Ended(ending))
        await self._processes.gone()
        self._home.leave()
        log.warning("ended: %s", ending.reason)
        return EXIT_DIED

    def _send_up(self, pid: int, record: Record) -> None:
        self._link.send(hosts.Up(pid, records.encode(record).decode()))

    def _hear_engine(self, process: Member, message: Record) -> None:
        if isinstance(message, TakeTurn):
            process.device = message.device
            self._turns.add((process.pid, message.serial))
            self._announce()  # its device needs a GMS
        self._send_up(process.pid, message)

    async def _obey(self) -> None:
        try:
            while isinstance(message := await self._link.next(hosts.ToDeputy), hosts.Down):
                record: Record = records.decode(message.record, Order, Answer)
                if not message.pid:
                    assert isinstance(record, Order)
                    self._spawn(self._carry_out(record))
                elif isinstance(record, Answer) and (message.pid, record.serial) in self._turns:
                    self._spawn(self._give_turn(message.pid, record))
                else:
                    self._pass_on(message.pid, record)
            assert isinstance(message, hosts.End)
            reason = message.reason
        except OSError as error:
            reason = f"the connection to the head was lost: {error}"
        self._processes.end(Ending("killed", reason))

    async def _give_turn(self, pid: int, answer: Answer) -> None:
        """An engine that the head has given up may still have this host's memory."""
        await self._start_lock.take()
        self._pass_on(pid, answer)

    def _pass_on(self, pid: int, record: Record) -> None:
        if isinstance(record, OpenJournal):
            record.device = self._state().devices[0]
        with suppress(OSError):  # then it is dead or stuck, and the engine is about to end
            next(process for process in self._processes.linked if process.pid == pid).send(record)

    async def _carry_out(self, order: Order[Any]) -> None:
        value: object = None
        match order:
            case hosts.GetLoad():
                value = self._survey.load()
            case hosts.GetPart():
                status = self._status()
                value = hosts.Part(self._host, os.getpid(), status.pids, status.device_pids)
            case hosts.Parked():
                await self._note_parked()
                self._become("shadow")
            case hosts.PassNear():
                await self._take_over()
                value = self._fence.after_fault
            case hosts.PassFar():
                await self._fence.pass_far()
            case hosts.Settled():
                self._processes.set_expendable(False)
                self._settle()
        self._send_up(0, Reply(value, serial=order.serial))

    async def _take_over(self) -> None:
        won = asyncio.ensure_future(self._serve_lock.take())
        while not won.done():
            for engine in self._roster.engines:
                self._roster.tell(engine, control.Evict())
            await asyncio.wait([won], timeout=PARKED_SCAN_INTERVAL)
        self._roster.catch_up()
        await self._fence.pass_near()
        self._begin_term()
        self._become("active")

    def _hear_watcher(self, message: Record) -> None:
        if isinstance(message, control.Evict) and self._serve_lock.is_held:
            self._processes.end(Ending("killed", "the head has elected another engine"))

    async def _keep_informed(self) -> None:
        while self._role != "active":
            if self._role == "shadow":
                await self._fence.witness()
            await asyncio.sleep(PARKED_SCAN_INTERVAL)

    async def _send_pulses(self) -> None:
        surveyed = 0.0
        while True:
            if (now := time.monotonic()) - surveyed > survey.INTERVAL:
                self._survey.take(starting=not self._parked)
                surveyed = now
            beats = {str(p.pid): p.heartbeat.reading() for p in self._processes.linked}
            self._link.send(hosts.Pulse(now, beats, self._survey.usage, self._survey.stopped))
            await asyncio.sleep(TICK)

    async def _answer(self, channel: Channel, request: Record) -> None:
        if not isinstance(request, control.GetEngineStatus):
            raise ShadowError("this host is a follower; run that on the one with the public port")
        channel.reply(request, self._status())


async def deputise(epoch: str, engine: str) -> int:
    spec = control.Start.take_from_environment()
    logs.use_json(spec.listen.json_logs)
    assert spec.options.dir is not None and spec.peers is not None
    greeting = hosts.Attend(epoch, engine, spec.peers.share)
    try:
        link = await PeerLink.connect(spec.peers, spec.options.hang_timeout, greeting)
        welcome = await link.next(hosts.Welcome)
    except OSError as error:
        raise TransientError(f"the head's keeper cannot be reached: {error}") from None
    folder, settings = Folder(spec.options.dir), replace(welcome.settings, dir=spec.options.dir)
    return await Deputy(folder, spec, settings, link, spec.peers.share.first).run()


if __name__ == "__main__":
    processes.run(sys.argv[2], deputise(*sys.argv[1:]))
