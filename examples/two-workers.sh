#!/usr/bin/env bash
# Two workers behind sglang-router, on the CPU engine that the tests use. Ctrl-C stops them all.
#
#   examples/two-workers.sh [MODEL]
#   curl localhost:30000/v1/completions -H 'Content-Type: application/json' \
#     -d '{"model": "distilbert/distilgpt2", "prompt": "Once"}'
#   .venvs/vllm/bin/shadow-engine drill --dir results/worker-8001
set -euo pipefail
model=${1:-distilbert/distilgpt2}
if [[ -d $model ]]; then model=$(realpath "$model"); fi
cd "$(dirname "$0")/.."
make .venvs/vllm/.installed .venvs/routers/.installed
.venvs/vllm/bin/python scripts/download_model.py "$model"
unset PYTHONDONTWRITEBYTECODE
export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_CPU_OMP_THREADS_BIND=nobind OMP_NUM_THREADS=1
trap 'kill $(jobs -p); wait' EXIT

.venvs/routers/bin/python -m sglang_router.launch_router \
  --host 127.0.0.1 --port 30000 --prometheus-host 127.0.0.1 &

for port in 8001 8002; do
  .venvs/vllm/bin/vllm serve "$model" --host 127.0.0.1 --port $port \
    --enforce-eager --dtype float32 --max-model-len 1024 --kv-cache-memory-bytes 268435456 \
    --shadow-engine --shadow-dir results/worker-$port --shadow-router http://127.0.0.1:30000 &
done
wait -n
