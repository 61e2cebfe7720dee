"""A vision model. Run the GPU's test in an environment that has vLLM's CUDA build."""

import base64
import io
import json
import os
import random
import subprocess
import sys

import pytest

from tests.harness import ROOT, Stream, program, request, wait_for
from tests.plugins import setups
from tests.plugins.clients import CONTINUED, cached_tokens
from tests.plugins.setups import Stock

pytestmark = [pytest.mark.engine, pytest.mark.extended]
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
    return chat_on(picture, "t900") | fields


def chat_on(picture, question):
    picture.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    messages = [{"role": "user", "content": content}]
    return {"model": "vision", "messages": messages, "temperature": 0, "ignore_eos": True}


def text(stream):
    assert stream.finished().done and stream.error is None
    choices = (choice for event in stream.events for choice in event["choices"])
    return "".join(choice["delta"].get("content", "") for choice in choices)


def first_token(server, seed):
    body = about_an_image(seed, max_tokens=1, logprobs=True)
    with request(server.url + CHAT, body) as response:
        assert response.status == 200, response.read()
        (token,) = json.load(response)["choices"][0]["logprobs"]["content"]
    return token["token"], pytest.approx(token["logprob"], abs=0.1)


@pytest.mark.gpu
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
    assert worker.metrics()[CONTINUED] == 1
    assert (worker.status()["failovers"], worker.last_failover()["cache"]) == (1, "kept")


def test_images_in_shared_memory_are_continued_and_standbys_do_not_fill_it(serve, tmp_path):
    make = [
        program("vllm", "python"),
        "-m",
        "benchmarks.make_model",
        "vision-small",
        tmp_path / "m",
    ]
    subprocess.run(make, cwd=ROOT, check=True)
    flags = "--served-model-name vision --mm-processor-cache-type shm --mm-processor-cache-gb 0.006"
    flags += " --distributed-executor-backend mp --skip-mm-profiling --limit-mm-per-prompt.video 0"
    env = {"VLLM_OBJECT_STORAGE_SHM_BUFFER_NAME": f"test-{os.getpid()}"}
    worker = serve(*setups.vllm(tmp_path / "m"), *flags.split(), env=env)
    worker.armed()

    def chat(seed, count, **fields):
        return Stream(worker.url, about_an_image(seed, max_tokens=count, **fields), CHAT)

    whole = text(chat(0, 30, cache_salt="whole"))
    with worker.slowed():
        others = [text(chat(seed, 4)) for seed in (1, 2, 3)]
        cut = chat(0, 30).after(3)
        wait_for(lambda: worker.metrics()["shadow_engine_standbys"])
        worker.kill()
    assert text(cut) == whole and not any(map(whole.startswith, others))
    assert worker.last_failover()["cache"] == "kept"
    assert text(chat(4, 4)) == text(chat(4, 4)) and text(chat(5, 1))
    assert sum(n for name, n in worker.metrics().items() if "mm_cache_hits_total" in name) == 1


def test_a_trained_model_says_what_it_sees_through_a_kill(serve):
    from PIL import Image

    model = setups.downloaded("HuggingFaceTB/SmolVLM-256M-Instruct")
    flags = "--skip-mm-profiling", "--mm-processor-kwargs", '{"size": {"longest_edge": 512}}'
    worker = serve(*setups.vllm(model), *flags)
    worker.armed()
    assert "no image was tried" not in worker.log

    def about(colour, **fields):
        question = "What colour is this picture? Describe it in a long sentence."
        body = chat_on(Image.new("RGB", (256, 256), colour), question) | {"model": model}
        body |= {"max_tokens": 30, "stream_options": {"include_usage": True}}
        return Stream(worker.url, body | fields, CHAT)

    whole = text(about("red", cache_salt="whole"))
    with worker.slowed():
        cut = about("red").after(4)
        worker.kill()
    assert text(cut) == whole and "red" in whole.lower()
    assert worker.metrics()[CONTINUED] == 1 and worker.last_failover()["cache"] == "kept"
    assert text(again := about("red")) == whole and cached_tokens(again.events[-1]) >= 64
    assert "blue" in text(about("blue")).lower()
