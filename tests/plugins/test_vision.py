"""A vision model on a GPU. Run it in an environment that has vLLM's CUDA build."""

import base64
import io
import json
import os
import random
import subprocess
import sys

import pytest

from tests.harness import ROOT, Stream, request
from tests.plugins.setups import Stock

pytestmark = [pytest.mark.gpu, pytest.mark.engine, pytest.mark.extended]
# With this many tokens in a step, torch puts a buffer for image features beside the weights.
FLAGS = """
    --host 127.0.0.1 --served-model-name vision --max-num-batched-tokens 4096 --max-model-len 8192
    --max-num-seqs 16 --kv-cache-memory-bytes 2000000000 --gpu-memory-utilization 0.05
"""
CHAT = "/v1/chat/completions"
ENV = {"TORCH_COMPILE_DISABLE": "0"}


def about_an_image(seed, **fields):
    from PIL import Image

    picture = Image.frombytes("RGB", (320, 320), random.Random(seed).randbytes(3 * 320**2))
    picture.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "t900"}]
    messages = [{"role": "user", "content": content}]
    return {"model": "vision", "messages": messages, "temperature": 0, "ignore_eos": True, **fields}


def first_token(server, seed):
    body = about_an_image(seed, max_tokens=1, logprobs=True)
    with request(server.url + CHAT, body) as response:
        assert response.status == 200, response.read()
        (token,) = json.load(response)["choices"][0]["logprobs"]["content"]
    return token["token"], pytest.approx(token["logprob"], abs=0.1)


def test_images_get_the_stock_answers_through_a_kill(serve, started, tmp_path):
    pytest.importorskip("vllm")
    if not (model := os.environ.get("SHADOW_TEST_VISION_MODEL")):
        make = [sys.executable, "-m", "benchmarks.make_model", "vision", model := tmp_path / "m"]
        subprocess.run(make, cwd=ROOT, check=True)
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *FLAGS.split()]
    worker = serve(*command, env=ENV)
    started.append(stock := Stock(command, tmp_path, ENV))
    stock.up()
    worker.armed()
    assert "no image was tried" not in worker.log
    assert first_token(worker, 1) == first_token(stock, 1) != first_token(stock, 2)

    body = about_an_image(3, max_tokens=2000, stream_options={"include_usage": True})
    stream = Stream(worker.url, body, CHAT).after(20)
    worker.kill()
    assert stream.finished().done and stream.error is None
    assert stream.events[-1]["usage"]["completion_tokens"] == 2000
    assert first_token(worker, 2) == first_token(stock, 2)
    assert worker.metrics()['shadow_engine_requests_carried_total{how="continued"}'] == 1
    assert (worker.status()["failovers"], worker.last_failover()["cache"]) == (1, "kept")
