"""The stand-in on a GPU: a plain torch model in the pool, and a CUDA graph that reads its KV."""

import json
import threading
import time
from pathlib import Path

import torch

from shadow_core.in_engine.memory.rank import Rank
from shadow_core.in_engine.memory.tensors import device_name
from tests.standin import model
from tests.standin.scheduler import BLOCKS

WORDS = 1 << 17  # in a block, so that KV takes 4 GiB
VICTIM_BLOCKS = 1024
CANARY = 7


class Model(torch.nn.Module):
    """2 GiB of weights, with the traits that break sharing by name or by size."""

    def __init__(self, pointers):
        super().__init__()

        def parameter(tensor):
            return torch.nn.Parameter(tensor, requires_grad=False)

        with torch.device("cuda"):
            self.embed = parameter(torch.empty(1 << 28))
            self.other = parameter(torch.empty(1 << 28))
            self.workspace = torch.zeros(128)
            self.register_buffer("large_workspace", torch.zeros(8 << 20))
            # These four share a segment.
            self.left = parameter(torch.empty(1 << 20))
            self.beside = torch.arange(1 << 20, dtype=torch.float32)
            self.right = parameter(torch.empty(1 << 20))
            self.counter = parameter(torch.ones(1 << 20))
            self.huge = torch.zeros(40 << 20)
            self.mixed = torch.tensor([12, self.embed.data_ptr()])
            self.table = torch.zeros(1 << 18, dtype=torch.long) if pointers else None
        self.head = self.embed
        self.view = self.other[1000:2000]

    def load(self):
        self.embed.fill_(3)
        for weight in (self.other, self.left, self.right):
            weight.fill_(5)
        if self.table is not None:
            self.table.fill_(self.other.data_ptr())

    def derive(self):
        self.other[: 1 << 24].cumsum(0)
        self.late = torch.empty(1 << 24, device="cuda")  # where that temporary was
        self.packed = self.other[: 1 << 24].cumsum(0)
        self.scale = (self.embed * 2).max()  # junk in a shadow, and a temporary of 1 GiB

    def forward(self):
        for written in (self.workspace, self.large_workspace, self.counter):
            written.add_(1)
        assert self.mixed.tolist() == [12, self.embed.data_ptr()]
        assert self.table is None or self.table[-1] == self.other.data_ptr()
        assert (self.left[-1], self.right[0], self.packed[1]) == (5, 5, 10)
        return (self.head[-1] + self.view[0] + self.scale).long() + (model.KEY - 14)

    def rarely(self):
        """No check runs this."""
        assert (self.beside[7], self.huge[-1], self.late[-1]) == (7, 0, 0)
        for written in (self.beside, self.huge, self.late):
            written.add_(1)


class Kv:
    """Reads go through a graph that was captured on scratch."""

    def __init__(self, blocks):
        self.blocks, self.index = blocks, torch.zeros(1, dtype=torch.long, device="cuda")
        self.graph = torch.cuda.CUDAGraph()
        blocks[:, 0].index_select(0, self.index)
        with torch.cuda.graph(self.graph):
            self.value = blocks[:, 0].index_select(0, self.index)

    def __getitem__(self, block):
        self.index.fill_(block)
        self.graph.replay()
        return self.value.item()

    def __setitem__(self, block, state):
        self.blocks[block, 0] = state
        torch.cuda.current_stream().synchronize()


class CudaDevice:
    def __init__(self, me, args):
        self.rank = Rank(me, device_name("cuda:0"), 0, {"model": args["model"]})
        self.report = Path(args["quirks"]).with_name("canaries.json")

        def load():
            loaded = Model(args["pointers"])
            self.rank.read_checkpoint(loaded.load, only_copies=True)
            loaded.derive()
            return loaded

        self.model = self.rank.load(load)
        self.rank.kv_budget(lambda: BLOCKS * WORDS * 8, fixed=True)
        with self.rank.kv_allocation(lambda size: size > 1 << 20):
            self.kv = Kv(torch.zeros(BLOCKS, WORDS, dtype=torch.long, device="cuda"))
        self.rank.watch_kv([self.kv.blocks], BLOCKS)
        self.checksums = self.rank.checksums
        self.fill([0, 1])  # so that these kernels are loaded before they are needed in a hurry
        self.damaged([0, 1])

    def key(self):
        return self.model().item()

    def fill(self, blocks):
        self.kv.blocks[:, 1:].index_fill_(0, torch.tensor(blocks, device="cuda").long(), CANARY)

    def damaged(self, blocks):
        return sum((self.kv.blocks[block, 1:] != CANARY).any().item() for block in blocks)

    def promoted(self, cache):
        """Put a canary in every block that we may use, and in one that we may not, as a control."""
        self.control = cache.quarantine[:1]
        self.usable = [block for block, prefix in cache.free.items() if prefix is None]
        self.fill(self.control)
        self.fill(self.usable)

    def command(self, cache, text):
        if text == "!scribble":
            first = min(cache.claim() for _ in range(VICTIM_BLOCKS))
            threading.Thread(target=self.scribble, args=[first], daemon=True).start()
        elif text == "!released":
            self.control_hit = self.damaged(self.control)
            self.released = list(cache.quarantine)
            self.fill(self.released)
        elif text == "!canaries":
            time.sleep(1)
            counts = {"usable": len(self.usable), "released": len(self.released)}
            counts |= {"damaged": self.damaged(self.usable + self.released)}
            self.report.write_text(json.dumps(counts | {"control_hit": self.control_hit}))
        elif text.startswith("!flip"):
            self.kv.blocks[list(cache.blocks.values())[int(text.split()[1])], -1] ^= 1 << 63 - 1
        elif text.startswith("!fill"):
            self.kv.blocks.fill_(-1)
        elif text == "!assert":
            self.kv.index[torch.full((1,), 9, device="cuda")].item()
        elif text == "!spin":
            torch.cuda._sleep(1 << 60)
            torch.cuda.synchronize()
        elif text == "!rarely":
            self.model.rarely()
            torch.cuda.synchronize()
        elif text.startswith("!write-"):
            getattr(self.model, text.removeprefix("!write-")).zero_()
            torch.cuda.synchronize()

    def scribble(self, first):
        """Write without pause, with the launch queue full."""
        with torch.cuda.stream(torch.cuda.Stream()):
            while True:
                self.kv.blocks[first : first + VICTIM_BLOCKS].add_(1)
