"""The pages behind the segments in which torch keeps a model: which are shared, and which not.

torch packs buffers beside weights, so this is decided for each page, and a segment that has both
kinds is cut into runs. No address changes, so tensors and graphs stay valid.
"""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from shadow_core.in_engine.memory import contents
from shadow_core.in_engine.memory.arena import Arena
from shadow_core.in_engine.memory.contents import Span
from shadow_core.in_engine.memory.lease import Lease
from shadow_core.pages.backend import PAGE, Backend, round_up


class Plan(msgspec.Struct):
    """The writer's result. Places are offsets from the start of the segments' addresses."""

    shared: dict[int, str]  # the pages in GMS that are mapped read-only, by place
    private: dict[int, str | None]  # each page's first contents in GMS, or None for zeros
    address_space: list[int]  # the writer's


class Block(NamedTuple):
    """One tensor's storage."""

    span: Span
    segment: Span


def _pages(span: Span) -> range:
    return range(span.address // PAGE * PAGE, span.address + span.size, PAGE)


class Segments:
    """The writer loads into GMS pages. A reader loads into scratch, at almost no cost in memory.

    torch keeps tensors of up to 1 MiB in segments of one page. Those hold scales and indexes that
    loaders compute with, and workspaces that kernels write, so they are always private.
    """

    def __init__(
        self, backend: Backend, lease: Lease, name: str, device: Any, plan: Plan | None
    ) -> None:
        self._backend, self._lease, self._name, self._device = backend, lease, name, device
        self._plan = plan
        self._arena, self._window = Arena(backend), Arena(backend)
        self._base = self._arena.base
        self._made: list[Span] = []
        self._built: dict[Span, int] | None = None  # checksums from before the checkpoint
        self._trusted: dict[Span, int] = {}  # checksums of what is to be shared
        self._originals: dict[int, str | None] = {}
        self.has_addresses = False
        self.size = self.private = 0

    def place_of(self, address: int) -> int | None:
        return address - self._base if self._arena.holds(address) else None

    def _page_name(self, address: int, kind: str = "loaded") -> str:
        return f"{self._name}-{kind}-{address - self._base:x}"

    def _words(self, span: Span) -> Any:
        return contents.words(span, self._device)

    def allocate(self, size: int) -> int:
        address = self._arena.take(size) if size > PAGE else self._arena.take_page_at_end()
        self._made.append(segment := Span(address, round_up(size)))
        if self._plan is None:
            fd = self._lease.allocate(self._page_name(segment.address), segment.size)
            self._arena.map(*segment, fd, writable=True)
        elif size > PAGE:
            self._arena.alias_scratch(but=self._plan.private)
        else:
            self._arena.map_private(*segment)
        return address

    def note_built(self, blocks: list[Block]) -> None:
        if self._plan is None and self._built is None:
            spans = (block.span for block in blocks if block.segment.size > PAGE)
            self._built = {span: contents.checksum(self._words(span)) for span in spans}

    def loaded(self, blocks: list[Block], parameters: Iterable[int]) -> None:
        self.size = sum(segment.size for segment in {block.segment for block in blocks})
        if self._plan is None:
            self._survey(blocks, sorted(parameters))
        else:
            self._adopt(self._plan)

    def _survey(self, blocks: list[Block], parameters: list[int]) -> None:
        self._backend.synchronize()
        live, space = {block.segment for block in blocks}, contents.address_space()
        for span, segment in blocks:
            data = self._words(span)
            at = bisect.bisect_left(parameters, span.address)
            is_parameter = at < len(parameters) and parameters[at] < span.address + span.size
            if contents.is_address_table(data, space):
                self.has_addresses = True
            elif segment.size > PAGE:
                checksum = contents.checksum(data)
                if self._holds_weights(span, checksum, is_parameter):
                    self._trusted[span] = checksum
                    continue
            self._keep_originals(span)
        self._made, dead = sorted(live), set(self._made) - live
        for segment in dead:
            self._arena.unmap(segment.address)
            self._lease.free(self._page_name(segment.address))

    def _holds_weights(self, span: Span, checksum: int, is_parameter: bool) -> bool:
        fill = contents.fill_of(self._words(span))
        if is_parameter:  # a loader that reads nothing leaves some real weights blank
            return fill != 0 or self._built is None
        is_constructors = self._built is not None and self._built.get(span) == checksum
        return fill is None and not is_constructors

    def _keep_originals(self, span: Span) -> None:
        for page in _pages(span):
            if page - self._base not in self._originals:
                blank = contents.fill_of(self._words(Span(page, PAGE))) == 0
                kept = None if blank else self._publish(Span(page, PAGE), "original")
                self._originals[page - self._base] = kept
                self.private += PAGE

    def _publish(self, span: Span, kind: str) -> str:
        """Copy it to a new page of GMS's."""
        name = self._page_name(span.address, kind)
        with self._window.view(span.size, self._lease.allocate(name, span.size)) as copy:
            self._backend.copy(copy, *span)
        return name

    def seal(self) -> Plan:
        """The device must be idle."""
        self._backend.synchronize()
        for span, before in self._trusted.items():
            if contents.checksum(self._words(span)) != before:
                self._keep_originals(span)
        shared = {place: name for segment in self._made for place, name in self._cut(segment)}
        return Plan(shared, self._originals, contents.address_space())

    def _cut(self, segment: Span) -> Iterator[tuple[int, str]]:
        """Put a segment on its final pages, and give the place and name of the shared ones."""
        whole = self._page_name(segment.address)
        self._arena.unmap(segment.address)
        with self._window.view(segment.size, self._lease.pages[whole].fd) as old:
            for is_private, group in itertools.groupby(
                _pages(segment), lambda page: page - self._base in self._originals
            ):
                pages = list(group)
                run = Span(pages[0], PAGE * len(pages))
                source, name = old + run.address - segment.address, whole
                if is_private:
                    self._arena.map_private(*run)
                    self._backend.copy(run.address, source, run.size)
                    continue
                if run != segment:
                    name = self._page_name(run.address, "run")
                    with self._window.view(run.size, self._lease.allocate(name, run.size)) as new:
                        self._backend.copy(new, source, run.size)
                self._arena.map(*run, self._lease.pages[name].fd, writable=False)
                yield run.address - self._base, name
        if is_private or run != segment:
            self._lease.free(whole)

    def _adopt(self, plan: Plan) -> None:
        self._arena.clear(but=plan.private)
        for place, name in plan.shared.items():
            page = self._lease.pages[name]
            self._arena.map(self._base + place, page.size, page.fd, writable=False)
        space = contents.address_space()
        for place, original in plan.private.items():
            own = Span(self._base + place, PAGE)
            if original is None:
                self._backend.zero(*own)
                continue
            with self._window.view(PAGE, self._lease.pages[original].fd, writable=False) as first:
                theirs = self._words(Span(first, PAGE))
                contents.take_over(self._words(own), space, theirs, plan.address_space)
        self.private = PAGE * len(plan.private)
