"""Whatever the layout of the KV tensors, damage shows in the block that has it and in no other."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shadow_core.base.errors import ShadowError
from shadow_core.in_engine.memory.checksums import HostChecksums, stripes_of

UNITS = 7


def as_tensor(array):
    return SimpleNamespace(
        element_size=lambda: array.itemsize,
        stride=lambda: [step // array.itemsize for step in array.strides],
        shape=array.shape,
        data_ptr=lambda: array.ctypes.data,
    )


def check_every_way(checksums, blocks, unit, place, bit):
    """`blocks` is a view of the KV memory with a row for each unit."""
    every = np.arange(UNITS)
    checksums.record(every)
    assert checksums.damaged(every).tolist() == []
    blocks[(unit, *np.unravel_index(place % np.prod(blocks.shape[1:]), blocks.shape[1:]))] ^= bit
    assert checksums.damaged(every).tolist() == [unit]
    checksums.wipe(other := np.array([(unit + 1) % UNITS]))
    assert not blocks[other[0]].any()
    assert checksums.damaged(every).tolist() == sorted([unit, other[0]])


@given(
    order=st.permutations(range(4)),
    split=st.sampled_from([1, 2]),
    unit=st.integers(0, UNITS - 1),
    place=st.integers(0, 1000),
    bit=st.integers(0, 14),
)
def test_one_bit_shows_in_any_layout(order, split, unit, place, bit):
    shape = np.array([UNITS * split, 2, 3, 5])  # the kernel's blocks, layers, keys, heads
    memory = np.random.default_rng(0).integers(1, 1 << 15, (*shape[order], 4), np.int16)
    kv, sums = memory.transpose(*np.argsort(order), 4), np.zeros(UNITS, np.uint64)
    stripes = stripes_of([as_tensor(kv[:, layer]) for layer in range(2)], UNITS)
    blocks = kv.reshape(UNITS, split, *kv.shape[1:])
    check_every_way(HostChecksums(stripes, UNITS, sums.ctypes.data), blocks, unit, place, 1 << bit)


def test_layers_that_share_memory_are_summed_once():
    pages = np.zeros((2, UNITS, 64), np.int16)
    views = [view for page in pages for view in (page[:, :3], page[:, 3:50], page[:, 8:])]
    stripes = stripes_of(map(as_tensor, views[::-1] + list(pages)), UNITS)
    assert stripes == [(page.ctypes.data, 128, 128) for page in pages]


@pytest.mark.parametrize("other", [np.s_[: 4 * UNITS], np.s_[4 : 4 + 8 * UNITS]])
def test_layers_that_disagree_on_where_a_block_lies_are_refused(other):
    memory = np.zeros(16 * UNITS, np.int16)
    views = [view.reshape(UNITS, -1) for view in (memory[: 8 * UNITS], memory[other])]
    with pytest.raises(ShadowError, match="different blocks"):
        stripes_of(map(as_tensor, views), UNITS)


def test_memory_that_is_zeroed_with_its_sums_is_damaged():
    kv, sums = np.zeros((UNITS, 4), np.int64), np.zeros(UNITS, np.uint64)
    checksums = HostChecksums(stripes_of([as_tensor(kv)], UNITS), UNITS, sums.ctypes.data)
    assert len(checksums.damaged(np.arange(UNITS))) == UNITS


@pytest.mark.parametrize(("shape", "said"), [((6, 4), "has no 7 blocks"), ((7, 3), "8-byte")])
def test_a_layout_that_cannot_be_checked_is_named(shape, said):
    with pytest.raises(ShadowError, match=said):
        stripes_of([as_tensor(np.zeros(shape, np.int16))], UNITS)


@pytest.mark.gpu
@pytest.mark.parametrize("words", [3, 256, 5000])
def test_one_bit_shows_on_a_gpu(words):
    import torch

    from shadow_core.in_engine.memory.cuda_checksums import CudaChecksums

    kv = torch.randint(1, 1 << 15, (9, 2, UNITS, 4 * words), dtype=torch.int16, device="cuda")
    sums = torch.zeros(UNITS, dtype=torch.int64, device="cuda")
    checksums = CudaChecksums(stripes_of(kv, UNITS), UNITS, sums.data_ptr(), kv.device)
    for unit, place in ((1, 0), (6, -1), (3, 12345)):
        kv.random_(1, 1 << 15)
        check_every_way(checksums, kv.movedim(2, 0), unit, place, 1 << unit)
