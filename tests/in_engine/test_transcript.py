"""A stream cut at any byte, any number of times, joins up to the unbroken one."""

import asyncio
import json

from hypothesis import example, given, settings
from hypothesis import strategies as st

from shadow_core.in_engine.streams import marks
from shadow_core.in_engine.streams.readmission import Readmission
from shadow_core.in_engine.streams.routes import Answers
from shadow_core.in_engine.streams.transcript import Transcript

# Each call's outputs, as the tokens in them. Token 0 makes no event, and token 1 makes two.
plans = st.lists(
    st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=3), min_size=1, max_size=5),
    min_size=1,
    max_size=3,
)


async def engine(plan, notes, name, merge):
    """The bytes that an engine sends when it is given these notes."""
    record, sent = Transcript({}, Answers(), b",".join(notes), Readmission()), []
    id = str(record.ids.next("here"))

    async def send(data):
        sent.append(data)
        await asyncio.sleep(0)

    async def outputs(call):
        done = 0
        for steps in record.past.take(call, merge):
            tokens = [token for step in steps for token in step["tokens"]]
            done += len(tokens)
            yield tokens, None
        for tokens in plan[call]:
            done -= len(tokens)
            if done < 0:
                await asyncio.sleep(0)
                yield tokens, [{"index": 0, "tokens": tokens}]

    async def format(call):
        async for tokens in record.relay(call, outputs(call), parsed=True):
            for token in tokens:
                for _ in range({0: 0, 1: 2}.get(token, 1)):
                    event = {
                        "id": id,
                        "created": ord(name[-1]),
                        "call": call,
                        "text": f'{token}\n:shadow 9\n\n"id":"x"',
                    }
                    record.add_event(b"data: %b\n\n" % json.dumps(event).encode())

    record.send = send
    await asyncio.gather(*map(format, range(len(plan))))
    record.add_event(b"data: [DONE]\n\n")
    return b"".join(sent) + record.take_marked(last=True)


def by_call(data):
    *events, done = data.removesuffix(b"\n\n").split(b"\n\n")
    assert done == b"data: [DONE]"
    events = [json.loads(event[6:]) for event in events]
    assert len({(event["id"], event["created"]) for event in events}) <= 1
    return sorted(((e["call"], e["text"]) for e in events), key=lambda pair: pair[0])


async def through_cuts(plan, cuts, merge):
    delivered, kept = b"", []
    for number, cut in enumerate([*cuts, None]):
        events, notes, _ = marks.split((await engine(plan, kept, f"e{number}", merge))[:cut])
        delivered += events
        if notes and notes[-1].startswith(marks.END):
            return delivered
        kept += filter(None, notes)


@settings(max_examples=15)
@example([[[0], [1], [1]]], False)  # the first output makes no event
@given(plans, st.booleans())
def test_one_cut_at_every_point(plan, merge):
    async def run():
        whole = await engine(plan, [], "e0", merge)
        ends = (n for n in range(len(whole)) if whole[n] == ord("\n"))
        for cut in (end + offset for end in ends for offset in (0, 1)):
            assert by_call(await through_cuts(plan, [cut], merge)) == by_call(marks.split(whole)[0])

    asyncio.run(run())


@given(plans, st.lists(st.integers(0, 600), max_size=6), st.booleans())
def test_many_cuts(plan, cuts, merge):
    whole = asyncio.run(through_cuts(plan, [], merge))
    assert by_call(asyncio.run(through_cuts(plan, cuts, merge))) == by_call(whole)


@given(plans, st.integers(1, 40))
def test_reading_in_pieces_of_any_size_changes_nothing(plan, size):
    whole = asyncio.run(engine(plan, [], "e", True))
    events, notes, rest = b"", [], b""
    for start in range(0, len(whole), size):
        more, new, rest = marks.split(rest + whole[start : start + size])
        events, notes = events + more, notes + new
    assert (events, notes, rest) == marks.split(whole)


def test_a_terminator_in_the_last_output_goes_only_with_the_end_mark():
    record, sent = Transcript({}, Answers(), b"", Readmission()), []

    async def send(data):
        sent.append(data)

    async def outputs():
        for event in (b"data: 1\n\n", b"data: 2\n\ndata: [DONE]\n\n"):
            yield event, [{"index": 0, "tokens": [7]}]

    async def run():
        async for event in record.relay(0, outputs(), parsed=False):
            record.add_event(event)

    record.send = send
    asyncio.run(run())
    assert marks.split(b"".join(sent))[0] == b"data: 1\n\n"
    assert record.take_marked(last=True) == b"data: 2\n\ndata: [DONE]\n\n" + marks.mark(b"end7")
