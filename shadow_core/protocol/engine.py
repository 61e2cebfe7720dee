"""Between a keeper and the processes of its engine."""

from typing import Any

from msgspec import Struct

from shadow_core.protocol.records import R, Record, Request

WAKE_DEADLINE = 60.0  # for the orders of a takeover


class EngineSettings(Record):
    """In the environment of every process of an engine."""

    dir: str
    engine: str
    kv: str
    cautious: bool  # the last start failed, so take no shortcut
    core_dumps: bool = False
    first_port: int = 0  # with several hosts: of those on the head where this engine's ranks meet


class KeptFiles(Record):
    """Likewise: how the user's command stood at the worker's start."""

    files: dict[str, str]  # where each file that it names can be read as it was then
    options: list[str]  # those that name one of these files
    pinned: dict[str, str]  # options that every engine is given


class Identity(Record):
    """In an engine's folder: all that says which server it is, by names that operators know."""

    parts: dict[str, Any]


class Event(Record):
    """From an engine's process. It is not answered."""


class Offer(Event):
    orders: list[str]  # those that this process takes, by `records.op`


class Progress(Event):
    phase: str
    waiting: bool = False  # for another process, so that standing still is no hang


class Dropped(Event):
    blocks: int  # of the kept cache, that failed their check


class Chose(Event):
    """The engine has made a choice that it will keep to, and so must its successors."""

    name: str
    choice: str


class Fail(Event):
    reason: str
    suspect: bool  # the KV cache may be damaged
    is_quiet: bool = False  # the process's device will write no more
    transient: bool = False  # another start may well succeed
    raised: bool = False  # the reason is an exception, not a message of ours


class EngineRequest(Request[R]):
    """From an engine's process, which waits for the keeper's answer."""


class TakeTurn(EngineRequest[None]):
    """Answered once no other engine is starting."""

    device: str


class Change(Struct):
    """A request that changed the engine's state, and that its successor must be given too."""

    route: str
    body: str


class SaveChange(EngineRequest[None]):
    name: str  # of the thing that was made or removed, an adapter say
    change: Change | None


class Order(Request[R]):
    """From the keeper, to each process that has offered to take it."""


class Audit(Order[dict[str, str | None]]):
    """What is wrong with each hook in this process."""


class Whereabouts(Struct):
    """Of the thread that runs the engine in one process."""

    is_compiling: bool  # or loading, or whatever else is slow only the first time
    place: int  # the same for as long as it stays at one instruction of one call
    stack: str


class Explain(Order[Whereabouts]):
    """To each process of an engine that is late."""


class ProbeAnswer(Struct):
    """An engine's answers to the fixed prompts, in the first form that its model offers."""

    logprobs: list[dict[str, float]] = []
    texts: list[str] = []
    vectors: list[list[float]] = []


class RankDescription(Struct):
    rank: int
    device: str
    fingerprint: dict[str, Any]
    generation: str
    shared: bool  # whether its KV cache can outlive it
    probe: ProbeAnswer | None  # the first engine's
    takes_images: bool
    replica: int = 0  # with data parallelism
    has_experts: bool = False


class Describe(Order[RankDescription]):
    pass


class Seal(Order[None]):
    """To the first engine, while it is halted: make read-only what running the model left alone."""


class Trim(Order[None]):
    """Give back the GPU memory that torch has cached."""


class ChecksDone(Order[None]):
    """The keeper has sent its last request of its own."""


class Halt(Order[bool]):
    """Stop scheduling and forget the cache. False if there is still work in hand."""

    lineage: str  # the same for all engines that share one set of pages


class ParkMemory(Order[dict[str, int]]):
    """Publish or map the shared pages. Returns the bytes held, by kind."""

    probe: ProbeAnswer | None


class OpenJournal(Order[None]):
    device: str
    fingerprint: dict[str, Any]


class Connect(Order[None]):
    """The KV pages are real, so a connector to other engines or to a store may have them."""


class Inherit(Order[None]):
    choices: dict[str, str]  # of earlier engines


class Resume(Order[int | None]):
    """Serve on the kept cache. Returns its tokens, or None if the journal is lost."""

    after_fault: bool  # the dead engine may have written anywhere, and has stopped


class Discard(Order[None]):
    """Forget the cache, before its pages are wiped."""


class Wipe(Order[None]):
    """Make the KV pages real and zero."""


class Restart(Order[None]):
    """Serve on an empty cache."""


class Release(Order[None]):
    """The dead engine is gone, so the KV memory that it had in hand is safe to use."""


class OpenHostTier(Order[None]):
    """Earlier engines are gone, so the host memory that they offloaded to is safe to use."""

    after_fault: bool


class OpenToPeers(Order[None]):
    """Earlier engines are gone, so those of other workers may be told of this one."""

    took_over: bool


class Unpark(Order[None]):
    """For an engine that parked in the middle of its start: finish it."""


class Serve(Order[None]):
    """To the HTTP server: the requests from now on are clients'."""
