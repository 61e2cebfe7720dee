"""The public socket and its TLS."""

import asyncio
import os
import socket
import ssl
from contextlib import suppress
from pathlib import Path

from shadow_core.base.errors import ShadowError
from shadow_core.base.logs import log
from shadow_core.base.settings import Listen

BACKLOG = 4096


def _remove_if_stale(path: str) -> None:
    if Path(path).is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(path):
                os.unlink(path)


def bind(listen: Listen) -> socket.socket:
    try:
        if listen.uds:
            _remove_if_stale(listen.uds)
            return socket.create_server(listen.uds, family=socket.AF_UNIX, backlog=BACKLOG)
        six = ":" in listen.host
        return socket.create_server(
            (listen.host, listen.port),
            family=socket.AF_INET6 if six else socket.AF_INET,
            dualstack_ipv6=six,
            backlog=BACKLOG,
        )
    except (OSError, OverflowError) as error:
        raise ShadowError(f"cannot listen on {listen.url()}: {error}") from None


async def bind_soon(listen: Listen, patience: float) -> socket.socket:
    """For an address that another of our processes may be about to give up."""
    for _ in range(int(patience / 0.005)):
        with suppress(ShadowError):
            return bind(listen)
        await asyncio.sleep(0.005)
    return bind(listen)


def close(sock: socket.socket) -> None:
    if sock.family == socket.AF_UNIX and sock.fileno() >= 0:
        with suppress(FileNotFoundError):
            os.unlink(sock.getsockname())
    sock.close()


def _load(context: ssl.SSLContext, listen: Listen) -> None:
    assert listen.certfile is not None
    context.load_cert_chain(listen.certfile, listen.keyfile, listen.key_password or "")
    if listen.ca_certs:
        context.load_verify_locations(listen.ca_certs)


def tls_context(listen: Listen) -> ssl.SSLContext | None:
    if not listen.certfile:
        if listen.keyfile:
            raise ShadowError("--ssl-keyfile needs --ssl-certfile")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        _load(context, listen)
        context.verify_mode = ssl.VerifyMode(listen.cert_reqs)
        if listen.ciphers:
            context.set_ciphers(listen.ciphers)
    except (OSError, ValueError) as error:
        raise ShadowError(f"cannot set up TLS with {listen.certfile}: {error}") from None
    return context


async def refresh_certificates(context: ssl.SSLContext, listen: Listen) -> None:
    files = [Path(name) for name in (listen.certfile, listen.keyfile, listen.ca_certs) if name]
    loaded = None
    while True:
        try:
            if (stamps := [file.stat().st_mtime_ns for file in files]) != loaded:
                # A bad pair spoils a context, so it is tried on another first.
                _load(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), listen)
                _load(context, listen)
                loaded = stamps
        except OSError as error:
            log.warning("keeping the old TLS certificate: %s", error)
        await asyncio.sleep(1)
