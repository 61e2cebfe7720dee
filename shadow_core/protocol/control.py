"""Between the supervisor, the keepers, the gateway and the `shadow-engine` command."""

import os
from typing import Literal

from msgspec import Struct, field

from shadow_core.base.settings import FIRST_EDITION, KvEvents, Listen, Spec
from shadow_core.protocol import records
from shadow_core.protocol.history import History, Outcomes, Term
from shadow_core.protocol.hosts import Part
from shadow_core.protocol.records import R, Record, Request

Role = Literal["starting", "shadow", "active"]
_START_VARIABLE = "SHADOW_ENGINE_SPEC"


class Start(Record):
    """What a supervisor, keeper or gateway is started with."""

    spec: Spec

    def environment(self) -> dict[str, str]:
        return {_START_VARIABLE: records.encode(self).decode()}

    @classmethod
    def take_from_environment(cls) -> Spec:
        return records.decode(os.environ.pop(_START_VARIABLE), cls).spec


class GatewayAddress(Record):
    """In the worker's folder, so that engines open no port of their own."""

    listen: Listen


class Leaving(Struct, frozen=True):
    """The active engine means to end, and waits for each gateway to say `Released`."""

    serial: int
    how: Literal["handover", "finish", "drain"]  # to finish is to hand over with nothing open


class State(Record):
    """A keeper sends it to its watchers at each change, and `History` likewise."""

    id: str
    role: Role
    phase: str
    pid: int
    started: float
    kv: str
    memory: dict[str, int]
    devices: list[str]
    parked: bool  # it has passed its checks, so its processes are those that it will keep
    listen: Listen  # as its command line has it
    drain_timeout: float
    term: Term
    leaving: Leaving | None = None
    ended: bool = False
    edition: str = FIRST_EDITION
    is_spare: bool = False  # it may not use its devices until the shadow is promoted or dies
    needs_devices: bool = False  # on any host: its ranks have accepted its settings
    servers: int = 1
    kv_events: KvEvents | None = None

    @property
    def is_draining(self) -> bool:
        return self.leaving is not None and self.leaving.how == "drain"


class Watch(Record):
    """The first record of a connection that stays open."""

    is_gateway: bool = False
    address: Listen | None = None  # of the worker's gateway, as against one engine's own


class FromWatcher(Record):
    pass


class Released(FromWatcher):
    """This gateway has no more need of the engine."""

    serial: int


class Withdraw(FromWatcher):
    """The worker is stopping: leave the routers, and do not register again."""


class Dismiss(FromWatcher):
    """End the engine to make room for another, unless it has been elected."""


class Evict(FromWatcher):
    """To a deputy, from that of the engine which has been elected: if you serve, end."""


class Carried(FromWatcher):
    """For the record of the failover to this keeper's engine."""

    requests: Outcomes
    suspects: list[str]  # the newest few, as the log names them
    failures: list[str]


class KeeperDied(FromWatcher):
    """Only a keeper's parent learns what killed it."""

    engine: str
    reason: str


class Join(Record):
    """The first record of an engine's process. Carries its tether and its heartbeat."""

    pid: int


class KeeperRequest(Request[R]):
    pass


class EngineStatus(Struct):
    state: State
    history: History
    pids: list[int]
    device_pids: list[int]
    container: int
    parts: list[Part] = []


class GetEngineStatus(KeeperRequest[EngineStatus]):
    pass


class GetApiKey(KeeperRequest[str | None]):
    pass


class Witness(KeeperRequest[None]):
    """The reply carries a pidfd and a heartbeat for each process of a parked engine."""


class Kill(KeeperRequest[float]):
    """Signal the process that drives the device. Returns the moment, on the monotonic clock."""

    signal: Literal["SIGKILL", "SIGSEGV", "SIGSTOP"] = "SIGKILL"


class Switchover(KeeperRequest[None]):
    timeout: float  # for responses that cannot be continued
    force: bool  # cut those that are left, instead of refusing


class Suspects(Struct):
    """Requests that may have killed an engine, since the gateway started."""

    suspected: int = 0
    waiting: int = 0
    wait_seconds: float = 0  # of the waits that have ended
    longest_wait_seconds: float = 0
    refused_bodies: int = 0


class GatewayRequest(Request[R]):
    pass


class GatewayStatus(Struct):
    pid: int
    listen: Listen
    draining: bool
    suspects: Suspects = field(default_factory=Suspects)
    caught_up: str | None = None  # the shadow, once it has replayed the answers that it found open


class GetGatewayStatus(GatewayRequest[GatewayStatus]):
    pass


class Forget(GatewayRequest[int]):
    """Forget the bodies that are refused or suspected. Returns how many there were."""


class SupervisorStatus(Struct):
    pid: int
    failed_starts: int
    retry_in: float
    last_error: str | None
    reloading: bool


class GetSupervisorStatus(Request[SupervisorStatus]):
    pass
