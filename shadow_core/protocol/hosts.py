"""Between the hosts of one worker. Every connection is a follower's, to the head's supervisor.

On a follower, each engine's processes have a *deputy* of that engine's keeper.
"""

from typing import Any

from msgspec import Struct

from shadow_core.base.peers import Share
from shadow_core.protocol.engine import EngineSettings, Order
from shadow_core.protocol.gms import GmsStatus
from shadow_core.protocol.history import Ending
from shadow_core.protocol.records import Record, Request


class Enlist(Record):
    """The first record of a follower's supervisor."""

    share: Share
    life: str  # new at each of its starts, which begin with no pages


class Roll(Record):
    """The head's answer, and again at each change."""

    epoch: str  # when it changes, every host gives up its engines and pages
    engines: list[str]
    is_stopping: bool


class Rejection(Record):
    reason: str
    is_final: bool


class Holding(Record):
    services: list[GmsStatus]


class HostStatus(Struct):
    host: int
    address: str
    connected: bool
    gms: list[GmsStatus]


class GetHosts(Request[list[HostStatus]]):
    """To a supervisor: the followers that it knows of."""


class GetOverview(Request[dict[str, Any] | None]):
    """What `status --json` prints on the head. A follower gives None if it cannot ask."""


class Attend(Record):
    """A deputy's first record. From then on the supervisor passes all to and from the keeper."""

    epoch: str
    engine: str
    share: Share


class ToDeputy(Record):
    pass


class FromDeputy(Record):
    pass


class Welcome(ToDeputy):
    settings: EngineSettings


class Down(ToDeputy):
    pid: int  # or 0 for the deputy itself
    record: str


class End(ToDeputy):
    reason: str


class Up(FromDeputy):
    pid: int
    record: str


class Ended(FromDeputy):
    ending: Ending


class Usage(Struct, frozen=True):
    seconds: float = 0
    data: int = 0  # bytes written or fetched from disk, and bytes in memory
    runnable: bool = False


class Pulse(FromDeputy):
    """What the keeper's watchdog needs, several times a second."""

    at: float  # on the follower's clock, as the heartbeats are
    heartbeats: dict[str, list[float]]  # by process id
    usage: Usage
    stopped: list[int]


class Load(Struct, frozen=True):
    """Seconds that ranks have run and have waited for a core, and that their children have run."""

    ran: float
    waited: float
    helped: float
    on_disk: bool  # one is waiting for it


class Part(Struct):
    """An engine's processes on one follower."""

    host: int
    pid: int
    pids: list[int]
    device_pids: list[int]


class GetLoad(Order[Load]):
    pass


class GetPart(Order[Part]):
    pass


class Parked(Order[None]):
    pass


class PassNear(Order[bool]):
    """End any engine that serves, and pass the near fence. Whether one of them had a fault."""


class PassFar(Order[None]):
    pass


class Settled(Order[None]):
    """Nothing is left of the earlier engines, so the next may start."""
