"""Weights on a GPU: the engine's loader runs in a torch memory pool whose segments are ours."""

import ctypes
import gc
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import msgspec
import torch

from shadow_core.base.errors import OutOfMemory, ShadowError
from shadow_core.in_engine.memory.arena import too_little
from shadow_core.in_engine.memory.contents import Span, ZeroedEmpties
from shadow_core.in_engine.memory.lease import Lease
from shadow_core.in_engine.memory.segments import Block, Plan, Segments
from shadow_core.in_engine.memory.weights import digest, tensors_of
from shadow_core.pages.backend import Backend, round_up

LARGEST_STRAY = 128 << 20  # of a parameter that a loader may make outside our pool

_ALLOCATE = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
_FREE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)


class CudaWeights:
    def __init__(self, backend: Backend, lease: Lease, name: str, sealed: Any) -> None:
        self._backend, self._writer = backend, sealed is None
        plan = None if self._writer else msgspec.convert(sealed, Plan, str_keys=True)
        device = torch.device("cuda", torch.cuda.current_device())
        self._segments = Segments(backend, lease, name, device, plan)
        self._error: Exception | None = None
        self.size = self.private = self.pooled = 0
        # The pool is never entered again, so what torch frees stays unused until `share`.
        self._callbacks = _ALLOCATE(self._allocate), _FREE(lambda *_: None)
        addresses = (ctypes.cast(callback, ctypes.c_void_p).value for callback in self._callbacks)
        self._allocator = torch._C._cuda_customAllocator(*addresses)
        self._pool = torch.cuda.MemPool(self._allocator)

    @contextmanager
    def loading(self) -> Iterator[None]:
        try:
            with torch.cuda.use_mem_pool(self._pool), ZeroedEmpties(active=self._writer):
                yield
        except torch.OutOfMemoryError:
            if self._error is None:
                raise
            raise self._error from None
        torch._C._cuda_clearCublasWorkspaces()  # each engine makes its own, outside the pool
        gc.collect()

    def _allocate(self, size: int, _device: int, _stream: int) -> int | None:
        try:
            address = self._segments.allocate(size)
        except OutOfMemory:
            purpose = f"more weights, after {self.pooled} bytes of them"
            self._error = too_little(self._backend, size, purpose)
            return None
        except Exception as error:  # it cannot cross torch's C++, so `loading` raises it
            self._error = error
            return None
        self.pooled += round_up(size)
        return address

    def _blocks(self) -> list[Block]:
        blocks = []
        for segment in self._pool.snapshot():
            whole = Span(address := segment["address"], round_up(segment["total_size"]))
            for block in segment["blocks"]:
                if block["state"] != "inactive":
                    blocks.append(Block(Span(address, block["requested_size"]), whole))
                address += block["size"]
        return sorted(blocks)

    def reading(self) -> None:
        with ThreadPoolExecutor(1) as elsewhere:  # the pool takes this thread's allocations alone
            elsewhere.submit(self._segments.note_built, self._blocks()).result()

    def allocations(self) -> str:
        place_of = self._segments.place_of
        return digest((self.pooled, [(place_of(b.span[0]), b.span.size) for b in self._blocks()]))

    def has_addresses(self) -> bool:
        return self._segments.has_addresses

    def layout(self, model: Any) -> str:
        place_of = self._segments.place_of
        places = [
            (name, place, tuple(tensor.shape), str(tensor.dtype))
            for name, tensor in tensors_of(model)
            if (place := place_of(tensor.data_ptr())) is not None
        ]
        for name, tensor in model.named_parameters():
            is_large = tensor.is_cuda and tensor.nbytes > LARGEST_STRAY
            if is_large and place_of(tensor.data_ptr()) is None:
                raise ShadowError(f"the loader made {name} outside our pool, so it is not shared")
        return digest((self.allocations(), places))

    def share(self, model: Any) -> None:
        self._segments.loaded(self._blocks(), (p.data_ptr() for p in model.parameters()))
        self.size, self.private = self._segments.size, self._segments.private

    def seal(self) -> Any:
        plan = self._segments.seal()
        self.private = self._segments.private
        return msgspec.to_builtins(plan, str_keys=True)
