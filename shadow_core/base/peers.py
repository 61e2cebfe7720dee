"""This host's place in a worker that has several, and the secret that they share."""

import os
from dataclasses import dataclass

from shadow_core.base.errors import ShadowError

KEY_VARIABLE = "SHADOW_PEER_KEY"
SHORTEST_KEY = 16


@dataclass(frozen=True)
class Share:
    """The places that one host fills, of all that an engine has: node ranks, or else replicas."""

    first: int  # by which the host is known
    count: int
    total: int

    @property
    def places(self) -> set[int]:
        return set(range(self.first, self.first + self.count))


@dataclass(frozen=True)
class Peers:
    """The *head* has the public port and the only election. The other hosts are *followers*."""

    address: str  # the head's
    port: int
    share: Share
    is_head: bool
    health_routes: tuple[str, ...] = ()  # that a follower answers on its own port

    def __post_init__(self) -> None:
        if not 0 < self.port < 65536:
            raise ShadowError(f"the hosts cannot meet on port {self.port}")
        if not self.share.places <= set(range(self.share.total)):
            first, total = self.share.first, self.share.total
            raise ShadowError(f"this host's ranks begin at {first}, and do not fit in {total}")


def key() -> bytes:
    secret = os.fsencode(os.environ.get(KEY_VARIABLE, "").strip())
    if len(secret) < SHORTEST_KEY:
        raise ShadowError(
            f"with several hosts, set {KEY_VARIABLE} on each to one secret of at least "
            f"{SHORTEST_KEY} characters, such as one from `openssl rand -hex 32`"
        )
    return secret
