"""A plugin with which vLLM 0.32 runs a tiny DeepSeek V4 on any CPU that has AVX-512 for bfloat16.

Its attention, compressors and caches are vLLM's own.
"""

import functools
import os
from collections import defaultdict
from unittest import mock

import torch

from shadow_core.in_engine.hooks import Hook, Hooks

_ROUTER = "vllm.model_executor.layers.fused_moe.router.cpu_router"


def _as_if_with_amx(original, *args):
    """Without AMX vLLM turns the prefix cache off, though its kernels run."""
    with mock.patch("torch.cpu._is_amx_tile_supported", lambda: True):
        original(*args)


def _choose_all_experts(_, scores, *options):
    """The kernel takes only the real models' numbers of them."""
    tokens, experts = scores.shape
    return scores.float().softmax(-1), torch.arange(experts, dtype=torch.int32).repeat(tokens, 1)


@functools.cache
def register():
    os.environ["TRITON_INTERPRET"] = "1"  # for the kernels that describe a batch
    import triton
    from vllm import triton_utils

    triton_utils.triton, triton_utils.tl = triton, triton.language
    wrappers = {
        "vllm.platforms.cpu:CpuPlatform.check_and_update_config": _as_if_with_amx,
        f"{_ROUTER}:biased_topk_cpu": _choose_all_experts,
        "vllm.models.deepseek_v4.cpu.cpu_mla:DeepseekV4CPUSparseSWAMetadataBuilder"
        ".build_tile_scheduler": lambda *_: defaultdict(lambda: None),  # which lacks a key
    }
    Hooks("vllm", [], [Hook(*pair) for pair in wrappers.items()]).install()
