"""One process of an engine, as seen from inside: its line to the keeper."""

import functools
import gc
import itertools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from shadow_core.base import logs, processes
from shadow_core.base.errors import ShadowError, TransientError
from shadow_core.base.folder import Folder, occupy
from shadow_core.base.settings import IN_ENGINE_VARIABLE
from shadow_core.in_engine import crashing
from shadow_core.in_engine.hooks import Hooks, Original
from shadow_core.in_engine.stalls import Stalls
from shadow_core.monitoring.heartbeat import PROCESS, TICK, Heartbeat
from shadow_core.protocol import engine as messages
from shadow_core.protocol import records
from shadow_core.protocol.control import Join
from shadow_core.protocol.engine import EngineRequest, EngineSettings, Order
from shadow_core.protocol.records import Answer, R
from shadow_core.protocol.transport import Channel

MAX_REASON = 2000
QUIET_WITHIN = 0.1

Dispatch = Callable[[Callable[[], None]], object]

_installed: list[Hooks] = []


@functools.cache
def _link(_pid: int) -> "KeeperLink":
    return KeeperLink()


def connect() -> "KeeperLink":
    """This process's link. The first call must come from the thread that runs the engine."""
    return _link(os.getpid())  # a forked child has a link of its own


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
    if not settings().core_dumps:
        crashing.drop_handlers()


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


def settings() -> EngineSettings:
    return records.decode(os.environ[IN_ENGINE_VARIABLE], EngineSettings)


class KeeperLink:
    def __init__(self) -> None:
        given = settings()
        self.folder = Folder(given.dir)
        self.engine, self.kv, self.cautious = given.engine, given.kv, given.cautious
        self.on_tick: Callable[[], None] = lambda: None
        self.wait_for_device: Callable[[], None] | None = None  # in a process that has one
        self._handlers: dict[type, tuple[Callable[[Any], Any], Dispatch]] = {}
        self._before_parking: list[Callable[[], object]] = []
        self._serials = itertools.count()
        self._asked: dict[int, Future[Answer]] = {}
        self._thread = threading.current_thread()
        processes.raise_descriptor_limit()
        occupy(self.folder.engines / self.engine)
        self.heartbeat, shared = Heartbeat.create()
        self._channel = Channel.connect(self.folder.keeper_socket(self.engine))
        read_end, write_end = os.pipe()
        processes.tether(read_end, os.getpgrp())
        self._channel.send(Join(os.getpid()), [write_end, shared])
        os.close(write_end)
        os.close(shared)
        self.offer(messages.Audit, lambda _: _installed[0].audit())
        self.offer(messages.ChecksDone, self._checks_done)
        self._stalls = Stalls(self._thread)
        self.offer(messages.Explain, lambda _: self._stalls.look())
        self.start_thread("shadow-orders", self._obey)
        self.start_thread("shadow-heartbeat", self._tick)
        threading.Thread(target=self._report_exit, name="shadow-exit", daemon=False).start()

    def start_thread(self, name: str, work: Callable[[], None]) -> None:
        """A thread whose failure ends the engine."""
        threading.Thread(target=guarded, args=[work], name=name, daemon=True).start()

    def offer(
        self,
        kind: type[Order[R]],
        handler: Callable[[Any], R],
        dispatch: Dispatch = lambda order: order(),
    ) -> None:
        """Take this order from the keeper. `dispatch` may move it to another thread."""
        self._handlers[kind] = handler, dispatch
        self._channel.send(messages.Offer([records.op(kind)]))

    def ask(self, request: EngineRequest[None]) -> Future[Answer]:
        request.serial = next(self._serials)
        answer = self._asked[request.serial] = Future()
        self._channel.send(request)
        return answer

    def before_parking(self, callback: Callable[[], object]) -> None:
        """Run this once the keeper's own requests are over, before any client's arrive."""
        self._before_parking.append(callback)

    def _checks_done(self, _: messages.ChecksDone) -> None:
        for callback in self._before_parking:
            callback()

    def tell(self, event: messages.Event) -> None:
        self._channel.send(event)

    def progress(self, phase: str, waiting: bool = False) -> None:
        self._channel.send(messages.Progress(phase, waiting))

    def wait_for_turn(self, device: str) -> None:
        """Engines take turns to start, since there is memory for one start at a time."""
        gc.freeze()  # or each of the start's full collections would go through all that is imported
        self.ask(messages.TakeTurn(device)).result()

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
        failure = messages.Fail(
            reason=text[:MAX_REASON],
            # Nothing is known of the cache after an illegal access, say.
            suspect="out of memory" not in text.lower(),
            is_quiet=self._falls_quiet(),
            transient=isinstance(error, ConnectionError | TransientError),  # GMS died, say
            raised=not isinstance(error, ShadowError),
        )
        self._end(failure)

    def _falls_quiet(self) -> bool:
        """The driver takes a quarter of a second to say so, by letting the process end."""
        if self.wait_for_device is None or threading.current_thread() is not self._thread:
            return False
        wait, quiet = self.wait_for_device, threading.Event()

        def drain() -> None:
            with suppress(ShadowError):  # after such an error a CUDA context runs nothing more
                wait()
            quiet.set()

        threading.Thread(target=drain, daemon=True).start()
        return quiet.wait(QUIET_WITHIN)

    def _end(self, failure: messages.Fail) -> NoReturn:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            self._channel.send(failure)
            time.sleep(1)  # the keeper kills us, once it has read why
        os.killpg(0, signal.SIGKILL)
        raise AssertionError

    def _report_exit(self) -> None:
        threading.main_thread().join()  # returns as the interpreter starts to shut down
        self._end(messages.Fail(f"process {os.getpid()} exited; its log is above", suspect=False))

    def _obey(self) -> None:
        while True:
            record: records.Record = self._channel.receive(Order, Answer)[0]
            if isinstance(record, Order):
                self._handlers[type(record)][1](functools.partial(self._carry_out, record))
            elif isinstance(record, Answer):
                with suppress(InvalidStateError):  # its asker has given up
                    self._asked.pop(record.serial).set_result(record)

    def _carry_out(self, order: Order[Any]) -> None:
        with self.guard():
            self._channel.reply(order, self._handlers[type(order)][0](order))

    def _tick(self) -> None:
        while True:
            self.heartbeat.beat(PROCESS)
            self.on_tick()
            time.sleep(TICK)
