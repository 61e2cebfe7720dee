"""Weights on the CPU. torch's allocator there cannot be replaced, so parameters are moved."""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from shadow_core.in_engine.memory import contents
from shadow_core.in_engine.memory.contents import Span
from shadow_core.in_engine.memory.lease import Lease
from shadow_core.in_engine.memory.tensors import storage_at
from shadow_core.in_engine.memory.weights import digest, tensors_of
from shadow_core.pages.backend import Backend, round_up

_CPU = torch.device("cpu")


class HostWeights:
    """Every engine reads the checkpoint, so a parameter that stays private is just not moved."""

    def __init__(self, backend: Backend, lease: Lease, name: str, sealed: list[int] | None) -> None:
        self._backend, self._lease, self._name = backend, lease, name
        self._writer, self._private = sealed is None, set(sealed or ())  # storages, by number
        self._moved: dict[int, tuple[Span, int]] = {}  # the writer's, with their checksums
        self.size = self.private = self.pooled = self._base = 0

    @contextmanager
    def loading(self) -> Iterator[None]:
        yield

    def reading(self) -> None:
        pass

    def allocations(self) -> None:
        return None

    def has_addresses(self) -> bool:
        return False

    def layout(self, model: Any) -> str:
        return digest([(name, tuple(t.shape), str(t.dtype)) for name, t in tensors_of(model)])

    def share(self, model: Any) -> None:
        views: dict[Span, list[Any]] = {}
        for parameter in model.parameters():
            if parameter.numel():
                storage = parameter.untyped_storage()
                views.setdefault(Span(storage.data_ptr(), storage.nbytes()), []).append(parameter)
        self.size = round_up(sum(round_up(span.size, mmap.PAGESIZE) for span in views) or 1)
        if self._writer:
            self._lease.allocate(self._name, self.size)
        self._base = address = self._backend.reserve(self.size)
        self._backend.map(address, self.size, self._lease.pages[self._name].fd, self._writer)
        space = contents.address_space()
        for number, (span, group) in enumerate(views.items()):
            if self._writer:
                data = contents.words(span, _CPU)
                if contents.fill_of(data) == 0 or contents.is_address_table(data, space):
                    self._private.add(number)
                else:
                    self._backend.copy(address, span.address, span.size)
                    place = Span(address, round_up(span.size, mmap.PAGESIZE))
                    self._moved[number] = place, contents.checksum(contents.words(place, _CPU))
            if number not in self._private:
                storage = storage_at(address, span.size, _CPU)
                for view in group:
                    moved = torch.empty(0, dtype=view.dtype)
                    where = view.storage_offset(), view.shape, view.stride()
                    view.data = moved.set_(storage, *where)
            address += round_up(span.size, mmap.PAGESIZE)

    def seal(self) -> list[int]:
        self._backend.map(self._base, self.size, self._lease.pages[self._name].fd, writable=False)
        for number, (span, before) in self._moved.items():
            if contents.checksum(data := contents.words(span, _CPU)) != before:
                self._private.add(number)
                written, fd = data.clone(), self._backend.create(span.size)
                self._backend.map(*span, fd, writable=True)
                os.close(fd)
                data.copy_(written)
        return sorted(self._private)
