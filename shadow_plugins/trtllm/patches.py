"""All that we patch in TensorRT-LLM."""

from shadow_core.in_engine.hooks import Hook
from shadow_plugins.trtllm import command, versions

_EXECUTOR = "tensorrt_llm._torch.pyexecutor"

# Without the key there are only these, and nothing that `table` imports is loaded.
COMMAND_LINE = [
    Hook(
        "tensorrt_llm.commands.serve:launch_server",
        command.launch_server,
        ("host", "port", "llm_args"),
    ),
    Hook(
        versions.LAUNCH_GRPC,
        command.launch_grpc_server,
        ("host", "port", "llm_args"),
        fires=False,
        optional=True,
    ),
]


def table() -> list[Hook]:
    from shadow_core.in_engine import metrics
    from shadow_core.in_engine.keeper_link import guarded
    from shadow_core.in_engine.streams import frontend
    from shadow_plugins.trtllm import server, worker

    return [
        *COMMAND_LINE,
        # The HTTP server.
        *frontend.hooks(server.ROUTES),
        metrics.HOOK,
        # The worker.
        Hook("tensorrt_llm.executor.base_worker:BaseWorker.setup_engine", guarded, ("self",)),
        Hook(
            f"{_EXECUTOR}.model_loader:ModelLoader.load",
            worker.load_model,
            ("self", "checkpoint_dir", "checkpoint_loader"),
        ),
        Hook(
            f"{_EXECUTOR}._util:KvCacheCreator._cal_max_memory",
            worker.kv_budget,
            ("self", "peak_memory", "total_gpu_memory", "fraction", "allocated_bytes"),
        ),
        Hook(
            f"{_EXECUTOR}._util:KvCacheCreator.build_managers",
            worker.build_kv,
            ("self", "resources", "estimating_kv_cache"),
        ),
    ]
