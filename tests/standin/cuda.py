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
    """2 GiB of weights, with the traits that break sharing by name."""

    def __init__(self):
        super().__init__()
        with torch.device("cuda"):
            self.embed = torch.nn.Parameter(torch.empty(1 << 28), requires_grad=False)
            self.other = torch.nn.Parameter(torch.empty(1 << 28), requires_grad=False)
            self.workspace = torch.zeros(128)
            self.register_buffer("large_workspace", torch.zeros(8 << 20))
        self.head = self.embed
        self.view = self.other[1000:2000]

    def load(self):
        self.embed.fill_(3)
        self.other.fill_(5)

    def derive(self):
        self.scale = (self.embed * 2).max()  # junk in a shadow, and a temporary of 1 GiB

    def forward(self):
        self.workspace.add_(1)
        self.large_workspace.add_(1)
        return (self.head[-1] + self.view[0] + self.scale).long() + (model.KEY - 14)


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
            loaded = Model()
            self.rank.read_checkpoint(loaded.load, only_copies=True)
            loaded.derive()
            return loaded

        self.model = self.rank.load(load)
        self.rank.kv_budget(lambda: BLOCKS * WORDS * 8, fixed=True)
        with self.rank.kv_allocation(lambda size: size > 1 << 20):
            self.kv = Kv(torch.zeros(BLOCKS, WORDS, dtype=torch.long, device="cuda"))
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
        self.control, self.usable = cache.quarantine[:1], list(cache.free)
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
        elif text == "!write-weights":
            self.model.embed.zero_()
            torch.cuda.synchronize()

    def scribble(self, first):
        """Write without pause, with the launch queue full."""
        with torch.cuda.stream(torch.cuda.Stream()):
            while True:
                self.kv.blocks[first : first + VICTIM_BLOCKS].add_(1)
