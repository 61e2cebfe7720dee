"""Every hook inside an SGLang engine. `command.CHECKED` has the versions they were checked against.

They do not go through SGLang's own registry, which logs a hook that fails and goes on.
"""

from shadow_core.in_engine import process_groups
from shadow_core.in_engine.hooks import Hook, Hooks
from shadow_core.in_engine.keeper_link import guarded
from shadow_core.in_engine.streams import frontend
from shadow_core.in_engine.streams.changes import Change
from shadow_plugins.sglang import command, resume, runner, scheduler, streams

_REFUSED = """
    /update_weights_from_disk /update_weights_from_tensor /update_weights_from_distributed
    /update_weights_from_ipc /init_weights_update_group /update_weight_version /weights_checker
    /release_memory_occupation /resume_memory_occupation /pause_generation /continue_generation
    /load_lora_adapter_from_tensors /open_session /set_internal_state /add_external_corpus
"""

ROUTES = frontend.Routes(
    continued={"/generate", "/v1/completions", "/v1/chat/completions"},
    refused=set(_REFUSED.split()),
    replayed={
        "/load_lora_adapter": Change("lora_name"),
        "/unload_lora_adapter": Change("lora_name", removes=True),
    },
)

_MANAGER = "sglang.srt.managers.tokenizer_manager:TokenizerManager"
_SCHEDULER = "sglang.srt.managers.scheduler:Scheduler"
_RUNNER = "sglang.srt.model_executor.model_runner"
_CACHE = "sglang.srt.mem_cache"

HOOKS = Hooks(
    "sglang",
    command.CHECKED,
    [
        # The HTTP server.
        frontend.hook(ROUTES),
        Hook(f"{_MANAGER}.generate_request", streams.generate, ("self", "obj")),
        Hook(f"{_MANAGER}._tokenize_texts", streams.tokenize, ("self", "texts"), fires=False),
        Hook(f"{_MANAGER}._send_one_request", streams.send_one, ("self", "tokenized_obj")),
        Hook(f"{_MANAGER}._send_batch_request", streams.send_batch, fires=False),
        Hook(f"{_MANAGER}._handle_batch_output", streams.note_unstreamed, ("self", "recv_obj")),
        # The scheduler.
        Hook(f"{_SCHEDULER}.__init__", guarded),
        Hook(f"{_SCHEDULER}.run_event_loop", scheduler.run_loop),
        Hook(f"{_SCHEDULER}.process_input_requests", scheduler.take_requests),
        Hook(f"{_SCHEDULER}.run_batch", scheduler.run_batch, ("self", "batch")),
        Hook(f"{_SCHEDULER}.process_batch_result", scheduler.finish_batch, ("self", "batch")),
        Hook(f"{_SCHEDULER}._add_request_to_queue", resume.restore_request, ("self", "req")),
        # The model runner, in the scheduler's process.
        process_groups.HOOK,
        Hook(f"{_RUNNER}:ModelRunner.__init__", runner.start),
        Hook(f"{_RUNNER}:load_model_with_memory_saver", runner.load_model),
        Hook(
            "sglang.srt.model_loader.loader:DefaultModelLoader.load_weights_and_postprocess",
            runner.load_weights,
            ("model",),
            fires=False,
        ),
        Hook(
            f"{_CACHE}.kv_cache_configurator:KVCacheConfigurator._profile_available_bytes",
            runner.kv_budget,
            ("self", "pre_model_load_memory"),
        ),
        Hook(
            f"{_CACHE}.memory_pool:MHATokenToKVPool._create_buffers_normal",
            runner.allocate_kv,
            fires=False,
        ),
        Hook(
            f"{_CACHE}.memory_pool:MLATokenToKVPool._create_buffers",
            runner.allocate_kv,
            fires=False,
        ),
    ],
)
