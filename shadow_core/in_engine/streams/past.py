"""What earlier engines noted of one request, as the engine that continues it reads that."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Literal

from shadow_core.protocol.notes import Note, Pins, PromptTokens, Prose, Step, Steps, decode


class Past:
    def __init__(self) -> None:
        self.pins: Pins | None = None
        self.prompts: dict[str, bytes] = {}  # tokens, by the digest of their text
        self.prose_runs = 0  # that `take` has given, each as one output
        self.events_saved = 0  # by that
        self._unread: dict[int, list[Note]] = defaultdict(list)  # by call
        self._is_prose = False

    def add(self, notes: bytes) -> None:
        for note in decode(notes):
            if type(note) is Pins:
                self.pins = self.pins or note
            elif type(note) is PromptTokens:
                self.prompts[note.digest] = note.tokens
            else:
                self._unread[note.call if type(note) is Steps else 0].append(note)

    def take(self, call: int, merge: bool) -> list[list[Step]]:
        """The steps behind each output that earlier engines gave for this call, each given once.

        A run of prose is one output. `merge` joins all plain outputs too, which is exact unless
        something that reads them, a tool-call parser say, depends on where they are cut.
        """

        def kind_of(note: Note) -> Literal["edge", "prose", "plain", "apart"]:
            if type(note) is Prose:
                self._is_prose = note.follows
                return "edge"
            if self._is_prose and call == 0:
                return "prose"
            return "plain" if merge and type(note) is not Steps else "apart"

        outputs: list[list[Step]] = []
        for kind, notes in itertools.groupby(self._unread.pop(call, ()), kind_of):
            if kind == "apart":
                outputs += (_steps([note]) for note in notes)
            elif kind != "edge":
                outputs.append(_steps(run := list(notes)))
                if kind == "prose":
                    self.prose_runs += 1
                    self.events_saved += len(run) - 1
        return outputs


def _steps(notes: Iterable[Any]) -> list[Step]:
    steps: list[Step] = []
    for kind, run in itertools.groupby(notes, lambda note: type(note) is Steps):
        if kind:
            steps += (step for note in run for step in note.steps)
        else:
            lists = ([note] if type(note) is int else note for note in run)
            steps.append({"index": 0, "tokens": list(itertools.chain.from_iterable(lists))})
    return steps
