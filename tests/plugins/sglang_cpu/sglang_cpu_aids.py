"""A plugin with which SGLang runs more kinds of model on the CPU, and one rank can be damaged.

It stands in only for kernels. If $BRAKES/damage-PID names a slot, that process's next step writes
over it, in the window's pool where there is one. If $BRAKES/hang-PID exists, that step never ends.
While $BRAKES/hold exists, a prefill engine sends a prompt's KV but not its first token.
"""

import functools
import os
import time
from collections import defaultdict
from pathlib import Path

import torch

from shadow_core.in_engine.hooks import Hook, Hooks
from shadow_plugins.sglang import versions, worker
from tests.plugins.sglang_cpu import drafting, host_copies, other_pools

_GROUP = "sglang.srt.distributed.parallel_state:GroupCoordinator"
_NATIVE = "sglang.srt.layers.attention.torch_native_backend:TorchNativeAttnBackend"


def allocate_without_triton():
    """1.0 has such code of its own."""
    from sglang.srt.mem_cache.allocator import paged

    def extend(starts, ends, last, free, slots, _, page):
        paged.alloc_extend_naive(starts, ends, last, free, slots, page, "cpu")

    def decode(ends, *rest):
        extend(ends - 1, ends, *rest)

    if versions.before_1_0():
        paged.alloc_extend_kernel = defaultdict(lambda: extend)  # whatever the grid
        paged.alloc_decode_kernel = defaultdict(lambda: decode)


def _attend(original, backend, query, output, keys, values, table, *args, **kwargs):
    """The stock code writes a window's KV at that pool's slots, but reads it at the full pool's."""
    if backend.use_sliding_window_kv_pool and kwargs["sliding_window_size"] is not None:
        table = backend.token_to_kv_pool.full_to_swa_index_mapping[table]
    return original(backend, query, output, keys, values, table, *args, **kwargs)


def _mix_experts(original, layer, inputs, chosen, *args):
    """Another rank's experts have the number -1."""
    weights, numbers = chosen.topk_weights, chosen.topk_ids
    outputs = 0
    for n in range(numbers.shape[1]):
        weight, number = weights[:, n, None], numbers[:, n, None]
        one = chosen._replace(topk_weights=weight * (number >= 0), topk_ids=number.clamp(min=0))
        outputs += original(layer, inputs, one, *args)
    return outputs


def _convolve(inputs, state, weight, bias):
    """One sequence's channels, which follow those in its state."""
    both = torch.cat([state.to(inputs.dtype), inputs], dim=1)
    state.copy_(both[:, -state.shape[1] :])
    return torch.nn.functional.conv1d(both, weight[:, None], bias, groups=len(weight))


def _convolve_prompts(_, inputs, weight, bias, query_start_loc, cache_indices, **given):
    states, parts = given["conv_states"], inputs.split(query_start_loc.diff().tolist(), dim=1)
    states[cache_indices[~given["has_initial_state"]].long()] = 0
    pairs = zip(parts, cache_indices.tolist(), strict=True)
    return torch.cat([_convolve(part, states[n], weight, bias) for part, n in pairs], dim=1)


def _convolve_tokens(_, inputs, states, weight, bias, activation, conv_state_indices):
    pairs = zip(inputs[:, :, None], conv_state_indices.tolist(), strict=True)
    return torch.stack([_convolve(token, states[n], weight, bias)[:, 0] for token, n in pairs])


def _copy_rows(_, target, source, dimension, start, count, starts_in_source):
    """A replica's rows, to or from those of all replicas."""
    start, count = int(start), int(count)
    if starts_in_source:
        count = min(count, len(target))
        target[:count] = source[start : start + count]
    else:
        count = min(count, len(source))
        target[start : start + count] = source[:count]


def _unpinned(original, *args, pin_memory=False, **kwargs):
    return original(*args, **kwargs)


def _run_batch(original, scheduler, *args, **kwargs):
    if (order := Path(os.environ["BRAKES"], f"damage-{os.getpid()}")).exists():
        allocator = scheduler.token_to_kv_pool_allocator
        pool = getattr(allocator, "swa_attn_allocator", allocator).get_kvcache()
        other_pools.place_of(pool, int(order.read_text())).add_(100)
        order.unlink()
    if Path(os.environ["BRAKES"], f"hang-{os.getpid()}").exists():
        time.sleep(3600)
    if "NAN_ON_SCRATCH" in os.environ and not worker.rank.kv.is_real:
        scheduler.token_to_kv_pool_allocator.get_kvcache().v_buffer[-1].fill_(torch.nan)
    return original(scheduler, *args, **kwargs)


def _make_agent(original, agent, *args, **kwargs):
    """SGLang tells NIXL that its KV is on a GPU."""
    original(agent, *args, **kwargs)
    agent.nixl_mems["VRAM"] = agent.nixl_mems["DRAM"]


def _finish_transfer(original, *args, **kwargs):
    if (hold := Path(os.environ["BRAKES"], "hold")).exists():
        hold.write_text("held")
    while hold.exists():
        time.sleep(0.01)
    return original(*args, **kwargs)


def _start_scheduler(original, *args, **kwargs):
    allocate_without_triton()
    if "TRITON_INTERPRET" in os.environ:
        drafting.choose_triton()
    original(*args, **kwargs)


@functools.cache
def register():
    wrappers = drafting.WRAPPERS | host_copies.WRAPPERS | other_pools.WRAPPERS
    wrappers |= {
        "sglang.srt.managers.scheduler:Scheduler.__init__": _start_scheduler,
        "sglang.srt.managers.scheduler:Scheduler.run_batch": _run_batch,
        f"{_NATIVE}._run_sdpa_forward_extend": _attend,
        f"{_NATIVE}._run_sdpa_forward_decode": _attend,
        f"{_NATIVE}.get_cuda_graph_seq_len_fill_value": lambda *_: 1,
        "sglang.srt.layers.moe.fused_moe_native:moe_forward_native": _mix_experts,
        "sglang.srt.layers.moe.token_dispatcher.standard:get_device": lambda *_: "cpu",
        "nixl_cu13._api:nixl_agent.__init__": _make_agent,
        "sglang.srt.disaggregation.nixl.conn:NixlKVManager.send_aux": _finish_transfer,
        "sglang.srt.models.lfm2:causal_conv1d_fn": _convolve_prompts,
        "sglang.srt.models.lfm2:causal_conv1d_update": _convolve_tokens,
    }
    if versions.before_1_0():
        wrappers |= {
            "torch:tensor": _unpinned,
            "sglang.srt.layers.dp_attention:memcpy_triton": _copy_rows,
            f"{_GROUP}.all_gather_into_tensor": lambda _, g, *args: g._all_gather_into_tensor(
                *args
            ),
            f"{_GROUP}.reduce_scatter_tensor": lambda _, g, *args: g._reduce_scatter_tensor(*args),
        }
    Hooks("sglang", [], [Hook(*pair) for pair in wrappers.items()]).install()
