"""Whatever an engine was doing to its offloaded chunks, the next finds only true ones."""

import mmap

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shadow_core.in_engine.memory.host_tier import HostTier
from shadow_core.journal.rows import RECENT_STEPS

COUNT, LENGTH, ORIGIN = 4, 16, b"12345678"


def opened(memory, origin=ORIGIN, after_fault=False):
    tier = HostTier(memory, COUNT, LENGTH)
    tier.open(origin, after_fault)
    for check in tier._checks:
        check.result(30)
    return tier, tier.proven()


def fresh():
    return mmap.mmap(-1, HostTier.size(COUNT, LENGTH))


def store(tier, unit, key):
    ticket = tier.claim(units := np.array([unit]))
    tier.chunks[unit] = key
    tier.written(units, [bytes([key])], ticket).result(30)


ACTS = st.sampled_from(["begin", "copy", "end", "damage", "forget", "die"])


@given(st.lists(st.tuples(ACTS, st.integers(0, COUNT - 1)), max_size=60))
def test_a_proven_chunk_has_the_bytes_of_its_key_and_no_whole_one_is_lost(acts):
    memory, copies, whole = fresh(), [], {}
    tier, _ = opened(memory)
    for key, (act, unit) in enumerate([*acts, ("die", 0)], 1):
        if act == "begin":
            copies.append((unit, key, tier.claim(np.array([unit]))))
            tier.chunks[unit, : LENGTH // 2] = key
            whole.pop(unit, None)
        elif act == "copy":
            store(tier, unit, key)
            whole[unit] = bytes([key])
        elif act == "end" and copies:  # perhaps long after the chunk has gone to another key
            unit, its, ticket = copies.pop(0)
            if is_current := tier._tickets[unit] == ticket:
                tier.chunks[unit] = its
            tier.written(np.array([unit]), [bytes([its])], ticket).result(30)
            whole |= {unit: bytes([its])} if is_current else {}
        elif act == "damage":
            tier.chunks[unit, -1] = -key
            whole.pop(unit, None)
        elif act == "forget":
            tier.forget()
            whole = {}
        elif act == "die":
            (tier, proven), copies = opened(memory), []
            assert proven == whole
            assert all(tier.chunks[n].tobytes() == its * LENGTH for n, its in proven.items())


def test_the_last_steps_are_distrusted_after_a_fault_and_for_good():
    tier, _ = opened(memory := fresh())
    store(tier, 2, 1)
    for _ in range(RECENT_STEPS + 1):
        tier.step_finished()
    store(tier, 0, 2)
    assert opened(memory, after_fault=True)[1] == opened(memory)[1] == {2: b"\x01"}


def test_chunks_come_oldest_first_and_only_to_their_own_origin():
    tier, _ = opened(memory := fresh())
    for key, unit in enumerate((3, 0, 2), 1):
        store(tier, unit, key)
    assert [*opened(memory)[1]] == [3, 0, 2] and opened(memory, b"another!")[1] == {}


def test_a_shadows_steps_leave_the_tier_alone():
    tier, _ = opened(memory := fresh())
    store(tier, 0, 1)
    before, shadow = memory[:], HostTier(memory, COUNT, LENGTH)
    for _ in range(2 * RECENT_STEPS):
        shadow.step_finished()
    assert memory[:] == before
