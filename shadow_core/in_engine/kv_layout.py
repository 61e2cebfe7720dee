"""How an engine lays out its KV cache, in a form that two engines can compare."""

import hashlib
from collections.abc import Iterable
from typing import Any


def tensors_in(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in tensors_in(part)]
    return [value] if hasattr(value, "storage_offset") and value.numel() else []


def describe(parts: Iterable[tuple[str, Any]]) -> list[str]:
    """`parts` pairs a kernel's name with the tensors that it keeps KV in, in the layers' order."""
    kinds, places = [], []
    storages: dict[int, int] = {}
    for kernel, value in parts:
        for tensor in tensors_in(value):
            kinds.append(f"{kernel} {tensor.dtype} {[*tensor.shape]} strides {[*tensor.stride()]}")
            storage = storages.setdefault(tensor.untyped_storage().data_ptr(), len(storages))
            places.append((kinds[-1], storage, tensor.storage_offset()))
    order = hashlib.sha256(repr(places).encode()).hexdigest()[:8]
    return [*dict.fromkeys(kinds), f"{len(places)} tensors in the order {order}"]
