"""With these, TRITON_INTERPRET and the Triton backend, a CPU runs drafts that are one chain.

Attention is done in torch, since interpreting its kernels would take seconds for each step.
"""

import importlib

import torch


def _attend(queries, keys, values, scale):
    """The queries are those of the last keys."""
    visible = torch.ones(len(queries), len(keys), dtype=torch.bool).tril(len(keys) - len(queries))
    heads = (part.transpose(0, 1) for part in (queries, keys, values))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*heads, visible, scale=scale, enable_gqa=True).transpose(0, 1)


def _extend(_, queries, keys, values, out, old_keys, old_values, *rest, **__):
    starts, old_starts, slots, *_, scale = rest
    for n in range(len(starts) - 1):
        new, old = slice(starts[n], starts[n + 1]), slots[old_starts[n] : old_starts[n + 1]]
        both = (torch.cat([a[old], b[new]]) for a, b in ((old_keys, keys), (old_values, values)))
        out[new] = _attend(queries[new], *both, scale)


def _decode(_, queries, keys, values, out, starts, slots, *rest, **__):
    for n in range(len(queries)):
        own = slots[starts[n] : starts[n + 1]]
        out[n] = _attend(queries[n : n + 1], keys[own], values[own], rest[4])[0]


WRAPPERS = {
    "sglang.kernels.ops.attention.extend_attention:extend_attention_fwd": _extend,
    "sglang.kernels.ops.attention.decode_attention:decode_attention_fwd": _decode,
}


def choose_triton():
    """SGLang has Triton kernels for these, which it uses on Intel's GPUs."""
    kernels = (f"kernels.ops.speculative.{name}" for name in ("cache_locs", "spec_tree"))
    for name in ("srt.speculative.eagle_utils", *kernels):
        importlib.import_module(f"sglang.{name}")._is_xpu = True
