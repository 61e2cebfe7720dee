"""Run by SGLang's Python: pools that no CPU can use lie in our memory, and their fate is right."""

import ctypes
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt import runtime_context
from sglang.srt.layers.quantization.fp4_kv_cache_quant_method import FP4MXBlock16KVCacheMethod
from sglang.srt.mem_cache import memory_pool as made

from shadow_core.in_engine.hooks import Hooks
from shadow_core.in_engine.memory.rank import Rank
from shadow_plugins.sglang import keepable, patches, versions, worker
from tests.plugins.sglang_pages import parts_of, scheduler_of

SIZE, PAGE = 256, 64
COMMON = {"layer_num": 2, "device": "cpu", "enable_memory_saver": False}
PLAIN = COMMON | {"head_num": 1, "head_dim": 64}
LATENT = COMMON | {"kv_lora_rank": 64, "qk_rope_head_dim": 64}
INDEXED = LATENT | {"index_head_dim": 128, "kv_cache_dim": 128}


class Memory:
    def __init__(self):
        self.size, self.taken = 0, {}

    def take(self, size):
        self.size += size
        buffer = ctypes.create_string_buffer(size)
        self.taken[ctypes.addressof(buffer)] = buffer
        return ctypes.addressof(buffer)


def fate_of(kind, options):
    rank = SimpleNamespace(kv=Memory(), on_gpu=False, _link=mock.Mock())
    rank.kv_allocation = Rank.kv_allocation.__get__(rank)
    worker.rank, worker.pools = rank, []
    pool = kind(SIZE, PAGE, dtype=torch.bfloat16, **options)
    storages = {tensor.untyped_storage().data_ptr() for tensor in worker.kv_tensors([pool])}
    assert worker.pools == [pool] and storages == rank.kv.taken.keys(), kind
    allocator, tree, *_ = parts_of(PAGE, SIZE, windowed=False, bigram=False)
    allocator.get_kvcache = lambda: pool
    return keepable.why_not(scheduler_of(allocator, tree), [pool], []) or "kept"


def main():
    cases = [
        (made.DSATokenToKVPool, INDEXED, "kept"),
        (made.MHATokenToKVPool, PLAIN | {"quant_method": FP4MXBlock16KVCacheMethod()}, "dtype"),
        (made.MHATokenToKVPoolFP4, PLAIN, "FP4"),
        (made.MHATokenToKVPoolMXFP8, PLAIN, "MXFP8"),
        (made.MLATokenToKVPoolFP4, LATENT, "FP4"),
    ]
    if versions.before_1_0():
        cases.append((made.PageMajorMHATokenToKVPool, PLAIN, "PageMajor"))
    else:  # a pipeline's stage may have no layer with an index of its own
        cases.append((made.DSATokenToKVPool, INDEXED | {"skip_topk_layers": [True] * 2}, "kept"))
    table = [hook for hook in patches.table() if hook.wrapper is worker.allocate_kv]
    Hooks("sglang", [], table).install()
    with runtime_context.get_context().override_server_args():
        for kind, options, said in cases:
            fate = fate_of(kind, options)
            assert fate == said or (said != "kept" and said in fate), (kind, fate)


if __name__ == "__main__":
    main()
