#!/usr/bin/env bash
# A prefill and a decode worker with NIXL behind vllm-router, on the CPU engine that the tests use.
# Ctrl-C stops them all.
#
#   examples/prefill-decode.sh [MODEL]
#   curl localhost:30000/v1/completions -H 'Content-Type: application/json' \
#     -d '{"model": "distilbert/distilgpt2", "prompt": "Once"}'
#   .venvs/vllm/bin/shadow-engine switchover --dir results/worker-8001
set -euo pipefail
model=${1:-distilbert/distilgpt2}
if [[ -d $model ]]; then model=$(realpath "$model"); fi
cd "$(dirname "$0")/.."
make .venvs/{vllm,nixl,routers}/.installed
.venvs/vllm/bin/python scripts/download_model.py "$model"
unset PYTHONDONTWRITEBYTECODE
export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_CPU_OMP_THREADS_BIND=nobind OMP_NUM_THREADS=1
export UCX_TLS=tcp UCX_NET_DEVICES=lo VLLM_NIXL_SIDE_CHANNEL_HOST=127.0.0.1
trap 'kill $(jobs -p); wait' EXIT

.venvs/routers/bin/python -m vllm_router.launch_router \
  --host 127.0.0.1 --port 30000 --prometheus-host 127.0.0.1 \
  --vllm-pd-disaggregation --prefill http://127.0.0.1:8001 --decode http://127.0.0.1:8002 &

for port in 8001 8002; do
  PYTHONPATH=.venvs/nixl/site VLLM_NIXL_SIDE_CHANNEL_PORT=$((port + 100)) \
    .venvs/vllm/bin/vllm serve "$model" --host 127.0.0.1 --port $port \
    --enforce-eager --dtype float32 --max-model-len 1024 --kv-cache-memory-bytes 268435456 \
    --kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}' \
    --shadow-engine --shadow-dir results/worker-$port &
done
wait -n
