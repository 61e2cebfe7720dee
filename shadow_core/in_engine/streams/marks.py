"""Carrying notes through an engine's middleware, in step with the events that they describe.

Inside all middleware each batch of events is followed by a *mark*, an SSE comment that holds its
notes. Outside it the marks are taken out again, and events go to the gateway only together with
theirs. So the notes that the gateway has say exactly what the client has.
"""

import re

HEADER = b"x-shadow-marked"  # on a response that has marks
END = b"end"  # before the last mark's notes: the response is complete
LOST = b"lost"  # the notes no longer describe the response

_MARK = re.compile(rb"\n:shadow ([^\n]*)\n\n")  # JSON has no raw newline, so text cannot forge one


def mark(note: bytes) -> bytes:
    return b"\n:shadow %b\n\n" % note


def split(data: bytes) -> tuple[bytes, list[bytes], bytes]:
    """The events that have their marks, those marks' notes, and the rest."""
    parts = _MARK.split(data)
    return b"".join(parts[:-1:2]), parts[1::2], parts[-1]
