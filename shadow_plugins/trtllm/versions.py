"""All that differs between the versions of TensorRT-LLM."""

CHECKED: tuple[str, ...] = ()  # it has run against none

# Where --grpc starts its server. Older versions have none of them.
LAUNCH_GRPC = (
    "tensorrt_llm.commands.serve:launch_grpc_server"
    "|tensorrt_llm.grpc.smg.server:launch_smg_server"
    "|tensorrt_llm.grpc.openengine.server:launch_server"
)
