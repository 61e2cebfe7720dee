"""Ending the active engine on purpose, at a moment when no client loses by it."""

import asyncio
import itertools
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from shadow_core.base.errors import ShadowError
from shadow_core.base.logs import log
from shadow_core.keeper.public_address import PublicAddress
from shadow_core.keeper.watchers import Watchers
from shadow_core.monitoring.roster import Roster
from shadow_core.protocol.control import Leaving
from shadow_core.protocol.editions import continues
from shadow_core.protocol.history import Term

SIGNALS_TOGETHER = 0.2  # a pod's containers are all signalled at once, the shadow's too
LOOK_INTERVAL = 0.05
GATEWAY_ALLOWANCE = 1.0  # for the gateway to answer, on top of any time for responses


class Departure:
    def __init__(
        self,
        roster: Roster,
        watchers: Watchers,
        address: PublicAddress,
        term: Term,
        announce: Callable[[], None],
    ) -> None:
        self._roster, self._watchers, self._address = roster, watchers, address
        self._term, self._announce = term, announce
        self._serials = itertools.count()
        self.leaving: Leaving | None = None

    def _begin(self, how: Literal["handover", "finish", "drain"]) -> Leaving:
        self.leaving = Leaving(next(self._serials), how)
        self._announce()
        return self.leaving

    def _check_successor(self) -> None:
        if not self._roster.with_role("shadow"):
            raise ShadowError("no shadow is armed, so nothing can take over")

    async def hand_over(
        self, timeout: float, force: bool, is_called_off: Callable[[], bool] = lambda: False
    ) -> None:
        """Return once all that the engine has in hand can be continued, or else raise."""
        if self.leaving is not None:
            raise ShadowError("the engine is already handing over or stopping")
        self._check_successor()
        heirs = (shadow.term.lineage for shadow in self._roster.with_role("shadow"))
        is_alike = all(continues(heir, self._term.lineage) for heir in heirs)
        leaving = self._begin("handover" if is_alike else "finish")
        deadline = time.monotonic() + timeout + GATEWAY_ALLOWANCE * (not force)
        try:
            while not await self._watchers.released(leaving, min(timeout, LOOK_INTERVAL)):
                self._check_successor()
                if is_called_off():
                    raise ShadowError("the handover was called off")
                if time.monotonic() >= deadline:
                    if force:
                        break
                    raise ShadowError(
                        f"responses that cannot be continued were still open after {timeout:g} s; "
                        "try a longer --timeout, or --force to cut them"
                    )
            self._check_successor()
        except ShadowError:
            if self.leaving is leaving:
                self.leaving = None
                self._announce()
            raise

    async def stop(self, drain_for: float) -> None:
        """Hand over if a shadow can take the requests, and otherwise finish them."""
        deadline = time.monotonic() + drain_for
        if not self._address.is_own and self._roster.with_role("shadow"):
            if not drain_for:
                return
            await asyncio.sleep(SIGNALS_TOGETHER)
            with suppress(ShadowError):
                self._check_successor()
                return await self.hand_over(drain_for, force=True)
        leaving = self._begin("drain")
        await self._address.withdraw()
        if drain_for:
            log.info("draining for up to %g s", drain_for)
            await self._watchers.released(leaving, deadline - time.monotonic())
        return None
