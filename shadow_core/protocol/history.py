"""What has happened to a worker. Keepers tell their watchers, and save it for later keepers."""

import secrets
import time
from typing import Literal

from msgspec import Struct, field

from shadow_core.protocol.editions import Lineage
from shadow_core.protocol.engine import Change, ProbeAnswer
from shadow_core.protocol.records import Record

RECENT = 20

Cause = Literal["killed", "error", "hang", "switchover", "stopped"]


class Ending(Struct, frozen=True):
    cause: Cause
    reason: str
    suspect: bool = False  # the KV cache may be damaged
    transient: bool = True  # another start may well succeed
    at: float = field(default_factory=time.monotonic)
    crashed: bool = False  # by a signal that its own code raised, such as SIGSEGV
    is_quiet: bool = False  # its device had stopped writing when it ended
    halted: bool = False  # it hung because someone stopped a process, as with SIGSTOP

    @property
    def planned(self) -> bool:
        return self.cause in ("switchover", "stopped")

    @property
    def from_within(self) -> bool:
        """Whether the engine's own work may have ended it."""
        return self.crashed or (self.cause in ("error", "hang") and not self.halted)


class Term(Record):
    """An engine's time as the active one. It is made known before the engine touches anything."""

    engine: str
    since: float | None = None  # None until it has the lock
    took_over: bool = False
    settled: bool = False  # nothing is left of the engines before it
    url: str | None = None  # what it told routers
    ending: Ending | None = None
    lineage: Lineage | None = None  # from when it parks
    id: str = field(default_factory=lambda: secrets.token_hex(8))  # unlike its name, never reused


class FailedStart(Record):
    reason: str
    transient: bool
    hangs: int  # how many starts in a row have hung


class Outcomes(Struct):
    """What became of the requests that were in flight at a failover."""

    continued: int = 0
    resent: int = 0
    failed: int = 0
    suspected: int = 0  # of causing it, and so held back


class Failover(Struct):
    time: float
    monotonic: float
    source: str = field(name="from")
    to: str
    cause: Cause
    reason: str
    cache: Literal["kept", "cold"]
    cached_tokens: int
    phases_ms: dict[str, float]
    requests: Outcomes | None = None  # the gateway adds them a second later

    def phases_since(self, death: float) -> dict[str, float]:
        """In milliseconds, for whoever knows that moment on the monotonic clock."""
        return {"noticed": 1000 * (self.monotonic - death)} | self.phases_ms


class History(Record):
    """Only the active engine's keeper changes it, and the highest revision is the true one."""

    revision: int = 0  # above 0 once an engine has served
    causes: dict[Cause, int] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    kept: int = 0
    dropped_blocks: int = 0  # of kept caches, that failed their check
    recent: list[Failover] = field(default_factory=list)
    family: str = ""  # of the engines that the rest belong to
    choices: dict[str, str] = field(default_factory=dict)
    changes: dict[str, Change] = field(default_factory=dict)
    first_answer: ProbeAnswer | None = None  # of engines that are checked after they park

    def add(self, failover: Failover) -> None:
        self.causes[failover.cause] = self.causes.get(failover.cause, 0) + 1
        for phase, milliseconds in failover.phases_ms.items():
            self.seconds[phase] = self.seconds.get(phase, 0) + milliseconds / 1000
        self.kept += failover.cache == "kept"
        self.recent = [*self.recent, failover][-RECENT:]
