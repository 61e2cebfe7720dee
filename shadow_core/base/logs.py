"""One log format for every process of a worker, and output that never blocks its writer."""

import json
import logging
import os
import queue
import select
import sys
import threading
from contextlib import suppress

JSON_VARIABLE = "SHADOW_ENGINE_JSON_LOGS"  # set for a whole worker whose engine logs JSON
MAX_BACKLOG = 16 << 20

log = logging.getLogger("shadow_engine")


class _Output:
    """Lines wait here while nobody reads our output, and are dropped once there are too many."""

    def __init__(self) -> None:
        self._lines: queue.SimpleQueue[tuple[int, bytes] | threading.Event] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._backlog = self._dropped = 0
        threading.Thread(target=self._write, name="shadow-log", daemon=True).start()

    def put(self, fd: int, line: bytes) -> None:
        with self._lock:
            if self._backlog + len(line) > MAX_BACKLOG:
                self._dropped += 1
                return
            self._backlog += len(line)
        self._lines.put((fd, line))

    def flush(self, timeout: float) -> None:
        self._lines.put(written := threading.Event())
        written.wait(timeout)

    def _write(self) -> None:
        while True:
            if isinstance(item := self._lines.get(), threading.Event):
                item.set()
                continue
            fd, rest = item
            with suppress(OSError):  # a closed terminal, or a full disk
                while rest:
                    select.select([], [fd], [])  # whoever shares it may have made it non-blocking
                    rest = rest[os.write(fd, rest) :]
            with self._lock:
                self._backlog -= len(item[1])
                dropped = 0 if self._backlog else self._dropped
                self._dropped -= dropped
            if dropped:
                log.warning("%d lines of output were dropped, since nobody read them", dropped)


_output: _Output | None = None


class _Handler(logging.Handler):
    def __init__(self, speaker: str) -> None:
        super().__init__()
        self._speaker = speaker
        self.setFormatter(logging.Formatter("%(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        assert self.formatter is not None
        text, moment = self.format(record), self.formatter.formatTime(record, "%m-%d %H:%M:%S")
        moment += f".{int(record.msecs):03d}"
        if JSON_VARIABLE in os.environ:
            fields = {"asctime": moment, "levelname": record.levelname, "name": "shadow-engine"}
            line = json.dumps(fields | {"message": text})
        else:
            line = f"{record.levelname} {moment} shadow-engine: {text}"
        data = f"{line}\n".encode(errors="backslashreplace")
        if self._speaker:
            relay(2, self._speaker, data)
        else:
            with suppress(OSError):
                os.write(2, data)


def relay(fd: int, speaker: str, line: bytes) -> None:
    """Print a line with its speaker's name: before plain text, and as a field of JSON."""
    if line.startswith(b'{"') and line.rstrip().endswith(b"}"):
        line = b'{"source": %b, %b' % (json.dumps(speaker).encode(), line[1:])
    elif JSON_VARIABLE in os.environ:
        text = line.decode(errors="replace").rstrip("\n")
        line = json.dumps({"source": speaker, "message": text}).encode() + b"\n"
    else:
        line = b"[%b] %b" % (speaker.encode(), line)
    global _output
    _output = _output or _Output()
    _output.put(fd, line)


def configure(speaker: str) -> None:
    """Log to stderr. Engine processes pass no speaker: their keeper names each of their lines."""
    log.handlers = [_Handler(speaker)]
    log.setLevel(logging.INFO)
    log.propagate = False
    if speaker:  # the process is ours, and our libraries must not block it either
        global _output
        _output = _output or _Output()
        logging.root.handlers = list(log.handlers)
        logging.captureWarnings(True)


def flush(timeout: float = 2) -> None:
    with suppress(OSError):
        sys.stdout.flush()
    if _output is not None:
        _output.flush(timeout)


def use_json(wanted: bool) -> None:
    """For this process and those that it starts."""
    if wanted:
        os.environ[JSON_VARIABLE] = "1"
