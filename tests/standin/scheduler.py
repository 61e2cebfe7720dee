"""The stand-in's second process. Prompts that start with `!` make it fail in various ways."""

import ctypes
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np

from shadow_core.in_engine import keeper_link, kept_cache
from shadow_core.in_engine.hooks import Hooks
from shadow_core.in_engine.memory.arena import Arena
from shadow_core.in_engine.memory.checksums import HostChecksums
from shadow_core.in_engine.memory.rank import Rank
from shadow_core.in_engine.pace import Pace
from shadow_core.in_engine.parking import Parking
from shadow_core.pages.backend import HOST, PAGE
from tests.standin import model

BLOCKS = 4096


def words(address, count):
    return np.ctypeslib.as_array((ctypes.c_int64 * count).from_address(address))


class KeyWeights:
    """One page, which has the key."""

    size, private, pooled = PAGE, 0, 0
    loading = nullcontext

    def __init__(self, backend, lease, name, sealed):
        self.writer, arena = sealed is None, Arena(backend)
        fd = lease.allocate(name, PAGE) if self.writer else lease.pages[name].fd
        arena.map(arena.take(PAGE), PAGE, fd, writable=self.writer)
        self.words = words(arena.base, 8)

    def layout(self, loaded):
        return str(loaded.place)

    def share(self, loaded):
        loaded.weights = self.words[loaded.place :]
        if self.writer:
            loaded.weights[0] = loaded.checkpoint ^ loaded.packing

    def has_addresses(self):
        return False

    def seal(self):
        return []


class Device:
    """Host memory. Each KV block holds the chain's state after the block's last token."""

    def __init__(self, me, args):
        self.checkpoint, self.place, self.packing = args["key"], args["place"], args["packing"]
        fingerprint = {name: args[name] for name in ("model", "key", "engine", "kv_dtype")}
        self.rank = Rank(
            me, HOST, args["node_rank"], fingerprint, ["kv_dtype"], {"--share": args["share"]}
        )
        self.rank.load(lambda: self, kind=KeyWeights)
        size = self.rank.kv_budget(lambda: args["kv_bytes"] or PAGE, fixed=bool(args["kv_bytes"]))
        self.kv = words(address := self.rank.kv.take(size), BLOCKS)
        self.checksums = HostChecksums([(address, 8, 8)], BLOCKS, self.rank.kv.take(BLOCKS * 8))

    def key(self):
        return int(self.weights[0]) ^ self.packing

    def promoted(self, cache):
        pass

    def command(self, cache, text):
        """`!flip N` changes a bit of the Nth block that was cached, and `!fill` all blocks."""
        if text.startswith("!flip"):
            self.kv[list(cache.blocks.values())[int(text.split()[1])]] ^= 1 << 20
        elif text.startswith("!lend"):  # the first, as to a peer
            cache.journal.lend([next(iter(cache.blocks.values()))], 1)
        elif text.startswith("!fill"):
            self.kv[:] = -1


class Cache(kept_cache.Cache):
    units, width, journal = BLOCKS, 1, None

    def __init__(self, device):
        self.device, self.busy = device, False
        self.clear("")

    def clear(self, lineage):
        if not self.busy:
            self.free = dict.fromkeys(range(BLOCKS))  # block: the prefix that it holds
            self.blocks, self.quarantine = {}, []
        return not self.busy

    def drop(self, block):
        if self.blocks.get(prefix := self.free.pop(block, None)) == block:
            del self.blocks[prefix]

    def follow(self, changes):
        for block in changes.units.tolist():
            self.drop(block)
            self.free[block] = None
        for block, (prefix,) in zip(changes.kept.tolist(), changes.payloads.tolist(), strict=True):
            self.free[block], self.blocks[prefix] = prefix, block

    def adopt(self, hot):
        self.quarantine = hot.tolist()
        for block in self.quarantine:
            self.drop(block)
        self.free = dict(sorted(self.free.items(), key=lambda item: item[1] is not None))
        self.device.promoted(self)
        return len(self.blocks) * model.BLOCK

    def release(self):
        self.free = dict.fromkeys(self.quarantine) | self.free
        self.device.command(self, "!released")
        self.quarantine = []

    def claim(self):
        self.drop(block := next(iter(self.free)))
        if self.journal:
            self.journal.claim([block])
        return block

    def store(self, prefix, state):
        block = self.claim()
        self.device.kv[block] = state
        if self.journal:
            self.journal.publish([block], np.array([[prefix]], np.uint64))
        self.free[block], self.blocks[prefix] = prefix, block


def generate(cache, key, request):
    """Yields each new token, with the number of tokens that were cache hits, or None while held."""
    tokens = request["prompt"] + request["generated"]
    state = prefix = done = 0
    for start in range(0, len(tokens) - model.BLOCK + 1, model.BLOCK):
        longer = hash((prefix, *tokens[start : start + model.BLOCK])) % 2**63
        if longer not in cache.blocks:
            break
        prefix, state, done = longer, int(cache.device.kv[cache.blocks[longer]]), done + model.BLOCK
    cached, last = done, len(request["prompt"]) + request.get("held_at", 0)
    while True:
        while len(tokens) >= last and os.path.exists(request.get("held_while", "")):
            yield None
        while done < len(tokens):
            state = model.step(state, tokens[done], key)
            done += 1
            if done % model.BLOCK == 0:
                prefix = hash((prefix, *tokens[done - model.BLOCK : done])) % 2**63
                cache.store(prefix, state)
        tokens.append(model.choose(state, request["choice"]))
        yield tokens[-1], cached


def misbehave(parking, text):
    if text == "!crash":
        os.kill(os.getpid(), signal.SIGKILL)
    elif text == "!segfault":
        ctypes.string_at(0)
    elif text == "!hang":
        time.sleep(3600)
    elif text == "!illegal":
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    elif text == "!oom":
        raise RuntimeError("CUDA out of memory")
    elif text == "!prefill":
        parking.pace.step_issued(100)
        time.sleep(4)
        parking.step_finished()
    elif text == "!python":  # slow, but never at one place
        end = time.monotonic() + 3
        while time.monotonic() < end:
            (lambda: time.sleep(0.01))()
    elif text.startswith("!under "):  # stands still under a frame of this file and function
        file, name = text.split()[1:]
        exec(compile(f"def {name}(): time.sleep(4)\n{name}()", file, "exec"), {"time": time})
    elif text == "!compile":
        spin = "import time\nend = time.time() + 5\nwhile time.time() < end: pass"
        subprocess.run([sys.executable, "-c", spin], check=True)


def meet_ranks(count):
    if not count:
        return []
    with socket.create_server(("127.0.0.1", keeper_link.settings().first_port)) as server:
        return [server.accept()[0] for _ in range(count)]


def main(args, link):
    keeper_link.install(Hooks("shadow-engine", [], []))
    me = keeper_link.connect()
    with me.guard():
        if args["cuda"]:
            from tests.standin.cuda import CudaDevice

            device = CudaDevice(me, args)
        else:
            device = Device(me, args)
        # A test changes later engines' behaviour by writing this file.
        quirk = Path(args["quirks"]).read_text() if Path(args["quirks"]).is_file() else ""
        while quirk == "gated" and Path(args["quirks"]).exists():
            time.sleep(0.02)
        if quirk == "handler":  # as a library that prints a stack of its own, slowly
            ctypes.CDLL(None).signal(signal.SIGSEGV, ctypes.CDLL(None).pause)
        if quirk == "fail":
            raise RuntimeError("told to fail")
        while quirk == "stuck":
            time.sleep(3600)
        if quirk == "slow":  # for longer than a start may stand still
            with open(args["quirks"] + ".download", "wb", buffering=0) as download:
                for _ in range(32):
                    download.write(bytes(2 << 20))
                    time.sleep(0.5)
        others = meet_ranks(args["nnodes"] - 1)
        cache, inbox, running = Cache(device), queue.SimpleQueue(), {}
        pace = Pace(me.heartbeat, on_gpu=False)
        kept = kept_cache.KeptCache(me, cache, device.checksums, pace)
        parking = Parking(me, kept, pace, lambda: inbox.put({}))
        if quirk.startswith("!"):  # on waking
            device.promoted = lambda _: misbehave(parking, quirk)
        threading.Thread(
            target=lambda: [inbox.put(json.loads(line)) for line in link.makefile()], daemon=True
        ).start()
        link.sendall(b"[]\n")
        while True:
            while not running or not inbox.empty():
                request = inbox.get()
                if "prompt" in request:
                    text = bytes(request["prompt"]).decode()
                    if text.startswith("!") and not Path(args["quirks"] + text).exists():
                        if text.endswith(" once"):
                            Path(args["quirks"] + text).touch()
                        misbehave(parking, text.removesuffix(" once"))
                        device.command(cache, text.removesuffix(" once"))
                    key = device.key() + (quirk == "wrong")
                    running[request["id"]] = generate(cache, key, request)
                running.pop(request.get("abort"), None)
                cache.busy = bool(running)
                parking.turn()
            parking.pace.step_issued(len(running))
            if (fault := Path(f"{args['quirks']}.step")).exists():  # in the next step, once
                texts = fault.read_text().split(",")
                fault.unlink()
                for text in texts:
                    device.command(cache, text)
                    misbehave(parking, text)
            time.sleep(args["step"])
            for rank in others:
                with suppress(OSError):
                    rank.sendall(b".")
                    if rank.recv(1):
                        continue
                time.sleep(3600)  # as a collective that waits for its timeout
            outputs = [[id, *output] for id, g in running.items() if (output := next(g))]
            link.sendall(json.dumps(outputs).encode() + b"\n")
            parking.step_finished()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), socket.socket(fileno=int(sys.argv[2])))
