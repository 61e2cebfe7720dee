"""One request's record of what the engine has produced, as plugins write and read it."""

import asyncio
import hashlib
import itertools
import re
from array import array
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

from shadow_core.in_engine.streams import marks, prose
from shadow_core.in_engine.streams.ids import Ids
from shadow_core.in_engine.streams.past import Past
from shadow_core.in_engine.streams.readmission import Readmission
from shadow_core.in_engine.streams.routes import Answers
from shadow_core.protocol.notes import ERROR_EVENTS, Note, Pins, PromptTokens, Steps, encode
from shadow_core.protocol.notes import Step as Step

T = TypeVar("T")

NOTE_INTERVAL = 0.2  # for responses that are not streamed

current: ContextVar["Transcript | None"] = ContextVar("transcript", default=None)


class CannotContinue(ValueError):
    """Engines pass a ValueError on to the client. A template with today's date can cause this."""

    def __init__(self, what: str = "the prompt is no longer rendered") -> None:
        super().__init__(f"{what} as it was before the engine died")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def _as_note(call: int, steps: list[Step]) -> Note:
    if call == 0 and all(len(step) == 2 and step["index"] == 0 for step in steps):
        tokens: list[int] = [token for step in steps for token in step["tokens"]]
        return tokens[0] if len(tokens) == 1 else tokens
    return Steps(call, steps)


class Transcript:
    """A *call* is one generator of engine outputs; a request may make several."""

    def __init__(
        self,
        scope: dict[str, Any],
        answers: Answers,
        notes: bytes,
        readmission: Readmission,
        standby: bool = False,
    ) -> None:
        self.scope, self._readmission = scope, readmission
        self.stateful, self._counter = answers.stateful, answers.counter
        self._clock = answers.clock and re.compile(rb'"%b": ?[\d.]+' % answers.clock.encode())
        self.send: Callable[[bytes], Awaitable[None]] | None = None  # set once a stream has begun
        self.unstreamed = False  # a missing `send` does not show it: a stream may begin late
        self.continues = bool(notes)  # an earlier engine has begun the answer
        self.is_standby = standby  # and is still giving it, so that more notes may come
        self.on_waiting: Callable[[], None] = lambda: None
        self.on_caught_up: Callable[[], None] = lambda: None
        self._abandoned = False
        self.past = Past()
        self.past.add(notes)
        self._watchers: list[Callable[[], None]] = []
        self._pins = self.past.pins
        self._resumed = self._pins is not None  # the client has had events
        time = self._pins.time if self._pins else None
        self.created_at = int(float(time.partition(":")[2])) if time else None  # as first sent
        self.ids = Ids(self._pins.seed if self._pins else None)
        self._calls = itertools.count()
        self._one_at_a_time = asyncio.Lock()
        self._muted = self._resumed
        self._events: list[bytes] = []
        self._notes: list[bytes] = []
        self._lost = False
        self._prose = prose.Runs(self.continues)
        if notes and not standby:
            readmission.arrive()

    def new_call(self) -> int:
        return next(self._calls)

    def follow(self, notes: bytes, promoted: bool) -> None:
        self.past.add(notes)
        watchers = self._watchers
        if promoted:
            self.is_standby, self._watchers = False, []
            self._readmission.arrive()
        for watcher in watchers:
            watcher()

    def abandon(self) -> None:
        """The standby is no longer wanted."""
        self._abandoned, watchers, self._watchers = True, self._watchers, []
        for watcher in watchers:
            watcher()

    async def wait(self, news: asyncio.Event) -> None:
        """For an event that a watcher sets. It ends a standby that is no longer wanted."""
        if not self._abandoned:
            self.on_caught_up()
            await news.wait()
            news.clear()
        if self._abandoned:
            raise asyncio.CancelledError

    def watch(self, callback: Callable[[], None]) -> None:
        """Call back whenever a standby has more of a past, and last when it is promoted."""
        if self.is_standby:
            self._watchers.append(callback)
            self.on_waiting()

    async def replay(self, call: int, merge: bool) -> AsyncIterator[list[Step]]:
        """All of `past.take`. It ends when this engine is to go on with the answer."""
        news, more = asyncio.Event(), True
        self.watch(news.set)
        while more:
            more = self.is_standby
            for steps in self.past.take(call, merge):
                yield steps
            if more:
                await self.wait(news)

    def recall(self, prompt: str) -> list[int] | None:
        """A prompt's tokens, if an earlier engine noted them. Tokenising is most of a resend."""
        tokens = self.past.prompts and self.past.prompts.get(_digest(prompt))
        return array("I", tokens).tolist() if tokens else None

    def remember(self, prompt: str, tokens: Sequence[int]) -> None:
        self._notes.append(encode(PromptTokens(_digest(prompt), array("I", tokens).tobytes())))

    def record(self, call: int, steps: list[Step]) -> None:
        """Note progress that the client has not seen, on a request that is not streamed."""
        self.unstreamed = True
        self._note(call, steps)

    def _note(self, call: int, steps: list[Step]) -> None:
        if not self._lost:
            self._notes.append(encode(_as_note(call, steps)))

    def _check_replay(self, call: int) -> None:
        if call == 0 and self._prose.replayed < self.past.prose_runs:
            raise CannotContinue("the answer is no longer parsed")

    def lose(self) -> None:
        """The engine produced something that no note can rebuild."""
        self._lost = True

    async def relay(
        self,
        call: int,
        outputs: AsyncGenerator[tuple[T, list[Step] | None], None],
        parsed: bool,
        text_of: Callable[[T], str] | None = None,
    ) -> AsyncGenerator[T, None]:
        """Pass a streamed call's outputs to the engine's own formatting code.

        An output comes with its steps, or with None if it is replayed. Only one is out at a time,
        so when the next is asked for, the events in hand are that one's and no other's.
        A `parsed` stream never waits, since that would change where its outputs are cut. It is
        replayed faster given `text_of`, which is called once for each output's new text.
        """
        text_of = text_of if parsed else None
        try:
            if self.stateful and self._events:  # it has opened the response, before any token
                await self.flush()
            async for output, steps in outputs:
                if steps is not None:
                    self._check_replay(call)
                text = text_of(output) if text_of else ""
                async with self._one_at_a_time:
                    self._muted = steps is None
                    self._prose.begin(text)
                    try:
                        yield output
                    finally:
                        self._muted = False
                    if steps is None:
                        self._prose.end_replayed()
                    else:
                        if text_of and (edge := self._prose.end_live(call, steps)):
                            self._notes.append(encode(edge))
                        self._note(call, steps)
                        await self.flush()
                if steps is None:
                    await asyncio.sleep(0)  # a long replay must not hold up other requests
                elif self._resumed and not parsed:
                    await self._readmission.give_way()
            self._check_replay(call)
        except Exception:
            self._muted = False  # the client must hear how it ended
            raise
        finally:
            await outputs.aclose()

    def add_event(self, event: bytes) -> None:
        self._prose.hear(event)
        if self._muted and not event.startswith(ERROR_EVENTS):
            return
        time = self._pins.time if self._resumed and self._pins else None
        if time and self._clock and (found := self._clock.search(event)):
            event = event[: found.start()] + time.encode() + event[found.end() :]
        if self._counter and self.past.events_saved:
            event = prose.renumbered(event, self._counter, self.past.events_saved)
        self._events.append(event)

    def take_marked(self, last: bool = False) -> bytes:
        """The events in hand, followed by the mark that lets the gateway forward them."""
        events, notes = b"".join(self._events), self._notes
        self._events, self._notes = [], []
        if events and self._pins is None:
            found = self._clock.search(events) if self._clock else None
            self._pins = Pins(self.ids.seed, found[0].decode() if found else None)
            notes.insert(0, encode(self._pins))
        noted = marks.LOST if self._lost else b",".join(notes)
        return events + marks.mark(marks.END * last + noted) if noted or last else b""

    async def flush(self) -> None:
        # A stream's terminator waits for the end mark, or the next engine would send another.
        done = self._events and self._events[-1].endswith(b"data: [DONE]\n\n")
        if self.send is not None and not done:
            await self.send(self.take_marked())
