"""The HTTP server's routes."""

from shadow_core.in_engine.streams import frontend
from shadow_core.in_engine.streams.frontend import Change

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
