class KvCacheConfig:
    max_gpu_total_bytes: int = 0
