"""Every hook inside a TensorRT-LLM engine. docs/engines.md has the source they were read from."""

from shadow_core.in_engine.hooks import Hook, Hooks
from shadow_core.in_engine.keeper_link import guarded
from shadow_core.in_engine.streams import frontend
from shadow_plugins.trtllm import command, executor

ROUTES = frontend.Routes(refused={"/release_memory", "/resume_memory", "/update_weights"})

_EXECUTOR = "tensorrt_llm._torch.pyexecutor"

HOOKS = Hooks(
    "tensorrt_llm",
    command.CHECKED,
    [
        frontend.hook(ROUTES),
        Hook("tensorrt_llm.executor.base_worker:BaseWorker.setup_engine", guarded, ("self",)),
        Hook(
            f"{_EXECUTOR}.model_loader:ModelLoader.load",
            executor.load_model,
            ("self", "checkpoint_dir", "checkpoint_loader"),
        ),
        Hook(
            f"{_EXECUTOR}._util:KvCacheCreator._cal_max_memory",
            executor.kv_budget,
            ("self", "peak_memory", "total_gpu_memory", "fraction", "allocated_bytes"),
        ),
        Hook(
            f"{_EXECUTOR}._util:KvCacheCreator.build_managers",
            executor.build_kv,
            ("self", "resources", "estimating_kv_cache"),
        ),
    ],
)
