"""Our own child processes: each is killed when it stops beating, and a sidecar is restarted."""

import asyncio
import os
import signal
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from shadow_core.base import listener
from shadow_core.base.errors import EXIT_REFUSED, ShadowError
from shadow_core.base.folder import Folder
from shadow_core.base.logs import log
from shadow_core.base.processes import (
    BEAT_INTERVAL,
    BEAT_VARIABLE,
    STOP_NOW,
    Child,
    describe_exit,
    module_command,
)
from shadow_core.base.settings import Spec
from shadow_core.protocol import records
from shadow_core.protocol.control import GatewayAddress, Start

START_ALLOWANCE = 30.0
STOP_ALLOWANCE = 10.0


class Watched:
    def __init__(
        self,
        name: str,
        command: Sequence[str],
        timeout: float,
        env: Mapping[str, str] = {},
        fds: Sequence[int] = (),
        cwd: str | None = None,
    ) -> None:
        self._beats, theirs = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        try:
            env = {**env, BEAT_VARIABLE: str(theirs)}
            self._child = Child(command, env, [*fds, theirs], cwd=cwd)
        except OSError:
            os.close(self._beats)
            raise
        finally:
            os.close(theirs)
        self.pid = self._child.pid
        self.ended = asyncio.create_task(self._watch(name, timeout))

    def ask_to_stop(self, drain: bool) -> None:
        self._child.signal(signal.SIGTERM if drain else STOP_NOW)

    async def stop(self, drain_for: float = 0) -> None:
        self.ask_to_stop(drain_for > 0)
        if not (await asyncio.wait([self.ended], timeout=drain_for + STOP_ALLOWANCE))[0]:
            self._child.kill()
            await asyncio.wait([self.ended], timeout=STOP_ALLOWANCE)

    async def _watch(self, name: str, timeout: float) -> int:
        exited = asyncio.create_task(self._child.exited())
        # Our own waits are counted, not the clock's seconds, in which we may have been frozen too.
        silence = -START_ALLOWANCE
        while not (await asyncio.wait([exited], timeout=BEAT_INTERVAL))[0]:
            silence += BEAT_INTERVAL
            with suppress(BlockingIOError):
                if os.read(self._beats, 4096):
                    silence = 0
            if timeout < silence <= timeout + BEAT_INTERVAL:
                log.error("%s has not answered for %g s, and is killed", name, timeout)
                self._child.kill()
        self._child.reap()
        os.close(self._beats)
        return exited.result()


class Sidecar:
    def __init__(self, name: str, start: Callable[[], Watched]) -> None:
        self._name, self._start = name, start
        self._stopping = False
        self.current = start()
        self.failed = asyncio.create_task(self._restart())

    async def stop(self, drain_for: float = 0) -> None:
        self._stopping = True
        await self.current.stop(drain_for)

    async def _restart(self) -> None:
        """Raises if the process refuses to run, and otherwise never ends."""
        while True:
            began = time.monotonic()
            code = await asyncio.shield(self.current.ended)
            if code == EXIT_REFUSED and not self._stopping:
                raise ShadowError(f"{self._name} cannot run; its reason is above")
            await asyncio.sleep(began + 0.2 - time.monotonic())
            if self._stopping:
                await asyncio.Future()
            log.warning("%s %s, and is restarted", self._name, describe_exit(code))
            try:
                self.current = self._start()
            except OSError as error:
                log.error("cannot restart %s for now: %s", self._name, error)
                await asyncio.sleep(1)


def gms_command(folder: Folder, device: str) -> list[str]:
    return module_command("shadow_core.gms.main", str(folder.path), device)


def gms(folder: Folder, device: str, timeout: float) -> Sidecar:
    return Sidecar("GMS", lambda: Watched("GMS", gms_command(folder, device), timeout))


def relay(spec: Spec) -> Sidecar:
    command, env = module_command("shadow_core.relay.main"), Start(spec).environment()
    return Sidecar(
        "the relay", lambda: Watched("the relay", command, spec.options.hang_timeout, env)
    )


def announce_gateway(folder: Folder, spec: Spec) -> None:
    """Tell the engines not to open ports of their own."""
    records.save(folder.gateway_record, GatewayAddress(spec.listen.without_secrets()))


def _gateway(spec: Spec, arguments: Sequence[str], fds: Sequence[int]) -> Sidecar:
    listener.tls_context(spec.listen)
    command, env = module_command("shadow_core.gateway.main", *arguments), Start(spec).environment()
    return Sidecar(
        "the gateway", lambda: Watched("the gateway", command, spec.options.hang_timeout, env, fds)
    )


def gateway(spec: Spec, sock: socket.socket) -> Sidecar:
    """We keep the listening socket, so no connection is refused while the gateway restarts."""
    return _gateway(spec, ["--socket", str(sock.fileno())], [sock.fileno()])


def private_gateway(spec: Spec, engine: str) -> Sidecar:
    """For a worker that has no gateway. It opens the engine's own port while that is active."""
    return _gateway(spec, ["--only", engine], [])
