"""Arguments, and the sidecars, which are little more than arguments."""

import argparse
import asyncio
import importlib.metadata
import os
import sys
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

from shadow_core.base import listener, processes, settings
from shadow_core.base.errors import ShadowError
from shadow_core.base.folder import Folder
from shadow_core.base.settings import HANG_TIMEOUT, HOLD_TIMEOUT, Listen, Options, Spec
from shadow_core.cli import crashes, doctor, drill, dynamo, reload, status
from shadow_core.monitoring import sidecar
from shadow_core.pages.backend import HOST


def _count(text: str) -> int:
    if not text.strip().isdecimal() or not 1 <= int(text) <= 1024:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to 1024")
    return int(text)


def _add_handover_flags(add: Callable[..., object]) -> None:
    add(
        "--timeout",
        type=settings.seconds,
        metavar="SECONDS",
        help="Wait this long for responses that cannot be continued. Default: 30, or 0 if forced.",
    )
    add("--force", action="store_true", help="Then cut those that are left, instead of refusing.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="shadow-engine",
        description="Look after a worker, which is an engine started with --shadow-engine.",
    )
    version = importlib.metadata.version("shadow-engine")
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, run: Any, text: str, needs_dir: bool = False) -> Any:
        sub = commands.add_parser(name, help=text, description=text)
        sub.set_defaults(run=run)
        if name not in ("doctor", "dynamo"):
            default = "" if needs_dir else " Default: that of your only running worker."
            sub.add_argument(
                "--dir",
                type=settings.folder_name,
                required=needs_dir,
                help=f"The worker's folder.{default}",
            )
        return sub.add_argument

    add = command("status", status.show, "Who is active, who is parked, and the last failovers.")
    add("--json", action="store_true")
    add = command("crashes", crashes.show, "What happened when engines died.")
    add(
        "--crash-dir",
        type=settings.folder_name,
        metavar="DIR",
        help="Read a worker's --shadow-crash-dir instead, whether or not it still runs.",
    )
    add("--last", type=_count, default=5, metavar="N", help="How many to show. Default: 5.")
    add("--json", action="store_true")
    add = command("check", status.check, "A health check for containers: exit 0 if it passes.")
    add("what", choices=["ready", "engine", "gms", "gateway"])
    add = command("switchover", status.switchover, "Hand over to the shadow on purpose.")
    _add_handover_flags(add)
    add = command("reload", reload.run, "Change the engine's options, version or weights.")
    _add_handover_flags(add)
    add("--json", action="store_true")
    add("words", nargs="*", metavar="-- COMMAND", help="The new command. Default: the same again.")
    command("forget", status.forget, "Accept again the bodies of requests that killed engines.")
    add = command("drill", drill.run, "Kill the active engine under load, and report the gap.")
    add(
        "--fault",
        choices=drill.FAULTS,
        default="kill",
        help="SIGKILL (default), SIGSEGV or SIGSTOP.",
    )
    add("--streams", type=_count, default=4, help="Streams in flight at the kill. Default: 4.")
    add("--json", action="store_true")
    add = command("doctor", doctor.run, "Whether this machine, or a command, can run a shadow.")
    add("--json", action="store_true")
    add("words", nargs="*", metavar="-- COMMAND", help="An engine's command, which is not run.")
    add = command("gms", _gms, "Hold the pages of a joined worker.", needs_dir=True)
    add(
        "--device",
        action="append",
        help="A GPU's UUID, or 'host'. Repeatable. Default: every visible GPU, or else the host.",
    )
    add = command("gateway", _gateway, "Serve a joined worker's public port.", needs_dir=True)
    add("--port", type=int, required=True)
    add("--host", default="", help="Default: all interfaces.")
    add("--hold-timeout", type=settings.seconds, default=HOLD_TIMEOUT, metavar="SECONDS")
    for name in ("certfile", "keyfile", "ca-certs"):
        add(f"--ssl-{name}", metavar="FILE")
    add("--ssl-cert-reqs", type=int, default=0, choices=[0, 1, 2])
    add = command("dynamo", dynamo.run, "Register a worker with NVIDIA Dynamo and forward to it.")
    add("--url", type=settings.url, required=True, help="The worker's address.")
    add("--endpoint", default="dynamo.backend.generate", metavar="NAMESPACE.COMPONENT.ENDPOINT")
    return parser


async def _until_stopped(parts: list[sidecar.Sidecar], sock: Any = None) -> int:
    stop: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

    def hear(drain: bool) -> None:
        if not stop.done():
            return stop.set_result(drain)
        for part in parts:
            part.current.ask_to_stop(drain=False)
        return None

    processes.on_stop(hear)
    done, _ = await asyncio.wait([stop, *(p.failed for p in parts)], return_when="FIRST_COMPLETED")
    # The gateway learns from the engines how long a drain may take, and keeps to that itself.
    seconds = settings.MAX_SECONDS if done.pop().result() else 0
    await asyncio.gather(*(part.stop(seconds) for part in parts))
    if sock is not None:
        listener.close(sock)
    return 0


async def _gms(args: argparse.Namespace) -> int:
    from shadow_core.pages.cuda import visible_gpus

    folder = Folder.create(args.dir)
    devices = list(dict.fromkeys(map(str.strip, args.device or visible_gpus() or [HOST])))
    if len(devices) == 1:
        os.execv(sys.executable, sidecar.gms_command(folder, devices[0]))
    return await _until_stopped([sidecar.gms(folder, device, HANG_TIMEOUT) for device in devices])


async def _gateway(args: argparse.Namespace) -> int:
    listen = Listen(
        args.host,
        args.port,
        certfile=args.ssl_certfile,
        keyfile=args.ssl_keyfile,
        ca_certs=args.ssl_ca_certs,
        cert_reqs=args.ssl_cert_reqs,
        refresh_certs=True,
    )
    listener.tls_context(listen)
    folder = Folder.create(args.dir)
    folder.claim("gateway")
    spec = Spec([], Options(dir=args.dir, hold_timeout=args.hold_timeout), listen)
    first = not folder.gateway_record.exists()
    sidecar.announce_gateway(folder, spec)
    try:  # an engine that came first may have this port, until it sees the announcement
        sock = await listener.bind_soon(listen, 1)
    except ShadowError:
        if first:
            folder.gateway_record.unlink()
        raise
    return await _until_stopped([sidecar.gateway(spec, sock)], sock)


def main() -> NoReturn:
    args = _parser().parse_args()
    work: Coroutine[Any, Any, int] = args.run(args)
    processes.run(args.command, work)
