"""The `--shadow-*` options, and the description of a worker that a plugin hands to the core."""

import argparse
import dataclasses
import math
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import urlsplit

from shadow_core.base.errors import EXIT_REFUSED, ShadowError
from shadow_core.base.peers import Peers, Share

# Set in all processes of an engine. TensorRT-LLM passes on only variables with its own prefix.
IN_ENGINE_VARIABLE = "TRTLLM_SHADOW_ENGINE_MEMBER"
# Set for the command of a reload: a descriptor that leads to the supervisor.
RELOAD_VARIABLE = "SHADOW_ENGINE_RELOAD"
FIRST_EDITION = "1"
HANG_TIMEOUT = 10.0
HOLD_TIMEOUT = 180.0
DRAIN_TIMEOUT = 30.0
MAX_SECONDS = 86400
# Seconds for which a server keeps an idle connection, and for which our clients do. The server
# resets a request that comes just as it closes one.
KEEP_ALIVE, KEEP_IDLE = 5.0, 2.0


def url(text: str) -> str:
    """An HTTP address without a trailing slash. `host:port` means `http://host:port`."""
    text = text.strip().rstrip("/")
    if "@" in text:  # never echoed: it may hold a password
        raise argparse.ArgumentTypeError(
            "a URL must not hold credentials; set SHADOW_ROUTER_API_KEY instead"
        )
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or any(char in ",?#" or char.isspace() for char in text):
        raise argparse.ArgumentTypeError(f"{text!r} is not one http:// or https:// address")
    return parts.geturl()


def seconds(text: str) -> float:
    try:
        value = float(text.strip().removesuffix("s"))
    except ValueError:
        value = math.nan
    if not 0 < value <= MAX_SECONDS:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number of seconds from 0 to {MAX_SECONDS}"
        )
    return value


def _kv_mode(text: str) -> str:
    return text.strip().lower()


def _edition(text: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,64}", text := text.strip(), re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} is not 1 to 64 letters, digits, _, . and -")
    return text


def folder_name(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("the folder's name is empty")
    return os.path.abspath(os.path.expanduser(text.strip()))


def add_flags(parser: argparse.ArgumentParser, errors: Sequence[ShadowError] = ()) -> None:
    """`errors` are those of the hooks that would act on the flags, which must not be ignored."""

    # SGLang's --config takes only options whose actions derive from these two of argparse's.
    class Switch(argparse._StoreTrueAction):
        def __call__(self, _: Any, namespace: argparse.Namespace, *__: Any) -> None:
            if errors:
                raise argparse.ArgumentError(self, str(errors[0]))
            setattr(namespace, self.dest, True)

    class Extend(argparse._StoreAction):
        def __call__(self, _: Any, namespace: argparse.Namespace, values: Any, *__: Any) -> None:
            setattr(namespace, self.dest, [*(getattr(namespace, self.dest) or ()), *values])

    add = parser.add_argument_group("ShadowEngine", "A parked engine that takes over.").add_argument
    add("--shadow-engine", action=Switch, help="Keep a parked shadow of this engine.")
    add(
        "--shadow-join",
        action=Switch,
        help="Start one engine, which joins the worker in --shadow-dir.",
    )
    add(
        "--shadow-edition",
        type=_edition,
        metavar="NAME",
        help="With --shadow-join: a new name lets this engine's command differ from the other's.",
    )
    add(
        "--shadow-no-spare",
        action=Switch,
        help="Save the host memory of a third engine that waits to be the next shadow.",
    )
    add(
        "--shadow-dir",
        type=folder_name,
        metavar="DIR",
        help="The worker's lock, sockets and state. Default: a per-user folder named by the port.",
    )
    add(
        "--shadow-crash-dir",
        type=folder_name,
        metavar="DIR",
        help="Also keep crash reports here, where they outlast the worker.",
    )
    add(
        "--shadow-core-dumps",
        action=Switch,
        help="Let a crashed engine's handlers and core dump finish, while its clients wait.",
    )
    add(
        "--shadow-kv",
        type=_kv_mode,
        choices=["shared", "deferred"],
        help="shared (default): the prefix cache outlives the engine. deferred: it starts cold.",
    )
    add(
        "--shadow-router",
        type=url,
        action=Extend,
        nargs="+",
        metavar="URL",
        help="An sglang-router or vllm-router to register with. Repeatable.",
    )
    add("--shadow-advertise", type=url, metavar="URL", help="The address to give to routers.")
    add(
        "--shadow-hang-timeout",
        type=seconds,
        metavar="SECONDS",
        help=f"Replace an engine that is stuck for this long. Default: {HANG_TIMEOUT:g}, or less "
        "for a step that takes far longer than its like while a shadow is armed.",
    )
    add(
        "--shadow-hold-timeout",
        type=seconds,
        metavar="SECONDS",
        help=f"Hold a request this long while no engine serves. Default: {HOLD_TIMEOUT:g}.",
    )


@dataclass(frozen=True)
class Options:
    dir: str | None = None
    kv: str = "shared"
    join: bool = False
    router: list[str] = field(default_factory=list)
    advertise: str | None = None
    hang_timeout: float = HANG_TIMEOUT
    hold_timeout: float = HOLD_TIMEOUT
    no_spare: bool = False
    crash_dir: str | None = None
    core_dumps: bool = False
    edition: str = FIRST_EDITION
    quick_hangs: bool = True  # no hang timeout was given, so steps are judged by earlier ones

    @classmethod
    def from_flags(cls, args: argparse.Namespace) -> Self | None:
        """None where the user asked for no shadow."""
        names = (option.name for option in dataclasses.fields(cls))
        given = {name: value for name in names if (value := getattr(args, f"shadow_{name}", None))}
        if not (getattr(args, "shadow_engine", False) or "join" in given):
            if given:
                flag = next(iter(given)).replace("_", "-")
                raise ShadowError(f"--shadow-{flag} needs --shadow-engine")
            if RELOAD_VARIABLE in os.environ:  # or a stock engine would start beside the worker
                raise ShadowError("the command of a reload needs --shadow-engine")
            return None
        options = cls(**given, quick_hangs="hang_timeout" not in given)
        if options.join and not options.dir:
            raise ShadowError("--shadow-join needs --shadow-dir, the folder of the worker to join")
        if "edition" in given and not options.join:
            raise ShadowError("--shadow-edition needs --shadow-join; use `shadow-engine reload`")
        if options.advertise and not options.router:
            raise ShadowError("--shadow-advertise needs --shadow-router")
        if options.hang_timeout < 1:
            raise ShadowError("--shadow-hang-timeout must be at least 1 second")
        return options

    @classmethod
    def from_mapping(cls, values: Mapping[Any, Any], defaults: Mapping[str, str]) -> Self:
        """From a YAML mapping, whose keys are the flags' names with or without `shadow`."""
        switches = ("join", "no_spare", "core_dumps")
        kinds: dict[str, tuple[type, ...]] = dict.fromkeys(switches, (bool,))
        kinds["router"] = (str, list)
        kinds |= dict.fromkeys(("dir", "crash_dir", "kv", "advertise"), (str,))
        kinds |= dict.fromkeys(("hang_timeout", "hold_timeout"), (int, float, str))
        given: dict[str, Any] = {}
        for key, value in values.items():
            name = str(key).strip().lower().replace("-", "_").removeprefix("shadow_")
            if name not in kinds or name in given:
                problem = "repeats the key" if name in given else "has no key"
                raise ShadowError(f"shadow_engine {problem} {key!r}; it takes {', '.join(kinds)}")
            items = value if type(value) is list else [value]
            if type(value) not in kinds[name] or (name == "router" and {*map(type, items)} - {str}):
                wanted = " or ".join(kind.__name__ for kind in kinds[name])
                raise ShadowError(f"shadow_engine: {key} must be {wanted}, not {value!r}")
            given[name] = items
        switched = ["engine", *(name for name in switches if given.pop(name, [False])[0])]
        flags = [f"--shadow-{name.replace('_', '-')}" for name in switched]
        for name, items in ({key: [value] for key, value in defaults.items()} | given).items():
            flags += [f"--shadow-{name.replace('_', '-')}={item}" for item in items]
        parser = argparse.ArgumentParser(exit_on_error=False)
        add_flags(parser)
        try:
            options = cls.from_flags(parser.parse_args(flags))
        except argparse.ArgumentError as error:
            key = str(error.argument_name).removeprefix("--shadow-").replace("-", "_")
            raise ShadowError(f"shadow_engine: {key}: {error.message}") from None
        assert options is not None
        return options


@dataclass(frozen=True)
class Listen:
    """The worker's public address."""

    host: str = ""
    port: int = 8000
    uds: str | None = None
    certfile: str | None = None
    keyfile: str | None = None
    key_password: str | None = None
    ca_certs: str | None = None
    cert_reqs: int = 0
    ciphers: str | None = None
    refresh_certs: bool = False
    root_path: str = ""  # a prefix under which the engine has its routes too
    keep_alive: float = KEEP_ALIVE  # seconds for which an idle connection stays open
    max_header_bytes: int | None = None
    json_logs: bool = False

    def without_secrets(self) -> Self:
        return dataclasses.replace(self, key_password=None)

    def url(self, any_host: str = "0.0.0.0") -> str:
        """The address as a URL, with `any_host` standing in for 'all interfaces'."""
        if self.uds:
            return f"unix:{self.uds}"
        host = any_host if self.host in ("", "0.0.0.0", "::") else self.host
        host = f"[{host}]" if ":" in host else host
        return f"{'https' if self.certfile else 'http'}://{host}:{self.port}"


@dataclass(frozen=True)
class KvEvents:
    """Where and how the worker publishes what its cache holds."""

    endpoints: list[tuple[str, str | None]]  # for each replica: to publish, and to replay
    topic: str
    high_water_mark: int
    replayed_batches: int
    cleared: Any  # the engine's event for an empty cache
    binds: bool = True  # the publishing socket; otherwise it connects
    replays_topic: bool = True


@dataclass(frozen=True)
class Spec:
    """All that the core needs to run an engine that it knows nothing about."""

    command: list[str]
    options: Options
    listen: Listen
    api_key: str | None = None
    admin_key: str | None = None  # for requests that change state, where it differs
    parks_early: bool = False  # before it has KV memory, graphs or an HTTP server
    drain_timeout: float = DRAIN_TIMEOUT
    env: dict[str, str] = field(default_factory=dict)  # for every engine
    kv_events: KvEvents | None = None
    peers: Peers | None = None
    servers: int = 1  # an engine's HTTP processes

    def publishing_replicas(self) -> list[int]:
        """Those whose KV events come from this host, since it has their first rank."""
        count = len(self.kv_events.endpoints) if self.kv_events else 0
        share = self.peers.share if self.peers else Share(0, 1, 1)
        return [n for n in range(count) if n * share.total // count in share.places]


def in_use(args: argparse.Namespace, switches: str, counts: str) -> dict[str, Any]:
    """For `refuse`: which of these options are set, and which of these counts are above 1."""
    given = vars(args)
    found = {name: given.get(name) for name in switches.split()}
    found |= {f"{name} above 1": (given.get(name) or 1) > 1 for name in counts.split()}
    return {"--" + name.replace("_", "-"): used for name, used in found.items()}


def refuse(unsupported: Mapping[str, Any]) -> None:
    """Stop the start if any of these settings, keyed by the name that users know, is in use."""
    if names := [name for name, used in unsupported.items() if used]:
        raise ShadowError(f"{', '.join(names)} cannot be used with a shadow engine")


@contextmanager
def refusals() -> Iterator[None]:
    """End the user's command with one message. Engines swallow exceptions, but not an exit."""
    try:
        yield
    except ShadowError as error:
        print(f"shadow-engine: error: {error}", file=sys.stderr)
        raise SystemExit(EXIT_REFUSED) from None
