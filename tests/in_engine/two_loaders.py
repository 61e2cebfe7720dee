"""A first and a later engine's weights, side by side in host memory."""

import itertools
import random
import sys

import psutil
import torch

from shadow_core.base.folder import Folder
from shadow_core.in_engine.memory.contents import Span, words
from shadow_core.in_engine.memory.host_weights import HostWeights
from shadow_core.in_engine.memory.lease import Lease
from shadow_core.in_engine.memory.segments import Block, Segments
from shadow_core.pages.backend import HOST, PAGE
from shadow_core.pages.host import HostBackend

CPU = torch.device("cpu")
SHARED = ("parameter", "derived", "buffer from the checkpoint")
PRIVATE = ("workspace", "constructor's", "late workspace", "blank parameter", "table")
WRITTEN = ("written parameter", "shuffled parameter")


def is_writable(address):
    for region in psutil.Process().memory_maps(grouped=False):
        begin, end = (int(edge, 16) for edge in region.addr.split("-"))
        if begin <= address < end:
            return "w" in region.perms
    raise AssertionError(f"{address:x} is not mapped")


def noise(data, seed):
    data.random_(1 << 39, generator=torch.Generator().manual_seed(seed))


def load(lease, plan, seed):
    """Tensors of every kind, packed at random into segments as torch might. Each has 3 pages."""
    segments, chance = Segments(HostBackend(), lease, "weights", CPU, plan), random.Random(seed)
    kinds, blocks = chance.sample([*SHARED * 2, *PRIVATE, *WRITTEN], 13), []
    while left := len(kinds) - len(blocks):
        segments.allocate(chance.choice([PAGE, 60 * PAGE]))  # a temporary
        count, size = chance.randint(1, min(left, 4)), 3 * PAGE - 512
        segment = Span(segments.allocate(count * 3 * PAGE), count * 3 * PAGE)
        blocks += [Block(Span(segment.address + n * size, size), segment) for n in range(count)]
    small = Span(segments.allocate(PAGE), PAGE)
    kinds, blocks = [*kinds, "small"], [*blocks, Block(Span(small.address, 24), small)]
    tensors = [(kind, words(block.span, CPU)) for kind, block in zip(kinds, blocks, strict=True)]
    for kind, data in tensors:
        if kind == "constructor's":
            noise(data, 0)
    early = zip(kinds, blocks, strict=True)
    segments.note_built(
        [block for kind, block in early if kind not in ("derived", "late workspace")]
    )
    for number, (kind, data) in enumerate(tensors):
        if kind in (*SHARED, *WRITTEN) and plan is None:
            noise(data, number)
        elif kind == "late workspace":
            data.fill_(-1)
        elif kind == "table":
            data.fill_(small.address)
        elif kind == "small":
            data.copy_(torch.tensor([12, small.address, 99 * (plan is None)]))
    segments.loaded(blocks, [data.data_ptr() for kind, data in tensors if "parameter" in kind])
    return segments, tensors


def check_segments(folder, seed):
    lease = Lease(folder, HOST, f"segments{seed}", {})
    writer, first = load(lease, None, seed)
    dict(first)["written parameter"][5] += 1
    shuffled = dict(first)["shuffled parameter"]
    shuffled[:2] = shuffled[:2].flip(0)
    before = [data.clone() for _, data in first]
    plan = writer.seal()
    lease.commit({})
    reader, later = load(Lease(folder, HOST, f"segments{seed}", {}), plan, seed)
    assert writer.has_addresses and writer.private == reader.private
    held = sum(page.size for page in lease.pages.values())
    assert held <= writer.size, "no byte is in GMS twice"
    own = dict(later)["small"].data_ptr()
    for (kind, ours), (_, theirs), was in zip(later, first, before, strict=True):
        assert torch.equal(theirs, was), kind
        if kind == "table":
            assert (ours == own).all()
        elif kind == "small":
            assert ours.tolist() == [12, own, 99]
        elif kind not in WRITTEN:
            assert torch.equal(ours, theirs), kind
        if kind in SHARED:
            for data in (ours, theirs):
                assert not is_writable(data.data_ptr() + data.nbytes // 2), kind
        else:
            ours.add_(1)
            assert torch.equal(theirs, was), kind
            theirs.add_(1)


def check_parameters(folder):
    def model():
        values = {"weight": torch.rand(5000), "blank": torch.zeros(5000), "counter": torch.ones(9)}
        values["table"] = torch.tensor([values["blank"].data_ptr()])
        return torch.nn.ParameterDict({k: torch.nn.Parameter(v, False) for k, v in values.items()})

    first, later, lease = model(), model(), Lease(folder, HOST, "parameters", {})
    writer = HostWeights(HostBackend(), lease, "weights", None)
    writer.share(first)
    first["counter"].add_(1)
    sealed = writer.seal()
    lease.commit({})
    HostWeights(HostBackend(), Lease(folder, HOST, "parameters", {}), "weights", sealed).share(
        later
    )
    assert torch.equal(first["weight"], later["weight"])
    assert later["table"].item() == later["blank"].data_ptr()
    for engine, name in itertools.product((first, later), ("blank", "counter")):
        assert not is_writable(engine["weight"].data_ptr())
        engine[name].add_(1)
    assert [engine[name][0] for engine in (first, later) for name in ("blank", "counter")] == [
        *(1, 3, 1, 2)
    ]


if __name__ == "__main__":
    check_parameters(Folder(sys.argv[1]))
    for seed in range(4):
        check_segments(Folder(sys.argv[1]), seed)
