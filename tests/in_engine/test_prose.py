"""A parsed stream is replayed in runs of prose, and still joins up to the unbroken one."""

import asyncio
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shadow_core.in_engine.streams import marks, prose
from shadow_core.in_engine.streams.readmission import Readmission
from shadow_core.in_engine.streams.routes import USUAL
from shadow_core.in_engine.streams.transcript import CannotContinue, Transcript

WORDS = ["a", 'é"\n', "", "|", "<", ">", "\\", " <", "x>", " [", "x]", " ◁", "x▷"]
MARKERS = re.compile(r"<x>|\[x]|◁x▷")


class Parser:
    """`|` ends the reasoning, as does a marker that comes in one output.

    Between `<` and `>` is a call, which it numbers by its pieces.
    """

    def __init__(self, record, longest=None):
        self.record, self.longest = record, longest
        self.kind, self.pieces, self.events, self.outputs = "reasoning_text", None, 0, 0

    def say(self, kind, text):
        data = {"delta": text, "of": {"sequence_number": 0}, "sequence_number": self.events}
        self.events += 1
        data = json.dumps(data, ensure_ascii=False)
        self.record.add_event(f"event: response.{kind}.delta\ndata: {data}\n\n".encode())

    def take(self, text):
        self.outputs += 1
        if text == "|" or MARKERS.search(text):
            self.kind = "output_text"
        elif text == "<":
            self.pieces = 0
        elif text == ">":
            self.say("function_call_arguments", f"{self.pieces} pieces")
            self.pieces = None
        elif self.pieces is not None:
            self.pieces += 1
            self.say("function_call_arguments", text)
        elif text:
            self.say(self.kind, text[: self.longest])


async def engine(tokens, notes, longest=None):
    """Each batch of events that it sends, with its notes, and how many outputs it parsed."""
    record = Transcript({}, USUAL["/v1/responses"], b",".join(notes), Readmission())
    parser, sent = Parser(record, longest), []

    async def send(data):
        events, notes, _ = marks.split(data)
        sent.append((events, notes))

    async def outputs():
        done = 0
        for steps in record.past.take(0, merge=False):
            replayed = [token for step in steps for token in step["tokens"]]
            done += len(replayed)
            yield "".join(WORDS[token] for token in replayed), None
        for token in tokens[done:]:
            yield WORDS[token], [{"index": 0, "tokens": [token]}]

    record.send = send
    async for text in record.relay(0, outputs(), True, str):
        parser.take(text)
    parser.say("completed", "")
    await send(record.take_marked(last=True))
    return sent, parser.outputs


def notes_in(batches):
    return [note for _, notes in batches for note in notes if note]


def events_in(batches):
    events = b"".join(events for events, _ in batches).split(b"\n\n")[:-1]
    return [(name, json.loads(data)) for name, data in (e.split(b"\ndata: ") for e in events)]


@given(st.lists(st.sampled_from([0, 0, 1, *range(len(WORDS))]), max_size=30), st.data())
def test_any_cuts_give_the_same_events_with_the_same_numbers(tokens, data):
    (whole, _), had = asyncio.run(engine(tokens, [])), []
    for _ in range(3):
        sent, _ = asyncio.run(engine(tokens, notes_in(had)))
        assert events_in(had + sent) == events_in(whole)
        had += sent[: data.draw(st.integers(0, len(sent) - 1))]


def test_a_long_answer_is_replayed_in_one_output_for_each_run():
    tokens = [0, 1] * 500 + [3] + [1, 6] * 500
    whole, _ = asyncio.run(engine(tokens, []))
    assert asyncio.run(engine(tokens, notes_in(whole[:-1])))[1] == 3


@pytest.mark.parametrize("opening", [" <", " [", " ◁"])
def test_a_marker_that_the_parser_saw_in_pieces_is_replayed_in_pieces(opening):
    first = WORDS.index(opening)
    tokens = [0, 0, first, first + 1, 0, 0]
    whole, _ = asyncio.run(engine(tokens, []))
    sent, outputs = asyncio.run(engine(tokens, notes_in(whole[:5])))
    assert events_in(whole[:5] + sent) == events_in(whole) and outputs == 3


@pytest.mark.parametrize("tokens_left", [0, 1])
def test_a_parser_that_does_not_pass_a_run_whole_ends_the_stream(tokens_left):
    whole, _ = asyncio.run(engine([0] * 9, [], longest=4))
    with pytest.raises(CannotContinue, match="no longer parsed"):
        asyncio.run(engine([0] * 9, notes_in(whole[: 9 - tokens_left]), longest=4))


def test_text_beside_a_tool_call_is_not_prose():
    event = b'data: {"choices":[{"delta":{"content":"a","tool_calls":[%b]}}]}\n\n'
    assert prose.kind_of([event % b""], "a")
    assert not prose.kind_of([event % b'{"index":0}'], "a")
    assert not prose.kind_of([event % b""], "ab")
