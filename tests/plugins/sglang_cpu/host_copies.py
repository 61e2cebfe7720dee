"""The hierarchical cache's kernels, streams and events, for the CPU.

If $BRAKES/die-in-a-copy exists, the next copy to the host dies between the keys and the values.
"""

import os
import signal
from contextlib import nullcontext
from pathlib import Path

import torch

from tests.plugins.instant_device import Done

_POOL = "sglang.srt.mem_cache.pool_host.mha:MHATokenToKVPoolHost"


def _make(original, *args, **kwargs):
    torch.cpu.Stream = torch.cpu.Event = torch.cpu.current_stream = Done
    torch.cpu.stream = nullcontext
    original(*args, **kwargs)


def _offload(_, host, device, host_slots, slots, *__):
    for layer, keys in enumerate(device.k_buffer):
        host.k_data_refs[layer][host_slots] = keys[slots]
    if (order := Path(os.environ["BRAKES"], "die-in-a-copy")).exists():
        order.unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    for layer, values in enumerate(device.v_buffer):
        host.v_data_refs[layer][host_slots] = values[slots]


def _load(_, host, device, host_slots, slots, layer, *__, **___):
    device.k_buffer[layer][slots] = host.k_data_refs[layer][host_slots]
    device.v_buffer[layer][slots] = host.v_data_refs[layer][host_slots]


WRAPPERS = {
    "sglang.srt.mem_cache.pool_host.common:_cuda_host_register": lambda *_: None,
    f"{_POOL}.__init__": _make,
    f"{_POOL}.backup_from_device_all_layer": _offload,
    f"{_POOL}.load_to_device_per_layer": _load,
}
