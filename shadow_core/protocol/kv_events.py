"""From an engine's schedulers to the relay, which publishes their KV events.

A *key* stands for one cached block. The relay does not read an engine's events.
"""

from shadow_core.protocol.records import Record

SOCKET = "relay"
KEY_BYTES = 12
OFFLOADED = b"+"  # comes before the key of a block's copy in host memory
ALL, ALL_ON_DEVICE = b"", b"-"  # in place of a key


def split_keys(keys: bytes) -> list[bytes]:
    return [keys[at : at + KEY_BYTES] for at in range(0, len(keys), KEY_BYTES)]


class CacheNews(Record, kw_only=True):
    replica: int = 0
    since: float = 0  # when the sender began to serve: news from before a takeover is void after it


class Batch(CacheNews):
    payload: bytes  # as the engine would have published it
    # What it does, in order. A stored key comes with the event that would remove it again, a
    # removed one with None.
    changes: list[tuple[bytes, bytes | None]]


class Holdings(CacheNews):
    """All that the sender has cached. Whatever else was announced is gone."""

    keys: bytes  # one after another, which is far quicker to send than a list
    wants_answer: bool = False
    are_offloaded: bool = False  # the device and the host are reported apart


class Unannounced(Record):
    """The relay's answer: those of the holdings that subscribers do not know, in their order."""

    keys: bytes


class Cleared(CacheNews):
    """The sender has lost count of what it announced."""
