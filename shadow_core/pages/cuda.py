"""GPU pages through the CUDA virtual memory API."""

import uuid
from typing import Any

from cuda.bindings import driver

from shadow_core.base.errors import OutOfMemory, ShadowError, size_text
from shadow_core.pages.backend import PAGE

_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_ON_DEVICE = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE


def _call(name: str, *args: Any) -> Any:
    status, *values = getattr(driver, name)(*args)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemory(f"{name}: the GPU is out of memory")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise ShadowError(f"{name} failed with {status.name}")
    return values[0] if len(values) == 1 else values


def visible_gpus() -> list[str]:
    """UUIDs by CUDA ordinal, which is how torch numbers devices. Empty with no driver or GPU."""
    try:
        _call("cuInit", 0)
    except Exception:  # the bindings' versions raise different types for a missing driver
        return []
    devices = (_call("cuDeviceGet", n) for n in range(_call("cuDeviceGetCount")))
    return [f"GPU-{uuid.UUID(bytes=bytes(_call('cuDeviceGetUuid', d).bytes))}" for d in devices]


class CudaBackend:
    def __init__(self, device: str) -> None:
        gpus = visible_gpus()
        if device not in gpus:
            raise ShadowError(
                f"{device} is not among the visible GPUs: {', '.join(gpus) or 'none'}"
            )
        self.device = device
        self._ordinal = gpus.index(device)
        self._context: Any = None
        self._properties = driver.CUmemAllocationProp()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._properties.location.type = _ON_DEVICE
        self._properties.location.id = self._ordinal
        self._properties.requestedHandleTypes = _DESCRIPTOR
        # Only pages that were created so can be registered with a network card.
        rdma = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
        is_capable = _call("cuDeviceGetAttribute", rdma, _call("cuDeviceGet", self._ordinal))
        self._properties.allocFlags.gpuDirectRDMACapable = is_capable
        minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        granularity = _call("cuMemGetAllocationGranularity", self._properties, minimum)
        if PAGE % granularity:
            raise ShadowError(f"{device} has pages of {size_text(granularity)}, above {PAGE}")

    def create(self, size: int) -> int:
        handle = _call("cuMemCreate", size, self._properties, 0)
        try:
            return int(_call("cuMemExportToShareableHandle", handle, _DESCRIPTOR, 0))
        finally:
            _call("cuMemRelease", handle)

    def reserve(self, size: int) -> int:
        self._enter()
        return int(_call("cuMemAddressReserve", size, PAGE, 0, 0))

    def map(self, address: int, size: int, fd: int, writable: bool) -> None:
        self._enter()
        handle = _call("cuMemImportFromShareableHandle", fd, _DESCRIPTOR)
        try:
            _call("cuMemMap", address, size, 0, handle, 0)
        finally:
            _call("cuMemRelease", handle)
        flags = driver.CUmemAccess_flags
        access = driver.CUmemAccessDesc()
        access.location.type = _ON_DEVICE
        access.location.id = self._ordinal
        access.flags = (
            flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
            if writable
            else flags.CU_MEM_ACCESS_FLAGS_PROT_READ
        )
        _call("cuMemSetAccess", address, size, [access], 1)

    def unmap(self, address: int, size: int) -> None:
        self._enter()
        _call("cuMemUnmap", address, size)

    def zero(self, address: int, size: int) -> None:
        self._enter()
        _call("cuMemsetD32", address, 0, size // 4)
        self.synchronize()

    def copy(self, target: int, source: int, size: int) -> None:
        self._enter()
        _call("cuMemcpyDtoD", target, source, size)
        self.synchronize()

    def synchronize(self) -> None:
        self._enter()
        _call("cuCtxSynchronize")

    def memory(self) -> tuple[int, int]:
        self._enter()
        free, total = _call("cuMemGetInfo")
        return free, total

    def _enter(self) -> None:
        """Use torch's context in this thread. The service never comes here, so it has none."""
        if self._context is None:
            self._context = _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", self._ordinal))
        _call("cuCtxSetCurrent", self._context)
