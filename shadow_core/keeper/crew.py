"""Giving orders to an engine's processes, on whichever host they run."""

import asyncio
import itertools
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from shadow_core.base.errors import ShadowError
from shadow_core.monitoring.heartbeat import Heartbeat
from shadow_core.protocol import records
from shadow_core.protocol.engine import Offer, Order
from shadow_core.protocol.records import Answer, R, Record


@dataclass(eq=False, kw_only=True)
class Member:
    """A process that runs code of ours, and so has a line to the keeper."""

    pid: int
    send: Callable[[Record], None]
    heartbeat: Heartbeat
    host: int | None = None  # for one on a follower
    orders: set[str] = field(default_factory=set)
    device: str | None = None

    @property
    def name(self) -> str:
        return str(self.pid) if self.host is None else f"{self.pid} on host {self.host}"


class Crew:
    def __init__(self, members: Callable[[], list[Member]]) -> None:
        self.members = members
        self._serials = itertools.count()
        self._awaited: dict[int, asyncio.Future[Answer]] = {}

    def hear(self, member: Member, message: Offer | Answer) -> None:
        if isinstance(message, Offer):
            member.orders.update(message.orders)
        elif not (answer := self._awaited.pop(message.serial)).cancelled():
            answer.set_result(message)

    def takers(self, kind: type[Order[Any]]) -> list[Member]:
        return [member for member in self.members() if records.op(kind) in member.orders]

    async def order(self, order: Order[R]) -> list[R]:
        """As `poll`, for an order that some process must take."""
        if not self.takers(type(order)):
            name = records.op(type(order))
            raise ShadowError(f"no process of the engine can {name}: one of its hooks never fired")
        return await self.poll(order)

    async def poll(self, order: Order[R]) -> list[R]:
        """Give an order to each process that takes it, and return their results."""
        answers = [self._send(member, order) for member in self.takers(type(order))]
        return [order.result(await answer) for answer in answers]

    def ask(self, member: Member, order: Order[R]) -> Coroutine[Any, Any, R]:
        """The order is sent at once."""
        answer = self._send(member, order)

        async def result() -> R:
            return order.result(await answer)

        return result()

    def _send(self, member: Member, order: Order[Any]) -> asyncio.Future[Answer]:
        order.serial = next(self._serials)
        with suppress(OSError):  # then it is dead or stuck, and the engine is about to end
            member.send(order)
        return self._awaited.setdefault(order.serial, asyncio.Future())
