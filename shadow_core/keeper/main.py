"""An engine's top process: it starts the engine, holds its locks and answers for it.

It is small, so its own death is quick, and the kernel then kills the engine.
"""

import argparse
import asyncio
import os
import secrets
import signal
import time
from contextlib import suppress

from msgspec.structs import replace

from shadow_core.base import logs, ports, processes
from shadow_core.base.errors import EXIT_DIED, EXIT_REFUSED, ShadowError
from shadow_core.base.folder import Folder
from shadow_core.base.logs import log
from shadow_core.base.processes import background
from shadow_core.base.settings import Spec
from shadow_core.keeper import joined_events
from shadow_core.keeper.crash_reporter import CrashReporter
from shadow_core.keeper.crew import Crew, Member
from shadow_core.keeper.custody import Custody
from shadow_core.keeper.departure import Departure
from shadow_core.keeper.deputies import Deputies
from shadow_core.keeper.engine_processes import GONE_DEADLINE
from shadow_core.keeper.history_writer import HistoryWriter
from shadow_core.keeper.lifecycle import EarlyParkingLifecycle, Lifecycle
from shadow_core.keeper.public_address import PublicAddress
from shadow_core.keeper.watchdog import Watchdog
from shadow_core.monitoring.roster import PARKED_SCAN_INTERVAL
from shadow_core.protocol import control, hosts, records
from shadow_core.protocol import engine as messages
from shadow_core.protocol.control import State
from shadow_core.protocol.history import Ending, FailedStart
from shadow_core.protocol.records import Answer, Record, Reply
from shadow_core.protocol.transport import Channel

PROGRESS_INTERVAL = 15.0
PATIENT_FOR = 600.0
PARTS_WITHIN = 1.0


class Keeper(Custody):
    def __init__(
        self, folder: Folder, engine: str, spec: Spec, address: PublicAddress, is_spare: bool
    ) -> None:
        failed, options = records.load(folder.failed_start, FailedStart), spec.options
        cautious = failed is not None and not failed.transient
        settings = messages.EngineSettings(
            str(folder.path), engine, options.kv, cautious, options.core_dumps
        )
        settings.first_port = ports.claim(ports.BLOCK) if spec.peers else 0
        super().__init__(folder, spec, settings, address.private_gateway_pid)
        self._address, self._is_spare, self._serving = address, is_spare, asyncio.Event()
        self._earlier_hangs = failed.hangs if failed else 0
        self._history = HistoryWriter(folder, self._roster, self._watchers.announce)
        self._departure = Departure(
            self._roster, self._watchers, address, self._term, self._announce
        )
        self._crashes = CrashReporter(folder, spec)
        self._deputies = Deputies(spec.peers, settings, self._hear_engine, self._processes.end)
        self._crew = Crew(lambda: [*self._processes.linked, *self._deputies.members()])
        self._watchdog = Watchdog(
            *(self._processes, self._crew, self._deputies.pulses),
            *(options.hang_timeout, self._earlier_hangs, self._may_be_quick),
        )
        self._lifecycle = (EarlyParkingLifecycle if spec.parks_early else Lifecycle)(
            folder, engine, spec, self._crew, self._fence, self._progress
        )

    async def run(self) -> int:
        processes.on_stop(lambda drain: self._spawn(self._stop(drain)))
        self._watchdog.starting(self._phase, waiting=False)
        background(self._show_progress())
        chores = [self._watchdog.run(), self._live(), self._address.watch_private_gateway()]
        if self._is_spare:
            chores.append(self._wait_as_spare())
        ending = await self._until_ended(*chores)
        await asyncio.gather(self._address.close(), self._processes.gone())
        self._home.leave()
        if self._parked:
            errors = self._processes.last_errors()
            await self._crashes.ended(self._term, errors, self._watchdog.stacks)
        if ending.cause == "stopped":
            log.info("stopped")
            return 0
        if self._role != "starting":
            log.warning("ended (%s): %s", ending.cause, ending.reason)
            return EXIT_DIED
        hangs = self._earlier_hangs + 1 if ending.cause == "hang" else 0
        records.save(self._folder.failed_start, FailedStart(ending.reason, ending.transient, hangs))
        log.error("could not start: %s", ending.reason)
        return EXIT_DIED if ending.transient else EXIT_REFUSED

    async def _wait_as_spare(self) -> None:
        await self._start_lock.take()
        self._is_spare, self._started = False, time.monotonic()
        log.info("no longer the spare")
        self._announce()

    async def _live(self) -> None:
        if self._spec.options.join:
            await joined_events.check_settings(self._roster, self._state())
        await self._deputies.wait_for_all()
        await self._lifecycle.park()
        if self._spec.options.join and self._spec.kv_events:
            await joined_events.wait_for_relay(self._folder, self._progress)
        self._term.lineage = self._lifecycle.ancestry.lineage
        if self._spec.parks_early:
            self._watchdog.starting("parked", waiting=True)
        else:
            self._watchdog.running()
        await self._note_parked()
        await self._crew.poll(hosts.Parked())
        await self._take_over(await self._win())
        stale = {term.url for term in self._fence.terms if term.url}
        self._spawn(self._address.register(stale, self._note_url))
        await asyncio.sleep(0.05)  # not during the takeover
        self._processes.set_expendable(False)
        self._lifecycle.ancestry.retain()
        # The next start needs the dead engine's memory, but must not wait for it for ever.
        self._loop.call_later(GONE_DEADLINE, self._start_lock.give_up)
        await self._lifecycle.settle()
        self._settle()

    async def _win(self) -> float:
        """Wait for the lock to serve. Returns the moment at which it came."""
        if self._serve_lock.try_take():
            return time.monotonic()
        won = self._serve_lock.take()
        if self._spec.options.join:  # otherwise it is what the spare waits for
            self._start_lock.give_up()
        self._become("shadow")
        log.info("armed after %.1f s", time.monotonic() - self._started)
        informing = background(self._keep_informed())
        try:
            return await won
        finally:
            informing.cancel()

    async def _keep_informed(self) -> None:
        while True:
            await self._lifecycle.inherit(self._roster.history)
            await asyncio.sleep(PARKED_SCAN_INTERVAL)
            await self._fence.witness()

    async def _take_over(self, elected: float) -> None:
        self._roster.catch_up()
        await self._lifecycle.pass_fence(elected)
        self._begin_term()
        history = self._history.of(self._lifecycle.ancestry.lineage.family)
        failover = await self._lifecycle.take_over(history)
        self._become("active")
        self._history.promoted(failover)
        self._serving.set()
        self._watchdog.running()
        if failover is None:
            log.info("active after %.1f s", time.monotonic() - self._started)
        else:
            self._crashes.took_over(self._fence.terms, failover)
            log.warning(
                "took over from %s (%s: %s): cache %s, phases in ms %s",
                *(failover.source, failover.cause, failover.reason),
                *(failover.cache, failover.phases_ms),
            )

    def _on_end(self, ending: Ending) -> None:
        self._deputies.dismiss(ending.reason)
        super()._on_end(ending)

    async def _stop(self, drain: bool) -> None:
        if drain and self._serve_lock.is_held:  # a takeover under way has clients' streams to save
            await self._serving.wait()
        if self._role == "active":
            await self._departure.stop(self._spec.drain_timeout if drain else 0)
        self._processes.end(Ending("stopped", "it was asked to stop"))

    def _state(self) -> State:
        return replace(
            super()._state(),
            kv=self._lifecycle.kv,
            memory=self._lifecycle.memory,
            leaving=self._departure.leaving,
            is_spare=self._is_spare,
            needs_devices=any(member.device for member in self._crew.members()),
            servers=self._spec.servers,
            kv_events=self._spec.kv_events,
        )

    def _note_url(self, url: str) -> None:
        self._term.url = url
        self._publish_term()

    def _progress(self, phase: str, waiting: bool = False) -> None:
        self._watchdog.starting(phase, waiting)
        if phase != self._phase:
            self._phase = phase
            self._announce()
            log.info("%s", phase)

    async def _show_progress(self) -> None:
        while self._role == "starting":
            if not self._is_spare:
                log.info("starting: %s (%.0f s)", self._phase, time.monotonic() - self._started)
            await asyncio.sleep(PROGRESS_INTERVAL)

    def _may_be_quick(self) -> bool:
        """A false alarm is cheap while a shadow is armed, unless it is given again and again."""
        last = self._roster.history.recent[-1:]
        after_hang = any(f.cause == "hang" and time.time() < f.time + PATIENT_FOR for f in last)
        is_covered = self._role == "active" and bool(self._roster.with_role("shadow"))
        return self._spec.options.quick_hangs and is_covered and not after_hang

    def _hear_peer(self, state: State) -> None:
        super()._hear_peer(state)
        serves = self._role == "active" and self._serve_lock.is_held
        if serves and state.edition != self._spec.options.edition:
            self._lifecycle.ancestry.retain()  # GMS may have restarted since it was told

    def _hear_watcher(self, message: Record) -> None:
        match message:
            case control.Watch(address=address) if address is not None:
                self._address.gateway_is_at(address)
            case control.Withdraw():
                self._spawn(self._address.withdraw())
            case control.Dismiss() if not self._serve_lock.is_held:
                self._processes.end(Ending("stopped", "it made room for another engine"))
            case control.Carried() | control.KeeperDied() if self._role == "active":
                self._history.amend(self._engine, message)
                self._crashes.amend(message)

    def _hear_engine(self, process: Member, message: Record) -> None:
        match message:
            case messages.Offer() | Answer():
                self._crew.hear(process, message)
            case messages.Progress():
                self._progress(message.phase, message.waiting)
            case messages.Dropped():
                log.error("%d KV blocks failed their check, and were dropped", message.blocks)
                self._history.dropped(message)
            case messages.TakeTurn():
                process.device = message.device
                self._spawn(self._give_turn(process, message))
            case messages.Chose() if self._serve_lock.is_held:
                self._history.chose(message)
            case messages.SaveChange():
                self._history.change(message)
                process.send(Reply(serial=message.serial))

    async def _give_turn(self, process: Member, request: messages.TakeTurn) -> None:
        self._announce()  # its device needs a GMS
        if self._is_spare or not self._start_lock.try_take():
            reason = "to be needed" if self._is_spare else "for the other engine to start"
            self._progress(f"waiting {reason}", waiting=True)
            await self._start_lock.take()
        with suppress(OSError):
            process.send(Reply(serial=request.serial))

    async def _answer(self, channel: Channel, request: Record) -> None:
        match request:
            case hosts.Attend():
                await self._deputies.attend(channel, request)
            case control.GetEngineStatus():
                parts = []
                with suppress(TimeoutError):
                    parts = await asyncio.wait_for(self._crew.poll(hosts.GetPart()), PARTS_WITHIN)
                channel.reply(request, replace(self._status(), parts=parts))
            case control.GetApiKey():
                channel.reply(request, self._spec.api_key)
            case control.Kill():  # as a crash would: the keeper has to notice for itself
                killed_at = time.monotonic()
                victim = (self._processes.device_pids() or [self._processes.linked[0].pid])[0]
                os.kill(victim, signal.Signals[request.signal])
                channel.reply(request, killed_at)
            case control.Switchover():
                if self._role != "active":
                    raise ShadowError(f"{self._engine} is not active")
                await self._departure.hand_over(request.timeout, request.force, channel.is_readable)
                self._processes.end(Ending("switchover", "it was asked to hand over"))
                channel.reply(request, None)


async def keep(engine: str, is_spare: bool) -> int:
    spec = control.Start.take_from_environment()
    logs.use_json(spec.listen.json_logs)
    assert spec.options.dir is not None
    folder = (Folder.create if spec.options.join else Folder)(spec.options.dir)
    address = PublicAddress(folder, spec)
    await address.prepare(engine)
    return await Keeper(folder, engine, spec, address, is_spare).run()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("engine", nargs="?", default=f"engine-{secrets.token_hex(3)}")
    parser.add_argument("--spare", action="store_true")
    args = parser.parse_args()
    processes.run(args.engine, keep(args.engine, args.spare))
