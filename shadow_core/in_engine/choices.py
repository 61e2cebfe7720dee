"""What an engine chooses at some request and then keeps to, passed on to its successors."""

import time

from shadow_core.in_engine.keeper_link import KeeperLink
from shadow_core.protocol.engine import Chose, Inherit

PATIENCE = 3.0


class Choices:
    def __init__(self, link: KeeperLink, replica: int = 0) -> None:
        self._link, self._suffix = link, f" of replica {replica}" * bool(replica)
        self._made: dict[str, str] = {}
        link.offer(Inherit, lambda order: self._made.update(order.choices))

    def first(self, name: str, choice: str, expected: bool = False) -> str:
        """What an earlier engine chose, or else this choice. `expected`: the news is on its way."""
        name += self._suffix
        give_up = time.monotonic() + PATIENCE * expected
        while name not in self._made and time.monotonic() < give_up:
            time.sleep(0.01)
        if name not in self._made:
            self._made[name] = choice
            self._link.tell(Chose(name, choice))
        return self._made[name]
