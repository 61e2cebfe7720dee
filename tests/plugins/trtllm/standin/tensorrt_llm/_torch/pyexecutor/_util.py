import torch

from tensorrt_llm.llmapi.llm_args import KvCacheConfig

TRIAL = 1 << 20


class KvCacheCreator:
    def __init__(self, model):
        self.device = model.head.weight.device
        self._kv_cache_config = KvCacheConfig()

    def build_managers(self, resources, estimating_kv_cache=False):
        size = TRIAL if estimating_kv_cache else self._kv_cache_config.max_gpu_total_bytes
        print("trial" if estimating_kv_cache else "real", "KV pool of", size)
        resources["kv"] = torch.empty(size // 4, device=self.device)

    def teardown_managers(self, resources):
        del resources["kv"]

    def _cal_max_memory(self, peak_memory, total_gpu_memory, fraction, allocated_bytes):
        return int((total_gpu_memory - peak_memory + allocated_bytes) * fraction)

    def configure_kv_cache_capacity(self):
        free, total = (
            torch.cuda.mem_get_info() if self.device.type == "cuda" else (1 << 28, 1 << 29)
        )
        budget = self._cal_max_memory(total - free, total, 0.1, TRIAL)
        self._kv_cache_config.max_gpu_total_bytes = budget
