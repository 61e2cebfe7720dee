"""A relay on loopback, whose connections a test can slow, cut or silence in either direction."""

import socket
import threading
import time
from contextlib import suppress

import psutil

from tests.harness import free_port


class Line:
    """One connection. What is sent in a `deaf` direction, its closing too, never arrives."""

    def __init__(self, relay, near, far):
        self._relay, self._ends, self.port = relay, (near, far), near.getpeername()[1]
        self.deaf, self.sent_up = set(), b""
        for direction, ends in (("up", (near, far)), ("down", (far, near))):
            ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._carry, args=(direction, *ends), daemon=True).start()

    def _is_deaf(self, direction):
        return direction in self.deaf | self._relay.deaf

    def _carry(self, direction, source, target):
        with suppress(OSError):
            while data := source.recv(1 << 20):
                time.sleep(self._relay.delay)
                if direction == "up" and len(self.sent_up) < 4096:
                    self.sent_up += data
                if self._is_deaf(direction):
                    self.deaf.add(direction)  # TCP would not go on past a gap
                else:
                    target.sendall(data)
        if not self._is_deaf(direction):
            with suppress(OSError):
                target.shutdown(socket.SHUT_WR)

    def cut(self):
        for end in self._ends:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Relay:
    def __init__(self, target):
        self.port, self._target = free_port(), ("127.0.0.1", target)
        self.lines, self.deaf, self.delay = [], set(), 0
        self._server = socket.create_server(("127.0.0.1", self.port))
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while near := self._server.accept()[0]:
                try:
                    self.lines.append(Line(self, near, socket.create_connection(self._target)))
                except OSError:
                    near.close()

    def line_of(self, pid):
        ports = {each.laddr.port for each in psutil.Process(pid).net_connections("tcp")}
        return next(line for line in reversed(self.lines) if line.port in ports)

    def close(self):
        self._server.shutdown(socket.SHUT_RDWR)
        for line in self.lines:
            line.cut()
