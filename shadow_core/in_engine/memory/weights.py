"""One copy of the weights: every engine runs its own loader, and then the pages are swapped.

No tensor is looked up by name, so tied, quantised and expert weights need no special case.
"""

import ctypes
import gc
import hashlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch

from shadow_core.base.errors import OutOfMemory, ShadowError
from shadow_core.in_engine.memory.arena import Arena, too_little
from shadow_core.in_engine.memory.lease import Lease
from shadow_core.in_engine.memory.tensors import storage_at
from shadow_core.pages.backend import PAGE, Backend, round_up

# A segment up to this size that holds no parameter may be a buffer that the model writes to.
BUFFER_LIMIT = 128 << 20

_ALLOCATE = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
_FREE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _tensors(model: Any) -> list[tuple[str, Any]]:
    named = [*model.named_parameters(), *model.named_buffers()]
    for name, tensor in named:
        if tensor.is_meta and tensor.numel():
            raise ShadowError(f"the loader left {name} on the meta device, so it cannot be shared")
    return [(name, tensor) for name, tensor in named if tensor.numel()]


class Weights(Protocol):
    """One model's weights in one engine."""

    size: int
    pooled: int  # the bytes that torch believes it holds for them

    def loading(self) -> AbstractContextManager[None]:
        """The scope of the engine's loader, and of nothing else."""

    def allocations(self) -> str | None:
        """A digest of what the loader has allocated so far, where that can be known."""

    def layout(self, model: Any) -> str:
        """A digest of where each byte is. Engines with equal digests can share pages."""

    def share(self, model: Any) -> None: ...


class CudaWeights:
    """The writer loads into GMS pages. A reader loads into scratch, at almost no cost in memory.

    torch keeps tensors of up to 1 MiB in segments of their own. Those hold scales and indexes
    that loaders compute with, and workspaces that kernels write, so they are real and private in
    each engine. GMS keeps them as the writer's loader left them.
    """

    def __init__(self, backend: Backend, lease: Lease, name: str) -> None:
        self._backend, self._lease, self._name = backend, lease, name
        self._writer = lease.facts is None
        self._small, self._large = Arena(backend), Arena(backend)
        self._segments: dict[int, tuple[Arena, str]] = {}
        self._error: Exception | None = None
        self.size = self.pooled = 0
        # The pool is never entered again, so what torch frees stays unused until `share`.
        self._callbacks = _ALLOCATE(self._allocate), _FREE(lambda *_: None)
        addresses = (ctypes.cast(callback, ctypes.c_void_p).value for callback in self._callbacks)
        self._allocator = torch._C._cuda_customAllocator(*addresses)
        self._pool = torch.cuda.MemPool(self._allocator)

    @contextmanager
    def loading(self) -> Iterator[None]:
        try:
            with torch.cuda.use_mem_pool(self._pool):
                yield
        except torch.OutOfMemoryError:
            if self._error is None:
                raise
            raise self._error from None
        torch._C._cuda_clearCublasWorkspaces()  # one made in the pool would become read-only
        gc.collect()

    def _allocate(self, size: int, _device: int, _stream: int) -> int | None:
        arena, kind = (self._small, "s") if size <= PAGE else (self._large, "l")
        try:
            address, size = arena.take(size), round_up(size)
            page = f"{self._name}-{kind}{address - arena.base:x}"
            if self._writer:
                arena.map(address, size, self._lease.allocate(page, size), writable=True)
            elif arena is self._small:
                arena.map_private(address, size)
            else:
                arena.alias_scratch()
        except OutOfMemory:
            purpose = f"more weights, after {self._large.used - size} bytes of them"
            self._error = too_little(self._backend, size, purpose)
            return None
        except Exception as error:  # it cannot cross torch's C++, so `loading` raises it
            self._error = error
            return None
        self._segments[address] = arena, page
        return address

    def _live(self) -> list[Any]:
        segments = (segment for segment in self._pool.snapshot() if segment["allocated_size"])
        return sorted(segments, key=lambda segment: self._segments[segment["address"]][1])

    def allocations(self) -> str:
        blocks = [
            (self._segments[segment["address"]][1], block["size"], block["state"] == "inactive")
            for segment in self._live()
            for block in segment["blocks"]
        ]
        return _digest((self._small.used, self._large.used, blocks))

    def layout(self, model: Any) -> str:
        places = [
            (name, tensor.data_ptr() - arena.base, tuple(tensor.shape), str(tensor.dtype))
            for name, tensor in _tensors(model)
            for arena in (self._small, self._large)
            if 0 <= tensor.data_ptr() - arena.base < arena.used
        ]
        for name, tensor in model.named_parameters():
            inside = 0 <= tensor.data_ptr() - self._large.base < self._large.used
            if tensor.is_cuda and tensor.nbytes > BUFFER_LIMIT and not inside:
                raise ShadowError(f"the loader made {name} outside our pool, so it is not shared")
        return _digest((self.allocations(), places))

    def share(self, model: Any) -> None:
        parameters = [parameter.data_ptr() for parameter in model.parameters()]
        live = {segment["address"]: round_up(segment["total_size"]) for segment in self._live()}
        self.pooled = self._small.used + self._large.used
        self._small.clear()
        self._large.clear()
        window = Arena(self._backend)
        for address, (arena, page) in self._segments.items():
            if address not in live:
                if self._writer:
                    self._lease.free(page)
                continue
            size, fd = live[address], self._lease.pages[page].fd
            self.size += size
            has_parameter = any(address <= at < address + size for at in parameters)
            if arena is self._large and (has_parameter or size > BUFFER_LIMIT):
                arena.map(address, size, fd, writable=False)
            else:
                original = window.take(size)
                window.map(original, size, fd, writable=False)
                arena.map_private(address, size)
                self._backend.copy(address, original, size)
        window.clear()


class HostWeights:
    """torch's CPU allocator cannot be replaced, so parameters are moved after loading."""

    def __init__(self, backend: Backend, lease: Lease, name: str) -> None:
        self._backend, self._lease, self._name = backend, lease, name
        self.size = self.pooled = 0

    @contextmanager
    def loading(self) -> Iterator[None]:
        yield

    def allocations(self) -> None:
        return None

    def layout(self, model: Any) -> str:
        return _digest([(name, tuple(t.shape), str(t.dtype)) for name, t in _tensors(model)])

    def share(self, model: Any) -> None:
        views: dict[int, list[Any]] = {}
        for parameter in model.parameters():
            if parameter.numel():
                views.setdefault(parameter.untyped_storage().data_ptr(), []).append(parameter)
        sizes = [group[0].untyped_storage().nbytes() for group in views.values()]
        self.size = round_up(sum(round_up(size, 64) for size in sizes) or 1)
        writer = self._lease.facts is None
        if writer:
            self._lease.allocate(self._name, self.size)
        fd = self._lease.pages[self._name].fd
        base = address = self._backend.reserve(self.size)
        self._backend.map(base, self.size, fd, writable=writer)
        for (source, group), size in zip(views.items(), sizes, strict=True):
            if writer:
                self._backend.copy(address, source, size)
            storage = storage_at(address, size, group[0].device)
            for view in group:
                moved = torch.empty(0, dtype=view.dtype)
                view.data = moved.set_(storage, view.storage_offset(), view.shape, view.stride())
            address += round_up(size, 64)
        self._backend.map(base, self.size, fd, writable=False)
