"""One process of an engine, as seen from inside: its line to the keeper."""

import functools
import gc
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from shadow_core.base import logs, processes
from shadow_core.base.errors import ShadowError, TransientError
from shadow_core.base.folder import Folder
from shadow_core.base.settings import IN_ENGINE_VARIABLE
from shadow_core.in_engine.hooks import Hooks, Original
from shadow_core.monitoring.heartbeat import PROCESS, Heartbeat
from shadow_core.protocol.transport import Channel, Message

TICK = 0.25
COMPILERS = ("/triton/compiler/", "/torch/_inductor/", "/torch/_dynamo/convert", "/jit/", "/nvrtc")
COMPILE_ALLOWANCE = 600.0


_installed: list[Hooks] = []


@functools.cache
def _link(_pid: int) -> "KeeperLink":
    return KeeperLink()


def connect() -> "KeeperLink":
    """This process's membership. The first call must come from the thread that runs the engine."""
    return _link(os.getpid())  # a forked child is a member of its own


def install(hooks: Hooks) -> None:
    """Install an engine's hooks so that any failure of ours ends the engine, with its reason."""
    logs.configure("")
    hooks.on_error = lambda error: connect().fail(error)
    _installed.append(hooks)
    hooks.install()


def get_ready() -> None:
    """The last step of a process's start."""
    # A full collection of an engine's objects takes half a second, and a takeover provokes one.
    gc.collect()
    gc.freeze()
    die_on_signals()


def die_on_signals() -> None:
    """Undo the engine's graceful stop, which is slow, and aborts what a shadow can continue."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(
            signal.SIGQUIT, lambda *_: connect().fail(ShadowError("a process sent SIGQUIT"))
        )


def guarded(original: Original, *args: Any, **kwargs: Any) -> Any:
    """A hook's wrapper that only ends the engine at once on an exception."""
    try:
        return original(*args, **kwargs)
    except Exception as error:
        connect().fail(error)


class KeeperLink:
    def __init__(self) -> None:
        settings = json.loads(os.environ[IN_ENGINE_VARIABLE])
        self.folder = Folder(settings["dir"])
        self.engine: str = settings["engine"]
        self.kv: str = settings["kv"]
        self.cautious: bool = settings["cautious"]  # the last start failed, so take no shortcut
        self.on_tick: Callable[[], None] = lambda: None
        self._handlers: dict[str, Callable[..., Any]] = {}
        self._dispatch: dict[str, Callable[[Callable[[], None]], object]] = {}
        self._before_parking: list[Callable[[], object]] = []
        self._turn = threading.Event()
        self._thread = threading.current_thread()
        processes.raise_descriptor_limit()
        self.heartbeat = Heartbeat.create(
            self.folder.engines / self.engine / f"{os.getpid()}.heartbeat"
        )
        self._channel = Channel.connect(self.folder.keeper_socket(self.engine))
        read_end, write_end = os.pipe()
        processes.tether(read_end, os.getpgrp())
        self._channel.send({"op": "join", "pid": os.getpid()}, [write_end])
        os.close(write_end)
        self.offer(audit=_installed[0].audit, turn=self._turn.set, checks_done=self._checks_done)
        threading.Thread(target=self._obey, name="shadow-orders", daemon=True).start()
        threading.Thread(target=self._tick, name="shadow-heartbeat", daemon=True).start()
        threading.Thread(target=self._report_exit, name="shadow-exit", daemon=False).start()

    def offer(
        self,
        dispatch: Callable[[Callable[[], None]], object] = lambda order: order(),
        **handlers: Callable[..., Any],
    ) -> None:
        """Take these orders from the keeper. `dispatch` may move them to another thread."""
        self._handlers |= handlers
        self._dispatch |= dict.fromkeys(handlers, dispatch)
        self._channel.send({"op": "offer", "orders": list(handlers)})

    def before_parking(self, callback: Callable[[], object]) -> None:
        """Run this once the keeper's own requests are over, before any client's arrive."""
        self._before_parking.append(callback)

    def _checks_done(self) -> None:
        for callback in self._before_parking:
            callback()

    def progress(self, phase: str) -> None:
        self._channel.send({"op": "progress", "phase": phase})

    def wait_for_turn(self, device: str) -> None:
        """Engines take turns to start, since there is memory for one start at a time."""
        self._channel.send({"op": "turn", "device": device})
        self._turn.wait()

    @contextmanager
    def guard(self) -> Iterator[None]:
        """End the engine at once on an exception, with no wait for its own slow shutdown."""
        try:
            yield
        except Exception as error:
            self.fail(error)

    @contextmanager
    def explain(self, engine: str) -> Iterator[None]:
        """Like `guard`, but what engines raise for a bad model or option becomes one line."""
        with self.guard():
            try:
                yield
            except (OSError, ValueError) as error:
                raise ShadowError(f"{engine}: {' '.join(str(error).split())[:1000]}") from None

    def fail(self, error: Exception) -> NoReturn:
        text = str(error).strip().partition("\n")[0]
        if not isinstance(error, ShadowError):
            traceback.print_exception(error)
            text = f"{type(error).__name__}: {text}"
        self._end(
            reason=text[:4096],
            # Nothing is known of the cache after an illegal access, say.
            suspect="out of memory" not in text.lower(),
            transient=isinstance(error, ConnectionError | TransientError),  # GMS died, say
        )

    def _end(self, **ending: Any) -> NoReturn:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            self._channel.send({"op": "fail", **ending})
            time.sleep(1)  # the keeper kills us, once it has read why
        os.killpg(0, signal.SIGKILL)
        raise AssertionError

    def _report_exit(self) -> None:
        threading.main_thread().join()  # returns as the interpreter starts to shut down
        self._end(reason="an engine process exited; its log is above", suspect=False)

    def _obey(self) -> None:
        with self.guard():
            while True:
                message, _ = self._channel.receive()
                self._dispatch[message["op"]](functools.partial(self._carry_out, message))

    def _carry_out(self, order: Message) -> None:
        with self.guard():
            result = self._handlers[order["op"]](**order["arguments"])
            self._channel.send({"op": "done", "id": order["id"], "result": result})

    def _tick(self) -> None:
        compiling_since = None
        while True:
            self.heartbeat.beat(PROCESS)
            self.on_tick()
            if self.heartbeat.overdue() > 2 * TICK and self._is_compiling():
                compiling_since = compiling_since or time.monotonic()
                if time.monotonic() - compiling_since < COMPILE_ALLOWANCE:
                    self._channel.send({"op": "compiling"})
            else:
                compiling_since = None
            time.sleep(TICK)

    def _is_compiling(self) -> bool:
        frame = sys._current_frames().get(self._thread.ident or 0)
        files = (f.f_code.co_filename for f, _ in traceback.walk_stack(frame)) if frame else ()
        return any(compiler in file for file in files for compiler in COMPILERS)
