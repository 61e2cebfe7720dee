"""torch tensors on memory that torch did not allocate."""

import ctypes
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.overrides import TorchFunctionMode

from shadow_core.base.errors import ShadowError
from shadow_core.pages.backend import HOST


def device_name(device: Any) -> str:
    """`host`, or the UUID of a torch device, which no CUDA_VISIBLE_DEVICES can confuse."""
    device = torch.device(device)
    if device.type == "cpu":
        return HOST
    if device.type != "cuda" or torch.version.hip:
        raise ShadowError(f"a shadow needs an NVIDIA GPU or the CPU, not {device}")
    from shadow_core.pages.cuda import visible_gpus

    index: int = torch.cuda.current_device() if device.index is None else device.index
    return visible_gpus()[index]


def storage_at(address: int, size: int, device: Any) -> Any:
    if device.type == "cpu":
        memory = (ctypes.c_char * size).from_address(address)
        return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    described = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    memory_view = SimpleNamespace(__cuda_array_interface__=described)
    return torch.as_tensor(memory_view, device=device).untyped_storage()


class Zeros(TorchFunctionMode):  # type: ignore[misc]
    """While active, each `torch.zeros` whose size in bytes is `wanted` lies where `take` says."""

    def __init__(self, on_gpu: bool, wanted: Callable[[int], bool], take: Callable[[int], int]):
        super().__init__()
        self._on_gpu, self._wanted, self._take = on_gpu, wanted, take

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is not torch.zeros:
            return function(*args, **kwargs)
        device = torch.device(kwargs.get("device") or torch.get_default_device())
        like = torch.empty(*args, **kwargs | {"device": "meta", "pin_memory": False})
        size = math.prod(like.shape) * like.element_size()
        if not size or (device.type == "cuda") != self._on_gpu or not self._wanted(size):
            return function(*args, **kwargs)
        address = self._take(size)
        storage = storage_at(address, size, device)
        if storage.data_ptr() != address:
            raise ShadowError("torch copied the KV memory in place of using it")
        return torch.empty(0, dtype=like.dtype, device=device).set_(
            storage, 0, like.shape, like.stride()
        )


class Columns(TorchFunctionMode):  # type: ignore[misc]
    """While active, each `torch.zeros` of host bytes is the next columns of a table, uncleared.

    They must use it up.
    """

    def __init__(self, table: NDArray[np.int8]) -> None:
        super().__init__()
        self._left = torch.from_numpy(table)

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_bytes = (kwargs.get("dtype"), kwargs.get("device")) == (torch.int8, "cpu")
        if function is not torch.zeros or not is_bytes:
            return function(*args, **kwargs)
        rows, width = args[0]
        taken, self._left = self._left[:, :width], self._left[:, width:]
        if taken.shape != (rows, width):
            raise ShadowError("the engine asks for more memory for offloading than it had planned")
        return taken

    def __exit__(self, kind: type[BaseException] | None, *rest: Any) -> None:
        super().__exit__(kind, *rest)
        if kind is None and self._left.numel():
            raise ShadowError("the engine made memory for offloading in a way that we do not cover")
