"""What we rely on in TensorRT-LLM besides the targets of our hooks.

`shadow_core/in_engine/attributes.py` explains the notation.
"""

ATTRIBUTES = {
    "tensorrt_llm._torch.pyexecutor._util:KvCacheCreator": "_kv_cache_config",
    "tensorrt_llm._torch.pyexecutor.model_loader:ModelLoader": "llm_args",
    "tensorrt_llm.llmapi.llm_args:KvCacheConfig": "max_gpu_total_bytes",
    "tensorrt_llm.llmapi.llm_args:TorchLlmArgs": "dtype? revision? quant_config?",
    "tensorrt_llm.llmapi.llm_args:MoeConfig": "load_balancer?",
}
