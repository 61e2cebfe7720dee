import argparse
import dataclasses
import json
import os
from pathlib import Path

from shadow_core.base import settings
from shadow_core.base.peers import Peers, Share
from shadow_core.in_engine import launch, snapshot
from shadow_core.in_engine.hooks import Hooks
from tests.standin import model

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="standin")
parser.add_argument("--key", type=int, default=model.KEY, help="its checkpoint")
parser.add_argument("--engine", default="1", help="its version")
parser.add_argument("--place", type=int, default=0, help="of the key in its weights")
parser.add_argument("--packing", type=int, default=0, help="of the key, which no layout shows")
parser.add_argument("--kv-dtype", default="auto")
parser.add_argument("--kv-bytes", type=int)
parser.add_argument("--share", type=float, default=0.9, help="of memory, without --kv-bytes")
parser.add_argument("--config", help="a JSON file of options")
parser.add_argument("--host", default="127.0.0.1")
parser.add_argument("--port", type=int, default=0)
parser.add_argument("--step", type=float, default=0.004, help="seconds for each token")
parser.add_argument("--quirks", default="/nonexistent")
parser.add_argument("--hook", action="append", default=[], help="one more function to hook")
parser.add_argument("--resume-fails-with", choices=["status", "event", "restart"])
parser.add_argument("--root-path", default="")
parser.add_argument("--keep-alive", type=float, default=5)
parser.add_argument("--shutdown-timeout", type=float)
parser.add_argument("--json-logs", action="store_true")
parser.add_argument("--shared-memory", action="store_true", help="make files in /dev/shm")
parser.add_argument("--nnodes", type=int, default=1)
parser.add_argument("--node-rank", type=int, default=0)
parser.add_argument("--master-port", type=int)
parser.add_argument("--kv-events-config", help="an endpoint, though it makes no events")
parser.add_argument("--cuda", action="store_true")
parser.add_argument("--pointers", action="store_true", help="the loader notes GPU addresses")
for name in ("uds", "api-key", "ssl-certfile", "ssl-keyfile"):
    parser.add_argument(f"--{name}")
settings.add_flags(parser)
args = parser.parse_args()

if settings.IN_ENGINE_VARIABLE in os.environ:
    from tests.standin import rank, server

    if args.config:
        vars(args).update(json.loads(Path(snapshot.copy_of(args.config)).read_text()))
    (rank if args.node_rank else server).main(vars(args))
else:
    with settings.refusals():
        listen = settings.Listen(
            args.host, args.port, args.uds, args.ssl_certfile, args.ssl_keyfile
        )
        served = {name: getattr(args, name) for name in ("root_path", "keep_alive", "json_logs")}
        listen = dataclasses.replace(listen, **served)
        options = settings.Options.from_flags(args)
        hooks = Hooks("shadow-engine", [], [])
        hooks.checked = [hooks.version]
        (files := snapshot.Snapshot()).keep(args.config)
        peers = None
        if args.nnodes > 1:
            share = Share(args.node_rank, 1, args.nnodes)
            peers = Peers("127.0.0.1", args.master_port, share, not args.node_rank, ("/health",))
        events = args.kv_events_config and settings.KvEvents(
            [(args.kv_events_config, None)], "", 10, 10, {"type": "AllBlocksCleared"}
        )
        launch.become_worker(
            hooks,
            options,
            listen,
            args.api_key,
            drain_timeout=args.shutdown_timeout,
            snapshot=files,
            kv_events=events,
            peers=peers,
        )
