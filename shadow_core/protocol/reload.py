"""Between `shadow-engine reload`, the supervisor and the new command."""

from typing import Literal

from msgspec import Struct, field

from shadow_core.base.settings import Spec
from shadow_core.protocol.records import Record, Request

Stage = Literal["reading", "importing", "starting", "handing_over", "arming", "restoring"]


class Launch(Struct):
    """How a user's command is run."""

    command: list[str]
    cwd: str | None = None
    env: dict[str, str] = {}  # on top of the supervisor's


class Reload(Record):
    """The first record of a connection. Closing it before the handover calls the reload off."""

    launch: Launch | None  # None for the worker's present command
    timeout: float  # for responses that the new engine cannot continue
    force: bool


class ReloadNews(Record):
    pass


class Step(ReloadNews):
    stage: Stage
    text: str
    armed: bool


class Reloaded(ReloadNews):
    """The last record, whether it went well or not."""

    error: str | None = None
    stage: Stage = "reading"  # the last that it reached
    armed: bool | None = None  # None where the worker could not be asked
    source: str | None = field(name="from", default=None)
    to: str | None = None  # None unless the new command has taken over
    weights: Literal["shared", "new"] | None = None
    cache: Literal["kept", "cold"] | None = None
    answers: Literal["continued", "finished"] | None = None


class HoldFile(Request[str]):
    """From the new command, with a file of its snapshot. Returns where engines can read that."""


class Propose(Record):
    """From the new command, once it has read its options. It then exits."""

    spec: Spec
