"""Records and the tunnel: what is sent arrives, and another version or a misspelling does not."""

import asyncio
import json
import socket
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shadow_core.protocol import engine, records, tunnel
from shadow_core.protocol.records import VERSION, BadRecord
from shadow_core.protocol.tunnel import Body, Close, Notes, Pause, Tunnel
from tests.harness import ROOT

MISSPELT = """
from shadow_core.keeper.crew import Crew
from shadow_core.protocol import engine

async def give(crew: Crew) -> None:
    await crew.order(engine.Hlat("a"))
    await crew.order(engine.Halt(linage="a"))
    (await crew.order(engine.Describe()))[0].devcie
"""
ids, maybe_bytes = st.integers(0, 2**40), st.none() | st.binary()
frames = st.one_of(
    st.builds(Body, ids, st.binary(), st.booleans(), maybe_bytes),
    st.builds(Notes, ids, maybe_bytes),
    st.builds(Pause, ids, st.booleans()),
    st.builds(Close, ids),
)


@given(st.builds(engine.Fail, st.text(), st.booleans()) | st.builds(engine.Progress, st.text()))
def test_a_record_arrives_as_it_was_sent(record):
    assert records.decode(records.encode(record), engine.Event) == record


def test_an_engines_own_kinds_of_text_and_number_arrive_as_plain_ones():
    values = {"text": "a", "whole": 3, "real": 0.5}
    own = {name: type("Own", (type(value),), {})(value) for name, value in values.items()}
    assert records.decode(records.encode(engine.Identity(own)), engine.Identity).parts == values


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"protocol": VERSION + 1}, f"speaks protocol {VERSION}, not {VERSION + 1}"),
        ({"protocol": None}, f"speaks protocol {VERSION}, not None"),
        ({"op": "hlat"}, "no 'hlat' record"),
        ({"op": "progress"}, "no 'progress' record is expected here"),
        ({"lineage": 5}, "lineage"),
    ],
)
def test_a_wrong_record_is_refused_by_name(fields, said):
    sound = json.loads(records.encode(engine.Halt("a")))
    with pytest.raises(BadRecord, match=said):
        records.decode(json.dumps(sound | fields), engine.Order)


@pytest.mark.extended
def test_mypy_catches_a_misspelt_order_or_field(tmp_path):
    (tmp_path / "misspelt.py").write_text(MISSPELT)
    command = [sys.executable, "-m", "mypy", tmp_path / "misspelt.py"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert all(f'"{name}"' in result.stdout for name in ("Hlat", "linage", "devcie")), result


async def bytes_of(sent):
    ours, theirs = socket.socketpair()
    await (sender := Tunnel(print, lambda: None)).start(ours)
    for frame in sent:
        sender.send(frame)
    sender.flush()
    await asyncio.sleep(0)
    sender.close()
    with theirs:
        return theirs.recv(1 << 20)


async def frames_in(parts):
    ours, theirs = socket.socketpair()
    heard, closed = [], []
    await (receiver := Tunnel(heard.append, lambda: closed.append(True))).start(ours)
    for part in parts:
        receiver.data_received(part)
    result = heard, bool(closed)
    receiver.close()
    theirs.close()
    return result


@given(st.lists(frames, max_size=3 * tunnel.BATCH), st.data())
def test_frames_arrive_in_order_however_the_bytes_are_cut(sent, data):
    whole = asyncio.run(bytes_of(sent))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(whole)))))
    parts = [whole[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    assert asyncio.run(frames_in(parts)) == (sent, False)


def test_a_tunnel_of_another_version_is_closed_by_name(monkeypatch, caplog):
    with monkeypatch.context() as patched:
        patched.setattr(records, "VERSION", VERSION + 1)
        whole = asyncio.run(bytes_of([Close(1)]))
    assert asyncio.run(frames_in([whole])) == ([], True)
    assert f"speaks protocol {VERSION}, not {VERSION + 1}" in caplog.text
