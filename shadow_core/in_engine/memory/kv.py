"""KV memory: final addresses from the start, real pages only once warm-up is over."""

import time

from shadow_core.base.errors import OutOfMemory
from shadow_core.in_engine.memory.arena import SCRATCH, Arena, too_little
from shadow_core.in_engine.memory.lease import Lease, Page
from shadow_core.pages.backend import PAGE, Backend, round_up

PAGE_NAME = "kv"
FREED_WITHIN = 30.0  # seconds for a dead engine's memory to come back


class KvMemory:
    """Graphs captured on scratch stay valid, since only the pages behind the addresses change."""

    def __init__(self, backend: Backend, lease: Lease) -> None:
        self._backend, self._lease = backend, lease
        self._arena = Arena(backend)
        self.is_real = False

    @property
    def size(self) -> int:
        return self._arena.used

    def holds(self, address: int) -> bool:
        return self._arena.holds(address)

    def take(self, size: int) -> int:
        """The address of more KV memory, which for now is zeroed scratch.

        No two may begin on one scratch page, or the probe's values would overwrite its keys.
        """
        address = self._arena.take(size if round_up(size) % SCRATCH else size + PAGE)
        self._arena.alias_scratch()
        return address

    def park(self, shared: bool) -> None:
        """Give up the scratch. Shared pages are mapped now, so that a takeover need not."""
        if self.is_real or not self.size:
            return
        self._arena.clear()
        if not shared:
            return
        missing = self.size - sum(page.size for page in self._pages())
        if missing > 0 and self._lease.facts is None:  # borrowed pages may be too few
            try:
                self._lease.allocate(f"{PAGE_NAME}{len(self._pages())}", missing)
            except OutOfMemory:
                raise too_little(self._backend, missing, "the KV cache") from None
        address = self._arena.base
        for page in self._pages():
            self._arena.map(address, page.size, page.fd, writable=True)
            address += page.size
        self.is_real = True

    def _pages(self) -> list[Page]:
        return [page for name, page in self._lease.pages.items() if name.startswith(PAGE_NAME)]

    def wipe(self, deadline: float = FREED_WITHIN) -> None:
        """Make the KV real and zero."""
        give_up = time.monotonic() + deadline
        while self.size and not self.is_real:
            try:
                self._arena.map_private(self._arena.base, self.size)
                self.is_real = True
            except OutOfMemory:
                if time.monotonic() > give_up:
                    raise too_little(self._backend, self.size, "the KV cache") from None
                time.sleep(0.005)
        if self.size:
            self._backend.zero(self._arena.base, self.size)
