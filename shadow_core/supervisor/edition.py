"""A command that the worker's engines run, and reading a new one without starting an engine."""

import asyncio
import dataclasses
import socket
from dataclasses import dataclass, field
from typing import Self

from shadow_core.base.errors import ShadowError
from shadow_core.base.processes import Child, describe_exit, path_for_others
from shadow_core.base.settings import RELOAD_VARIABLE, Spec
from shadow_core.protocol.records import Record
from shadow_core.protocol.reload import HoldFile, Launch, Propose
from shadow_core.protocol.transport import Channel, close_all

READ_WITHIN = 600.0


def _fixed(spec: Spec) -> dict[str, object]:
    """What the public port, the gateway and the routers were set up with."""
    listen, options = spec.listen, spec.options
    return {
        "--host": listen.host,
        "--port": None if listen.uds else listen.port,
        "--uds": listen.uds,
        "--ssl-certfile": listen.certfile,
        "--ssl-keyfile": listen.keyfile,
        "--ssl-keyfile-password": listen.key_password,
        "--ssl-ca-certs": listen.ca_certs,
        "--ssl-cert-reqs": listen.cert_reqs,
        "--ssl-ciphers": listen.ciphers,
        "--enable-ssl-refresh": listen.refresh_certs,
        "--h11-max-incomplete-event-size": listen.max_header_bytes,
        "whether the log is JSON": listen.json_logs,
        "--kv-events-config": spec.kv_events,
        "the number of hosts": spec.peers,
        "--shadow-dir": options.dir,
        "--shadow-join": options.join,
        "--shadow-hold-timeout": options.hold_timeout,
        "--shadow-router": set(options.router),
        "--shadow-advertise": options.advertise,
        "--api-key, which routers were given": spec.api_key if options.router else None,
    }


@dataclass
class Edition:
    spec: Spec
    launch: Launch
    files: list[int] = field(default_factory=list)  # of its snapshot

    async def followed_by(self, launch: Launch, name: str) -> Self:
        """Raises with the reason if that command cannot take this one's place."""
        files: list[int] = []
        try:
            spec = await _read(launch, files)
            options = dataclasses.replace(
                spec.options, dir=spec.options.dir or self.spec.options.dir, edition=name
            )
            listen = dataclasses.replace(
                spec.listen, port=spec.listen.port or self.spec.listen.port
            )
            spec = dataclasses.replace(spec, options=options, listen=listen)
            ours, theirs = _fixed(self.spec), _fixed(spec)
            if changed := [option for option in ours if ours[option] != theirs[option]]:
                raise ShadowError(f"only a restart of the worker can change {'; '.join(changed)}")
            if spec.parks_early or self.spec.parks_early:
                raise ShadowError(
                    "an engine that parks early, as TensorRT-LLM does, cannot be reloaded: "
                    "it is checked only once it has taken over"
                )
        except BaseException:
            close_all(files)
            raise
        return type(self)(spec, launch, files)

    def close(self) -> None:
        close_all(self.files)
        self.files = []


async def _read(launch: Launch, files: list[int]) -> Spec:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with Channel(ours) as channel:
        with theirs:
            env = launch.env | {RELOAD_VARIABLE: str(theirs.fileno())}
            try:
                child = Child(launch.command, env, [theirs.fileno()], "reload", launch.cwd)
            except (OSError, ValueError) as error:
                raise ShadowError(f"the command cannot be run: {error}") from None
        try:
            async with asyncio.timeout(READ_WITHIN):
                if spec := await _converse(channel, files):
                    return spec
                code = await child.exited()
        except TimeoutError:
            raise ShadowError(f"the command read no options in {READ_WITHIN:g} s") from None
        finally:
            child.kill()
            await child.exited()
            child.reap()
    last = [line.text for line in child.last_errors if line.text][-1:]
    raise ShadowError(": ".join([f"the command {describe_exit(code)}", *last]))


async def _converse(channel: Channel, files: list[int]) -> Spec | None:
    """None if the command ends first."""
    while True:
        message: Record
        try:
            message, fds = await channel.next(HoldFile, Propose)
            files += fds
            if isinstance(message, Propose):
                return message.spec
            assert isinstance(message, HoldFile)
            channel.reply(message, path_for_others(fds[0]))
        except ConnectionError:
            return None
