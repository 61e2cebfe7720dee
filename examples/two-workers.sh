#!/usr/bin/env bash
# Two workers behind sglang-router, on the CPU engine that the tests use. Ctrl-C stops them all.
#
#   examples/two-workers.sh
#   curl localhost:30000/v1/completions -H 'Content-Type: application/json' \
#     -d '{"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "prompt": "Once"}'
#   .venvs/vllm/bin/shadow-engine drill --dir results/worker-8001
set -euo pipefail
cd "$(dirname "$0")/.."
make .venvs/vllm/.installed .venvs/routers/.installed
export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_CPU_OMP_THREADS_BIND=nobind OMP_NUM_THREADS=1
trap 'kill $(jobs -p); wait' EXIT

.venvs/routers/bin/python -m sglang_router.launch_router \
  --host 127.0.0.1 --port 30000 --prometheus-host 127.0.0.1 &

for port in 8001 8002; do
  .venvs/vllm/bin/vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 --port $port \
    --enforce-eager --dtype float32 --max-model-len 1024 --kv-cache-memory-bytes 268435456 \
    --shadow-engine --shadow-dir results/worker-$port --shadow-router http://127.0.0.1:30000 &
done
wait -n
