"""From a device's name to its kind of memory."""

from shadow_core.pages.backend import HOST, Backend
from shadow_core.pages.host import HostBackend


def open_backend(device: str) -> Backend:
    """`device` is `host` or a GPU's UUID."""
    if device == HOST:
        return HostBackend()
    from shadow_core.pages.cuda import CudaBackend

    return CudaBackend(device)
