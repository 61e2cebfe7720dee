"""What the bytes of a loaded model show: whether they are data, addresses, or have changed."""

from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from shadow_core.in_engine.memory.tensors import storage_at

LOWEST_ADDRESS = 1 << 40  # below this a word is likelier to be two small numbers
_ROW = 64  # words
_HEAD = 512  # words
_EMPTY = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)


class Span(NamedTuple):
    address: int
    size: int


def words(span: Span, device: Any) -> Any:
    whole = span.size // 8 * 8
    empty = torch.empty(0, dtype=torch.int64, device=device)
    return empty.set_(storage_at(span.address, whole, device)) if whole else empty


def checksum(data: Any) -> int:
    """It also changes when words swap places."""
    cut = len(data) // _ROW * _ROW
    rows = data[:cut].view(-1, _ROW)
    sums = torch.cat([rows.sum(0), rows.sum(1), data[cut:]])
    return int((sums * torch.arange(1, 2 * len(sums), 2, device=data.device)).sum())


def fill_of(data: Any) -> int | None:
    """The value of every word, if they are all the same."""
    low, high = map(int, torch.aminmax(data)) if len(data) else (0, 0)
    return low if low == high else None


def address_space() -> list[int]:
    """Where each range of this process's addresses, its GPUs' included, begins and ends."""
    edges: list[int] = []
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            begin, end = (int(edge, 16) for edge in line.split()[0].split(b"-"))
            if begin >= LOWEST_ADDRESS and end < 1 << 62:
                edges = [*edges[:-1], end] if edges[-1:] == [begin] else [*edges, begin, end]
    return edges


def are_addresses(data: Any, space: list[int]) -> Any:
    return torch.bucketize(data, data.new_tensor(space), right=True) % 2 == 1


def is_address_table(data: Any, space: list[int]) -> bool:
    head = data[:_HEAD].cpu()
    return bool(head.any() and are_addresses(head[head != 0], space).all())


def take_over(own: Any, own_space: list[int], theirs: Any, their_space: list[int]) -> None:
    """Copy another engine's words, except where each engine has an address of its own."""
    both = are_addresses(own, own_space) & are_addresses(theirs, their_space)
    own.copy_(torch.where(both, own, theirs))


class ZeroedEmpties(TorchFunctionMode):  # type: ignore[misc]
    """Otherwise a workspace could have a freed tensor's bytes, and be taken for data."""

    def __init__(self, active: bool) -> None:
        super().__init__()
        self._active = active

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if self._active and function in _EMPTY and type(result) is torch.Tensor and result.is_cuda:
            result.untyped_storage().fill_(0)
        return result
