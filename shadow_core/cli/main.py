"""The commands and their arguments."""

import argparse
import importlib.metadata
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

from shadow_core.base import processes, settings
from shadow_core.base.settings import HOLD_TIMEOUT
from shadow_core.cli import crashes, doctor, drill, dynamo, reload, sidecars, status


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
    add = command("gms", sidecars.gms, "Hold the pages of a joined worker.", needs_dir=True)
    add(
        "--device",
        action="append",
        help="A GPU's UUID, or 'host'. Repeatable. Default: every visible GPU, or else the host.",
    )
    add = command(
        "gateway", sidecars.gateway, "Serve a joined worker's public port.", needs_dir=True
    )
    add("--port", type=int, required=True)
    add("--host", default="", help="Default: all interfaces.")
    add("--hold-timeout", type=settings.seconds, default=HOLD_TIMEOUT, metavar="SECONDS")
    for name in ("certfile", "keyfile", "ca-certs"):
        add(f"--ssl-{name}", metavar="FILE")
    add("--ssl-cert-reqs", type=int, default=0, choices=[0, 1, 2])
    command("relay", sidecars.relay, "Publish a joined worker's KV events.", needs_dir=True)
    add = command("dynamo", dynamo.run, "Register a worker with NVIDIA Dynamo and forward to it.")
    add("--url", type=settings.url, required=True, help="The worker's address.")
    add("--endpoint", default="dynamo.backend.generate", metavar="NAMESPACE.COMPONENT.ENDPOINT")
    return parser


def main() -> NoReturn:
    args = _parser().parse_args()
    work: Coroutine[Any, Any, int] = args.run(args)
    processes.run(args.command, work)
