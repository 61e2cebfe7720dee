"""One copy of the weights: every engine runs its own loader, and then the pages are swapped.

No tensor is looked up by name, so tied, quantised and expert weights need no special case. What is
shared is read-only, so only what is known never to be written may be shared: it holds data from
the checkpoint, and the first engine's checks left it as it was. All else is private.
"""

import hashlib
from contextlib import AbstractContextManager
from typing import Any, Protocol

from shadow_core.base.errors import ShadowError


class Weights(Protocol):
    """One model's weights in one engine. The first engine is their writer."""

    size: int
    private: int  # the part of that size which each engine holds for itself
    pooled: int  # the bytes that torch believes it holds for them

    def loading(self) -> AbstractContextManager[None]:
        """The scope of the engine's loader, and of nothing else."""

    def reading(self) -> None:
        """The model is built, and its checkpoint is about to be read."""

    def allocations(self) -> str | None:
        """A digest of what the loader has allocated so far, where that can be known."""

    def layout(self, model: Any) -> str:
        """A digest of where each byte is. Engines with equal digests can share pages."""

    def share(self, model: Any) -> None:
        """A later engine takes the first's pages. The first notes what its own hold."""

    def has_addresses(self) -> bool:
        """Whether the loader left any, which each engine must then work out for itself."""

    def seal(self) -> Any:
        """For the writer, once it has run the model. Returns what later engines are made with."""


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def tensors_of(model: Any) -> list[tuple[str, Any]]:
    named = [*model.named_parameters(), *model.named_buffers()]
    for name, tensor in named:
        if tensor.is_meta and tensor.numel():
            raise ShadowError(f"the loader left {name} on the meta device, so it cannot be shared")
    return [(name, tensor) for name, tensor in named if tensor.numel()]
