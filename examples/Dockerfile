# From the repository's root:
#   docker build -f examples/Dockerfile -t vllm-shadow .
#   docker run --gpus all --ipc host -p 8000:8000 vllm-shadow Qwen/Qwen3-8B --shadow-engine
ARG ENGINE=vllm/vllm-openai:v0.26.0
FROM ${ENGINE}

COPY pyproject.toml README.md /tmp/shadow-engine/
COPY shadow_core /tmp/shadow-engine/shadow_core
COPY shadow_plugins /tmp/shadow-engine/shadow_plugins
RUN python3 -m pip install --no-cache-dir /tmp/shadow-engine && rm -r /tmp/shadow-engine

ENTRYPOINT ["vllm", "serve"]
