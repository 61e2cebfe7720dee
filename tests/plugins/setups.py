"""How to start each real engine on the CPU, and how it spells a request's extras."""

import os
import random
import signal
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import MappingProxyType

import pytest

from tests.harness import ROOT, Process, Worker, answers, free_port, program, wait_for
from tests.plugins import tiny_model

CHAT_MODEL = str(tiny_model.PATH)
KV_TOKENS = 8192
ROOT_PATH = "/llm"
PATIENCE = 600
KEY = "a key"
AUTH = {"Authorization": f"Bearer {KEY}"}
_PATH = ROOT, Path(__file__).with_name("quick")
ENV = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",  # its threads spin, which is ruinous beside a starting engine
    "PYTHONPATH": ":".join(filter(None, [*map(str, _PATH), os.environ.get("PYTHONPATH")])),
    "SGLANG_FORCE_STREAM_INTERVAL": "2",  # or a short unstreamed answer has no tokens to continue
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
QUICK_START = {
    "TORCH_COMPILE_DISABLE": "1",  # vLLM's sampler would build C++ even with --enforce-eager
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # a single rank shares the core's process, as on a GPU
}


def downloaded(model):
    """The folder of a model from the hub. Without it the test is skipped."""
    from scripts.download_model import DownloadFailed, download

    try:
        return download(model)
    except DownloadFailed as error:
        pytest.skip(str(error))


def _ready(model):
    if model == CHAT_MODEL:
        tiny_model.write()
    return model


def vllm(model=CHAT_MODEL, venv="vllm"):
    kv_bytes = KV_TOKENS * tiny_model.KV_BYTES_PER_TOKEN if model == CHAT_MODEL else 256 << 20
    flags = "--host 127.0.0.1 --enforce-eager --dtype float32 --max-model-len 1024 --block-size 32"
    flags += f" --kv-cache-memory-bytes {kv_bytes} --enable-prompt-tokens-details"
    return [program(venv, "vllm"), "serve", _ready(model), *flags.split()]


def sglang(model=CHAT_MODEL, venv="sglang"):
    flags = "--host 127.0.0.1 --device cpu --dtype float32 --context-length 1024 --sleep-on-idle"
    flags += f" --max-total-tokens {KV_TOKENS} --cuda-graph-backend-prefill disabled"
    flags += " --enable-cache-report"
    launcher = [program(venv, "python"), "-m", "sglang.launch_server"]
    return [*launcher, "--model-path", _ready(model), *flags.split()]


def sglang_ranks(flags):
    """What SGLang's environment needs on the CPU, if these flags ask for two ranks."""
    two = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1", "SGLANG_NCCL_SO_PATH": "none"}
    return two if {"--tp-size", "--dp-size", "--pp-size"} & {*flags} else {}


class Stock(Process):
    """A real engine with no shadow."""

    def __init__(self, command, home, env=None):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        env = ENV | QUICK_START | (env or {})
        super().__init__([*command, "--port", self.port], home / "stock.log", env)

    def up(self):
        def has_settled():
            return self.process.poll() is not None or answers(f"{self.url}/health", AUTH)

        wait_for(has_settled, "the stock engine", PATIENCE)
        assert "shadow-engine:" not in self.log and self.process.poll() is None, self.log
        return self

    def stop(self):
        for pid in self.family()[1:]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return super().stop()


class RealWorker(Worker):
    """A worker on a real engine. `plugins` names folders beside this file for it to load."""

    def __init__(self, command, home, env=None, plugins=(), spare=False):
        self.brakes = home / "brakes"
        self.brakes.mkdir(parents=True)
        path = [
            ENV["PYTHONPATH"],
            *(Path(__file__).parent / name for name in ("brake", *plugins)),
        ]
        ours = {"BRAKES": str(self.brakes), "PYTHONPATH": ":".join(map(str, path))}
        env = ENV | QUICK_START | ours | (env or {})
        super().__init__(command, home, env, free_port(), PATIENCE, spare=spare)

    def metrics(self):
        return super().metrics(AUTH)

    @contextmanager
    def slowed(self):
        """The engine that is active now makes four tokens a second. Its successor is not slowed."""
        brakes = [self.brakes / str(pid) for pid in self.engine("active")["device_pids"]]
        for brake in brakes:
            brake.touch()
        try:
            yield
        finally:
            for brake in brakes:
                brake.unlink(missing_ok=True)

    @contextmanager
    def behind(self):
        """The active engine's HTTP server keeps stopping, so that outputs pile up before it."""
        pid, done, chance = self.engine("active")["pids"][1], threading.Event(), random.Random(0)

        def stutter():
            while not done.wait(chance.uniform(0.02, 0.2)):
                os.kill(pid, signal.SIGSTOP)
                time.sleep(chance.uniform(0, 0.1))
                os.kill(pid, signal.SIGCONT)

        (thread := threading.Thread(target=stutter)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def damage(self, pid, slot):
        """Have this rank of SGLang write over a slot. It needs the `sglang_cpu` plugin."""
        (order := self.brakes / f"damage-{pid}").write_text(str(slot))
        wait_for(lambda: not order.exists(), "the damage")


class Engine:
    """`version` is "oldest" or "newest" for one that only `make extended` installs and runs."""

    def __init__(self, version=None, kill_the_api_server=False):
        self.version, self.kill_the_api_server = version, kill_the_api_server
        self.venv = f"{self.name}-{version}" if version else self.name


class Vllm(Engine):
    name = "vllm"
    flush = "/reset_prefix_cache"
    prefix = ROOT_PATH
    penalties_ignore_batching = True
    chat_fields = MappingProxyType({})
    env = MappingProxyType({"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_RESPONSES_API_STORE": "1"})

    @property
    def has_seeds(self):
        """On the CPU the oldest heeds a seed only if every request in the batch has one."""
        return self.version != "oldest"

    def command(self, model=CHAT_MODEL):
        # The grammar applies inside reasoning too, so that a test can dictate a whole answer.
        structured = '{"reasoning_parser": "olmo3", "enable_in_reasoning": true}'
        parsers = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
        parsers += ["--structured-outputs-config", structured]
        return [*vllm(model, self.venv), *parsers, "--api-key", KEY, "--root-path", ROOT_PATH]

    def regex(self, pattern):
        return {"structured_outputs": {"regex": pattern}}


class Sglang(Engine):
    name = "sglang"
    flush = "/flush_cache"
    has_seeds = False  # only with deterministic inference, where a position has its own draw
    prefix = ""  # its root path is one that a proxy has taken off
    penalties_ignore_batching = False  # stock 0.5 counts a token a step late, or not, by its batch
    # A grammar waits for the end of any reasoning that the template is thought to have begun.
    chat_fields = MappingProxyType({"chat_template_kwargs": {"enable_thinking": False}})
    env = MappingProxyType({})

    def command(self, model=CHAT_MODEL):
        parsers = "--tool-call-parser qwen --reasoning-parser qwen3"
        server = ["--api-key", KEY, "--fastapi-root-path", ROOT_PATH]
        server += ["--enable-response-store"] * (self.version == "newest")
        return [*sglang(model, self.venv), *parsers.split(), *server]

    def regex(self, pattern):
        return {"regex": pattern}


ENGINES = [
    Vllm(),
    Sglang(),
    Vllm("oldest", kill_the_api_server=True),
    Sglang("newest", kill_the_api_server=True),
]
