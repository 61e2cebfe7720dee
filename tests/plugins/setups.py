"""How to start each real engine on the CPU, and how it spells a request's extras."""

from types import MappingProxyType

from tests.harness import program

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE = 600
ENV = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",  # its threads spin, which is ruinous beside a starting engine
    "SGLANG_FORCE_STREAM_INTERVAL": "2",  # or a short unstreamed answer has no tokens to continue
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


def vllm(model=CHAT_MODEL):
    flags = "--host 127.0.0.1 --enforce-eager --dtype float32 --max-model-len 1024 --block-size 32"
    flags += " --kv-cache-memory-bytes 268435456 --enable-prompt-tokens-details"
    return [program("vllm", "vllm"), "serve", model, *flags.split()]


def sglang(model=CHAT_MODEL):
    flags = "--host 127.0.0.1 --device cpu --dtype float32 --context-length 1024 --sleep-on-idle"
    flags += " --max-total-tokens 8192 --cuda-graph-backend-prefill disabled --enable-cache-report"
    return [
        program("sglang", "python"),
        "-m",
        "sglang.launch_server",
        "--model-path",
        model,
        *flags.split(),
    ]


class Vllm:
    name = "vllm"
    flush = "/reset_prefix_cache"
    penalties_ignore_batching = True
    chat_fields = MappingProxyType({})

    def command(self):
        # The grammar applies inside reasoning too, so that a test can dictate a whole answer.
        structured = '{"reasoning_parser": "olmo3", "enable_in_reasoning": true}'
        parsers = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
        return [*vllm(), *parsers, "--structured-outputs-config", structured]

    def regex(self, pattern):
        return {"structured_outputs": {"regex": pattern}}


class Sglang:
    name = "sglang"
    flush = "/flush_cache"
    penalties_ignore_batching = False  # stock 0.5 counts a token a step late, or not, by its batch
    # A grammar waits for the end of any reasoning that the template is thought to have begun.
    chat_fields = MappingProxyType({"chat_template_kwargs": {"enable_thinking": False}})

    def command(self):
        parsers = "--tool-call-parser qwen --reasoning-parser qwen3"
        return [*sglang(), *parsers.split()]

    def regex(self, pattern):
        return {"regex": pattern}


ENGINES = [Vllm(), Sglang()]
