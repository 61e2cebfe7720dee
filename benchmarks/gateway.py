"""The gateway alone, beside a direct connection to an engine that costs next to nothing.

    python -m benchmarks.gateway

In each step the engine writes one event to each stream. It goes as fast as it can without getting
more than a few steps ahead of the clients. At one step ahead the gateway never finds two events to
forward in one write, which is its worst case.
"""

import asyncio
import itertools
import json
import statistics
import tempfile
import time

import psutil
import uvloop

from shadow_core.base import listener, processes
from shadow_core.base.folder import Folder
from shadow_core.base.settings import Listen, Options, Spec
from shadow_core.protocol.control import Start
from tests.standin.source import Source

BODY = json.dumps({"model": "a-model", "prompt": "word " * 200}).encode()
REQUESTS = 5000
EVENTS = 300_000


def post(route: str) -> bytes:
    head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(BODY)}\r\n\r\n"
    return head.encode() + BODY


async def median_ms(port: int) -> float:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    times = []
    for _ in range(REQUESTS):
        began = time.perf_counter()
        writer.write(post("/whole"))
        await reader.readuntil(b"\r\n\r\n{}")
        times.append(time.perf_counter() - began)
    writer.close()
    return 1000 * statistics.median(times)


class Clients(asyncio.Protocol):
    """Counts the heads, events and ends that arrive on all its connections."""

    def __init__(self) -> None:
        self.awaited, self.arrived = 0, asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.awaited -= data.count(b"data: ") + data.startswith(b"HTTP") + (data == b"0\r\n\r\n")
        self.arrived.set()

    async def receive(self, count: int, outstanding: int = 0) -> None:
        self.awaited += count
        await asyncio.sleep(0)  # each step is a write of its own
        while self.awaited > outstanding:
            self.arrived.clear()
            await self.arrived.wait()

    async def open(self, port: int) -> asyncio.Transport:
        loop = asyncio.get_running_loop()
        transport, _ = await loop.create_connection(lambda: self, "127.0.0.1", port)
        transport.write(post("/stream"))
        return transport


async def streams(
    source: Source, port: int, gateway: psutil.Process, count: int, ahead: int
) -> dict[str, float]:
    clients = Clients()
    transports = [await clients.open(port) for _ in range(count)]
    await clients.receive(count)
    began, used = time.monotonic(), sum(gateway.cpu_times()[:2])
    for _ in range(EVENTS // count):
        source.step()
        await clients.receive(count, (ahead - 1) * count)
    await clients.receive(0)
    result = {
        "events a second": round(EVENTS / (time.monotonic() - began)),
        "CPU µs an event": round(1e6 * (sum(gateway.cpu_times()[:2]) - used) / EVENTS, 1),
        "MiB": round(gateway.memory_info().rss / 2**20, 1),
    }
    source.finish()
    await clients.receive(count)
    for transport in transports:
        transport.close()
    return result


async def main(path: str) -> None:
    processes.raise_descriptor_limit()
    folder, source = Folder.create(path), Source()
    direct = await source.start(folder)
    sock = listener.bind(listen := Listen("127.0.0.1", 0))
    port = sock.getsockname()[1]
    command = processes.module_command("shadow_core.gateway.main", "--socket", str(sock.fileno()))
    child = processes.Child(
        command, Start(Spec([], Options(path), listen)).environment(), [sock.fileno()]
    )
    gateway = psutil.Process(child.pid)
    times = {"direct": await median_ms(direct), "through the gateway": await median_ms(port)}
    print("median request, ms:", {name: round(value, 3) for name, value in times.items()})
    print("idle, MiB:", round(gateway.memory_info().rss / 2**20, 1))
    for count, ahead in itertools.product((100, 300, 1000), (1, 4, 8)):
        result = await streams(source, port, gateway, count, ahead)
        print(f"{count} streams, {ahead} steps ahead:", result)
    repeats = [(await streams(source, port, gateway, 1000, 8))["MiB"] for _ in range(5)]
    print("1000 streams five times more, MiB:", repeats)
    child.reap()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        uvloop.run(main(name))
