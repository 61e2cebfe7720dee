"""What passes between the gateway and an engine beside the client's own bytes.

On a route that can be continued, the engine follows each batch of events with a *mark*, an SSE
comment with a *note* of the tokens behind them. The gateway forwards events only once their mark
has come, and keeps the notes unread. Sent to another engine, the notes bring it to exactly where
the client is. A response that is not streamed is marks, a reply mark, and then its body.
"""

import re

PREFIX = "x-shadow-"
NOTES_HEADER = "x-shadow-notes"  # how many bytes of notes come before the request's body
CLIENT_HEADER = "x-shadow-client"  # scheme, address and port
FORM_HEADER = "x-shadow-form"
STREAM, WHOLE = "stream", "whole"

END = b"end"  # the response is complete
LOST = b"lost"  # the notes no longer describe the response
REPLY = b"\n:shadow-reply "

_MARK = re.compile(rb"\n:shadow ([^\n]*)\n\n")  # JSON has no raw newline, so text cannot forge one


def request_headers(notes_length: int) -> dict[str, str]:
    """For a request whose body comes after this many bytes of notes."""
    return {NOTES_HEADER: str(notes_length)}


def mark(note: bytes) -> bytes:
    return b"\n:shadow %b\n\n" % note


def split(data: bytes) -> tuple[bytes, list[bytes], bytes]:
    """The events that have their marks, those marks' notes, and the rest."""
    parts = _MARK.split(data)
    return b"".join(parts[:-1:2]), parts[1::2], parts[-1]
