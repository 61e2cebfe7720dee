"""SGLang with images through a death. Only 1.0 runs a vision model on the CPU."""

import subprocess
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from tests.harness import ROOT, Stream, program, wait_for
from tests.plugins import setups
from tests.plugins.clients import CONTINUED, cached_tokens

pytestmark = [pytest.mark.engine, pytest.mark.extended]

CHAT, PAGE = "/v1/chat/completions", 16


class Pictures(BaseHTTPRequestHandler):
    """`/SEED` is a picture of noise."""

    def do_GET(self):
        self.server.fetched[seed := int(self.path[1:])] += 1
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"P6 160 160 255\n" + np.random.default_rng(seed).bytes(3 * 160**2))


@pytest.fixture
def pictures():
    with HTTPServer(("127.0.0.1", 0), Pictures) as server:
        server.fetched = Counter()
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def logprobs(stream):
    assert stream.finished().done and stream.error is None
    parts = (choice["logprobs"] for event in stream.events for choice in event["choices"])
    return [token["logprob"] for part in filter(None, parts) for token in part["content"]]


@pytest.mark.parametrize("venv", ["sglang-newest"])
def test_an_image_is_ready_before_the_death_and_its_prefix_serves_no_other(
    serve, venv, pictures, tmp_path
):
    make = [program("vllm", "python"), "-m", "tests.plugins.tiny_vision", tmp_path / "m"]
    subprocess.run(make, cwd=ROOT, check=True)
    command = setups.sglang(tmp_path / "m", venv)
    flags = "--page-size", PAGE, "--allow-private-media-hosts"  # the pictures are on loopback
    worker = serve(*command, *flags, plugins=["sglang_cpu"])
    worker.armed()

    def about(seed, tokens, **fields):
        url = f"http://127.0.0.1:{pictures.server_port}/{seed}"
        content = [{"type": "image_url", "image_url": {"url": url}}]
        content.append({"type": "text", "text": " ".join(f"t{900 + n}" for n in range(40))})
        body = {"model": "any", "messages": [{"role": "user", "content": content}]}
        body |= {"max_tokens": tokens, "temperature": 0, "logprobs": True, "ignore_eos": True}
        return Stream(worker.url, body | {"stream_options": {"include_usage": True}} | fields, CHAT)

    def first_token(seed):
        stream = about(seed, 1)
        return logprobs(stream), cached_tokens(stream.events[-1])

    _, (calm, cached) = first_token(1), first_token(1)
    with worker.slowed():
        cut = about(3, 40).after(4)
        wait_for(lambda: pictures.fetched[3] == 2 and worker.status()["caught_up"], "the standby")
        worker.kill()
    continued = logprobs(cut)
    assert pictures.fetched[3] == 2 and worker.metrics()[CONTINUED] == 1
    assert continued == pytest.approx(logprobs(about(3, 40, cache_salt="whole")), abs=1e-3)

    assert first_token(1) == (pytest.approx(calm, abs=1e-3), cached)
    other, others = first_token(2)
    assert others < PAGE < 40 < cached and other != pytest.approx(calm, abs=1e-3)
