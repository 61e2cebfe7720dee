"""Acting on every rank at once.

SGLang runs a whole scheduler on each rank, and counts on all of a replica's to do the same. So only
the first, the *leader*, takes the keeper's orders and has the journal. The others do what it calls.
"""

import functools
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_PATIENCE = timedelta(days=1)  # the keeper judges what is a hang
_LONGEST_SILENCE = 600.0


class Ranks:
    def __init__(self, members: range | None = None) -> None:
        """Every rank, a member or not, must make it at the same point of its start."""
        import torch.distributed

        self._torch = torch.distributed
        is_alone = not self._torch.is_initialized()
        members = members or range(1 if is_alone else self._torch.get_world_size())
        own = 0 if is_alone else self._torch.get_rank()
        self.count, self._leader = len(members), members[0]
        self.is_member, self.is_leader = own in members, own == self._leader
        if self.count > 1:
            self._group = self._torch.new_group([*members], backend="gloo", timeout=_PATIENCE)
        self._offered: list[Callable[..., Any]] = []
        self._called_at = time.monotonic()
        self._greet = self.offer(lambda: None)

    def gather(self, value: R) -> list[R]:
        """Each rank's value. It returns once all have called it."""
        values = [value] * self.count
        if self.count > 1:
            self._torch.all_gather_object(values, value, self._group)
        return values

    def arrive(self) -> Callable[[], bool]:
        """Returns what says whether all have called this."""
        return self._torch.barrier(self._group, async_op=True).is_completed  # type: ignore[no-any-return]

    def offer(self, function: Callable[P, R]) -> Callable[P, list[R]]:
        """What the leader calls, in a `meeting`, to run this on every rank. All offer alike."""
        number = len(self._offered)
        self._offered.append(function)

        def call(*args: P.args, **kwargs: P.kwargs) -> list[R]:
            self._called_at = time.monotonic()
            self._announce((number, args, kwargs))
            return self.gather(function(*args, **kwargs))

        return call

    def meeting(self, lead: Callable[[], object]) -> None:
        """The leader runs `lead`, and until that returns the others do nothing but its calls."""
        if self.is_leader:
            lead()
            self._announce(None)
            return
        while call := self._announce(None):
            number, args, kwargs = call
            self.gather(self._offered[number](*args, **kwargs))

    def keep_waiting(self) -> None:
        """The leader calls this now and then in a long meeting, or the others would time out."""
        if time.monotonic() > self._called_at + _LONGEST_SILENCE:
            self._greet()

    def _announce(self, message: Any) -> Any:
        box = [message]
        if self.count > 1:
            self._torch.broadcast_object_list(box, self._leader, self._group)
        return box[0]


@functools.cache
def connect() -> Ranks:
    """All ranks that compute together."""
    return Ranks()


@functools.cache
def in_rows_of(size: int) -> Ranks:
    """This rank's row, such as its replica or its stage of a pipeline."""
    if size == (count := connect().count):
        return connect()
    rows = [Ranks(range(first, first + size)) for first in range(0, count, size)]
    return next(row for row in rows if row.is_member)
