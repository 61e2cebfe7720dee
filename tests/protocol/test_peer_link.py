"""Between two hosts, a record is heard as it was sent and in its place, or not at all."""

import asyncio
import os
import socket
from contextlib import suppress
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from shadow_core.base.peers import KEY_VARIABLE
from shadow_core.protocol.hosts import End
from shadow_core.protocol.peer_link import PeerLink


async def heard_through(meddle, texts):
    """`meddle` is given the bytes that follow the handshake, a record's at a time."""
    sockets = socket.socketpair()
    streams = [await asyncio.open_connection(sock=sock) for sock in sockets]
    with PeerLink(*streams[0], 60) as head, PeerLink(*streams[1], 60) as follower:
        await asyncio.gather(head.meet(is_head=True), follower.meet(is_head=False))
        writer, sent, heard = streams[1][1], [], []
        with mock.patch.object(writer, "write", sent.append):
            for text in texts:
                follower.send(End(text))
        writer.write(b"".join(meddle(sent)))
        follower.close()
        with suppress(ConnectionError):
            while True:
                heard.append((await head.next(End)).reason)
    return heard


@given(st.lists(st.text(), min_size=2, max_size=6, unique=True), st.data())
def test_nothing_is_heard_from_a_changed_lost_or_repeated_record_on(texts, data):
    place = data.draw(st.integers(0, len(texts) - 1))
    how = data.draw(st.sampled_from(["flip", "lose", "repeat", "leave"]))

    def meddle(sent):
        record = bytearray(sent[place])
        if how == "flip":
            record[data.draw(st.integers(0, len(record) - 1))] ^= 1 << data.draw(st.integers(0, 7))
        return [*sent[:place], *[record] * {"lose": 0, "repeat": 2}.get(how, 1), *sent[place + 1 :]]

    with mock.patch.dict(os.environ, {KEY_VARIABLE: "the secret of these two hosts"}):
        heard = asyncio.run(heard_through(meddle, texts))
    assert heard == texts[: {"leave": len(texts), "repeat": place + 1}.get(how, place)]
