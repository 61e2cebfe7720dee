"""From the user's command to a worker."""

import dataclasses
import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from shadow_core.base.allocator import check_allocator
from shadow_core.base.errors import ShadowError
from shadow_core.base.peers import Peers
from shadow_core.base.peers import key as peer_key
from shadow_core.base.processes import module_command
from shadow_core.base.settings import DRAIN_TIMEOUT, KvEvents, Listen, Options, Spec, refuse
from shadow_core.in_engine import proposal
from shadow_core.in_engine.hooks import Hooks
from shadow_core.in_engine.snapshot import Snapshot
from shadow_core.monitoring import crashes
from shadow_core.protocol.control import Start


def logs_json(path: str | None) -> bool:
    """Whether this configuration for Python's logging, if there is one, writes JSON."""
    with suppress(OSError, ValueError, AttributeError, TypeError):
        formatters = json.loads(Path(path or "").read_bytes()).get("formatters", {}).values()
        return any(
            "json" in str(formatter.get("class") or formatter.get("()")).lower()
            or str(formatter.get("format")).startswith('{"')
            for formatter in formatters
        )
    return False


def check_peers(peers: Peers | None, options: Options) -> None:
    if peers is not None:
        refuse({"--shadow-join on several hosts": options.join})
        peer_key()


def become_worker(
    hooks: Hooks,
    options: Options,
    listen: Listen,
    api_key: str | None,
    admin_key: str | None = None,
    parks_early: bool = False,
    drain_timeout: float | None = None,
    snapshot: Snapshot | None = None,
    arguments: list[str] | None = None,
    kv_events: KvEvents | None = None,
    peers: Peers | None = None,
    servers: int = 1,
) -> NoReturn:
    """Replace this process, and the engine that it has imported, with a small one of ours.

    Each engine is then the user's own command, run again, or Python with `arguments`.
    """
    check_allocator()
    check_peers(peers, options)
    if warning := hooks.version_warning():
        print(f"shadow-engine: warning: {warning}", file=sys.stderr)
    if options.crash_dir:
        crashes.prepare(options.crash_dir)
    if listen.uds:
        listen = dataclasses.replace(listen, uds=os.path.abspath(listen.uds))
        if options.router and not options.advertise:
            raise ShadowError("--shadow-router with --uds needs --shadow-advertise")
    spec = Spec(
        [sys.executable, *(arguments or sys.orig_argv[1:])],
        options,
        listen,
        api_key,
        admin_key,
        parks_early,
        drain_timeout=DRAIN_TIMEOUT if drain_timeout is None else drain_timeout,
        env=(snapshot or Snapshot()).environment(),
        kv_events=kv_events,
        peers=peers,
        servers=servers,
    )
    module = "supervisor.follower" if peers and not peers.is_head else "supervisor.main"
    module = "shadow_core." + ("keeper.main" if options.join else module)
    sys.stdout.flush()
    proposal.submit_if_reloading(spec)
    os.execve(sys.executable, module_command(module), os.environ | Start(spec).environment())
