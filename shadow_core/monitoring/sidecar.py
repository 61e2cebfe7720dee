"""Our own child processes: each is restarted when it dies, and killed when it stops answering."""

import asyncio
import dataclasses
import signal
import socket
import time
from collections.abc import Callable, Mapping, Sequence

from shadow_core.base import listener
from shadow_core.base.errors import EXIT_REFUSED, ShadowError
from shadow_core.base.folder import Folder, write_json
from shadow_core.base.logs import log
from shadow_core.base.processes import STOP_NOW, Child, module_command
from shadow_core.base.settings import DRAIN_TIMEOUT, Spec
from shadow_core.protocol import transport

START_ALLOWANCE = 5.0


class Watched:
    def __init__(
        self,
        name: str,
        command: Sequence[str],
        control: str,
        timeout: float,
        env: Mapping[str, str] = {},
        fds: Sequence[int] = (),
    ) -> None:
        self._child = Child(command, env, fds)
        self.ended = asyncio.create_task(self._watch(name, control, timeout))

    def ask_to_stop(self, drain: bool) -> None:
        self._child.signal(signal.SIGTERM if drain else STOP_NOW)

    async def stop(self, drain: bool) -> None:
        self.ask_to_stop(drain)
        limit = DRAIN_TIMEOUT + 10 if drain else 10
        if not (await asyncio.wait([self.ended], timeout=limit))[0]:
            self._child.kill()
            await asyncio.wait([self.ended])

    async def _watch(self, name: str, control: str, timeout: float) -> int:
        exited = asyncio.create_task(self._child.exited())
        answered = time.monotonic() + START_ALLOWANCE
        while not (await asyncio.wait([exited], timeout=0.5))[0]:
            try:
                await transport.ask(control, "ping", timeout=0.5)
                answered = time.monotonic()
            except OSError:
                if time.monotonic() - answered > timeout:
                    log.error("%s has not answered for %g s, and is killed", name, timeout)
                    self._child.kill()
        self._child.reap()
        return exited.result()


class Sidecar:
    def __init__(self, name: str, start: Callable[[], Watched]) -> None:
        self._name, self._start = name, start
        self._stopping = False
        self._current = start()
        self.failed = asyncio.create_task(self._restart())

    async def stop(self, drain: bool) -> None:
        self._stopping = True
        await self._current.stop(drain)

    async def _restart(self) -> None:
        """Raises if the process refuses to run, and otherwise never ends."""
        while True:
            began = time.monotonic()
            code = await asyncio.shield(self._current.ended)
            if code == EXIT_REFUSED and not self._stopping:
                raise ShadowError(f"{self._name} cannot run; its reason is above")
            await asyncio.sleep(began + 0.2 - time.monotonic())
            if self._stopping:
                await asyncio.Future()
            log.warning("%s ended with status %d, and is restarted", self._name, code)
            self._current = self._start()


def gms(folder: Folder, device: str, timeout: float) -> Sidecar:
    command = module_command("shadow_core.gms.main", str(folder.path), device)
    control = folder.socket(f"gms-{device}")
    return Sidecar("GMS", lambda: Watched("GMS", command, control, timeout))


def announce_gateway(folder: Folder, spec: Spec) -> None:
    """Tell the engines not to open ports of their own."""
    write_json(folder.gateway_record, dataclasses.asdict(spec.listen) | {"key_password": None})


def gateway(folder: Folder, spec: Spec, sock: socket.socket) -> Sidecar:
    """We keep the listening socket, so no connection is refused while the gateway restarts."""
    listener.tls_context(spec.listen)
    command = module_command("shadow_core.gateway.server", str(sock.fileno()))
    control, timeout = folder.socket("gateway"), spec.options.hang_timeout
    return Sidecar(
        "the gateway",
        lambda: Watched(
            "the gateway", command, control, timeout, spec.environment(), [sock.fileno()]
        ),
    )
