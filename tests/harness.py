"""Starting workers and looking at them from outside, as an operator would."""

import asyncio
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from shadow_core.base.errors import ShadowError
from shadow_core.base.folder import Folder
from shadow_core.monitoring import overview

ROOT = Path(__file__).parent.parent
STANDIN = [sys.executable, "-m", "tests.standin"]
CLI = [sys.executable, "-m", "shadow_core.cli"]
PATIENCE = 60  # seconds; on two busy cores the stand-in can take 30 to start
_ports = iter(range(10_000 + os.getpid() % 20 * 1000, 31_000))
_claims = []
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def program(venv, name):
    """A program from .venvs/VENV, or from the environment that SHADOW_TEST_<VENV> names."""
    path = Path(os.environ.get(f"SHADOW_TEST_{venv.upper()}", ROOT / ".venvs" / venv), "bin", name)
    if not path.exists():
        pytest.skip(f"{path} is not installed; `make test` installs it")
    return path


def wait_for(condition, what="a condition", timeout=PATIENCE):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return result


def free_port():
    """No other run of the tests takes it, nor does the kernel for an outgoing connection."""
    claim = socket.socket(socket.AF_UNIX)
    for port in _ports:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            claim.bind(f"\0shadow-engine tests, port {port}")
            _claims.append(claim)
            return port
    raise AssertionError("no port is free")


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def delete(path):
    """A file or folder that a live process may write to meanwhile, which fails a single try."""

    def is_deleted():
        with suppress(OSError):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            return True

    wait_for(is_deleted, f"the deletion of {path}")


@contextmanager
def holding():
    """Yields a field for requests to the stand-in. Their last token waits for the block's end."""
    with tempfile.NamedTemporaryFile() as file:
        yield {"held_while": file.name}


@contextmanager
def without_descriptors(pid):
    """The process can open nothing more."""
    before = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, before[1]))
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_NOFILE, before)


def cli(*args, **options):
    command = [*CLI, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=ROOT, **options)


def request(url, body=None, headers=None, method=None, timeout=300):
    """The open response, whatever its status."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"Content-Type": "application/json", **(headers or {})}
    try:
        return _opener.open(
            urllib.request.Request(url, data, headers, method=method), None, timeout
        )
    except urllib.error.HTTPError as error:
        return error


def lines_of(response):
    """Unlike iterating over the response, this raises if the connection is lost."""
    rest = b""
    while data := response.read1():
        *lines, rest = (rest + data).split(b"\n")
        yield from lines
    yield rest


def answers(url, headers=None):
    with suppress(OSError), request(url, headers=headers, timeout=5) as response:
        return response.status == 200
    return False


def refusal(worker, timeout=PATIENCE):
    """The one error with which a worker ends, having left nothing."""
    family = set()
    wait_for(
        lambda: family.update(worker.family()) or worker.process.poll() is not None, timeout=timeout
    )
    assert worker.process.returncode == 2
    wait_for(lambda: not any(map(is_alive, family)))
    (line,) = [line for line in worker.log.splitlines() if "ERROR" in line or "error:" in line]
    return line


class Process:
    """A command whose output goes to a file."""

    def __init__(self, command, log, env=None):
        self.log_path = Path(log)
        with self.log_path.open("ab") as output:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdout=output,
                stderr=output,
                cwd=ROOT,
                env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | (env or {}),
            )
        self.pid = self.process.pid

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def family(self):
        with suppress(psutil.NoSuchProcess):
            return [self.pid, *(p.pid for p in psutil.Process(self.pid).children(recursive=True))]
        return []

    def stop(self, number=signal.SIGKILL, timeout=60):
        """Signal it, and check that it leaves no process."""
        family = self.family() if self.process.poll() is None else []
        self.process.send_signal(number)
        code = self.process.wait(timeout)
        wait_for(lambda: not any(map(is_alive, family)), "the processes to end")
        return code


class View:
    """A worker, by its folder and its address."""

    patience = PATIENCE

    def __init__(self, folder, port):
        self.folder, self.port, self.url = Path(folder), port, f"http://127.0.0.1:{port}"
        self._opened = None

    def status(self):
        try:
            self._opened = self._opened or Folder(self.folder)
        except ShadowError:
            return {"engines": [], "gms": [], "gateway": None, "failovers": 0}
        return asyncio.run(overview.gather(self._opened))

    def engine(self, role):
        return next((e for e in self.status()["engines"] if e["role"] == role), None)

    def check_alive(self):
        pass

    def wait_for_role(self, role, other_than=None):
        def found():
            self.check_alive()
            time.sleep(self.patience / 2000)
            return (engine := self.engine(role)) and engine["id"] != other_than and engine

        return wait_for(found, f"an engine to be {role}", self.patience)

    def armed(self):
        """The active engine, once a shadow is parked behind it."""
        self.wait_for_role("active")
        self.wait_for_role("shadow")
        return self.wait_for_role("active")

    def spare(self):
        """The spare, once it has done all that it may."""

        def found():
            self.check_alive()
            time.sleep(self.patience / 2000)
            return (spare := self.status().get("spare")) and spare["device_pids"] and spare

        return wait_for(found, "a spare", self.patience)

    def kill(self, which=lambda engine: engine["device_pids"][0], number=signal.SIGKILL):
        """Kill a process of the active engine, and return its successor."""
        victim = self.engine("active")
        os.kill(which(victim), number)
        return self.wait_for_role("active", other_than=victim["id"])

    def corrupt_a_journal(self):
        """Returns how many there are."""
        count = 0
        for path in Path(f"/proc/{self.status()['gms'][0]['pid']}/fd").iterdir():
            with suppress(FileNotFoundError):  # a connection that has closed
                if "memfd" in os.readlink(path):
                    with path.open("r+b", buffering=0) as page:
                        if page.read(8) == b"shadowKV" and (count := count + 1) == 1:
                            page.write(os.urandom(100_000))
        return count

    def last_failover(self):
        return self.status()["last_failovers"][-1]

    def json(self, route, body=None, **options):
        with request(self.url + route, body, **options) as response:
            assert response.status < 300, response.read()
            return json.loads(response.read() or "null")

    def complete(self, prompt, count=8, **fields):
        return self.json("/v1/completions", {"prompt": prompt, "max_tokens": count, **fields})

    def metrics(self, headers=None):
        lines = request(f"{self.url}/metrics", headers=headers).read().decode().splitlines()
        samples = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name: float(value) for name, value in samples}


class Worker(View, Process):
    """It has a spare only where a test asks, since that is one more start."""

    def __init__(
        self, command, home, env=None, port=None, patience=PATIENCE, folder=None, spare=False
    ):
        home.mkdir(exist_ok=True)
        View.__init__(self, folder or home / "worker", port or free_port())
        flags = ["--port", self.port, "--shadow-engine", "--shadow-dir", self.folder]
        flags += ["--shadow-no-spare"] * (not spare)
        self.command = [*command, *flags]
        Process.__init__(self, self.command, home / "worker.log", env)
        self.patience = patience

    def check_alive(self):
        assert self.process.poll() is None, self.log[-6000:]


class Reload(Process):
    """`shadow-engine reload --json`, in the background. `command` of None is the same again."""

    def __init__(self, worker, command, *options):
        self.output = worker.log_path.with_name(f"reload-{time.monotonic_ns()}.json")
        words = [*CLI, "reload", "--dir", worker.folder, "--json", *options]
        words += [] if command is None else ["--", *command]
        redirect = ["sh", "-c", 'exec "$@" >"$0"', self.output]
        super().__init__([*redirect, *words], self.output.with_suffix(".log"))

    def reaches(self, text, timeout=60):
        wait_for(lambda: text in self.log or self.process.poll() is not None, text, timeout)
        assert text in self.log, self.log
        return self

    def result(self, timeout=120):
        code, result = self.process.wait(timeout), json.loads(self.output.read_text())
        assert code == (result["error"] is not None)
        return result


class Stream(threading.Thread):
    """A streamed request, read in the background."""

    def __init__(self, url, body, route="/v1/completions", headers=None):
        super().__init__(daemon=True)
        self.target = url + route, {"stream": True, **body}, headers
        self.events, self.status, self.done, self.broken = [], None, False, None
        self.began, self.ended = time.monotonic(), None
        self.start()

    def run(self):
        try:
            with request(*self.target) as response:
                self.status = response.status
                for line in lines_of(response):
                    assert not line.startswith(b":shadow")
                    self.done = self.done or line == b"data: [DONE]"
                    if line.startswith((b"data: {", b"{")):
                        self.events.append(json.loads(line.removeprefix(b"data: ")))
        except Exception as error:
            self.broken = error
        self.ended = time.monotonic()

    def after(self, count, timeout=120):
        wait_for(lambda: len(self.events) >= count or not self.is_alive(), "events", timeout)
        return self

    def finished(self, timeout=300):
        self.join(timeout)
        assert not self.is_alive()
        assert self.broken is None
        return self

    @property
    def error(self):
        return next((event["error"] for event in self.events if "error" in event), None)

    def text(self, index=0):
        choices = (choice for event in self.events for choice in event.get("choices", ()))
        return "".join(choice["text"] for choice in choices if choice["index"] == index)


class Load:
    """Clients that stream one request after another, until the block ends."""

    def __init__(self, url, clients=4, headers=None, **body):
        self.streams, self._stopping, self._headers = [], threading.Event(), headers
        self._clients = [
            threading.Thread(target=self._run, args=(url, body, n), daemon=True)
            for n in range(clients)
        ]

    @staticmethod
    def prompt(client, number):
        return f"client {client} asks question {number % 5}"

    def _run(self, url, body, client):
        for number in range(100_000):
            if self._stopping.is_set():
                return
            prompt = self.prompt(client, number)
            stream = Stream(
                url, {"prompt": prompt, "max_tokens": 30, **body}, headers=self._headers
            )
            stream.join()
            stream.prompt = prompt
            self.streams.append(stream)
            if stream.status != 200:
                time.sleep(0.05)

    def for_a_while(self, count=12, timeout=PATIENCE):
        target = len(self.streams) + count
        wait_for(lambda: len(self.streams) >= target, "more answers", timeout)

    def __enter__(self):
        for client in self._clients:
            client.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        for client in self._clients:
            client.join(300)
            assert not client.is_alive()
