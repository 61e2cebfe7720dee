"""Kill one of two ranks in each layout, and print its pause beside the stock engine's step.

    python -m benchmarks.layouts vllm -- vllm serve {} --kv-cache-memory-bytes 2000000000 ...

`{}` is the model's folder. The layouts start side by side on two GPUs, so the command must leave
room for all. `hosts` is two commands on loopback.
"""

from benchmarks import trials
from benchmarks.trials import Case

VLLM = {
    "single": Case("experts"),
    "tensor": Case("experts", "-tp 2"),
    "expert": Case("experts", "-tp 2 --enable-expert-parallel"),
    "data": Case("dense", "-dp 2"),
    "data-expert": Case("experts", "-dp 2 --enable-expert-parallel"),
    "pipeline": Case("experts", "-pp 2"),
    "context": Case("latent", "-tp 2 --decode-context-parallel-size 2"),
    "hosts": Case("experts", "-tp 2 --nnodes 2 --master-port {port}", "--node-rank 1 --headless"),
}
SGLANG = {
    "single": Case("experts"),
    "tensor": Case("experts", "--tp-size 2"),
    "expert": Case("experts", "--tp-size 2 --ep-size 2"),
    "data": Case("experts", "--dp-size 2"),
    "data-expert": Case("experts", "--tp-size 2 --dp-size 2 --enable-dp-attention"),
    "pipeline": Case("experts", "--pp-size 2"),
    "hosts": Case(
        "experts", "--tp-size 2 --nnodes 2 --dist-init-addr 127.0.0.1:{port}", "--node-rank 1"
    ),
}
COLUMNS = {"Stock step": "{step_ms:.1f} ms"}

if __name__ == "__main__":
    trials.main(__doc__, "layout", {"vllm": VLLM, "sglang": SGLANG}, COLUMNS)
