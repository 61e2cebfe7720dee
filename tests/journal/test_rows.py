"""The journal never says that a unit holds what it does not, wherever its writer dies."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shadow_core.journal.rows import Journal

UNITS, WIDTH = 4, 2
SIZE = Journal.size(UNITS, WIDTH)
WRITING = "being written"
steps = st.lists(
    st.tuples(st.sampled_from(["claim", "publish", "forget"]), st.integers(0, UNITS - 1))
)


def formatted():
    memory = bytearray(SIZE)
    journal = Journal(memory, UNITS, WIDTH)
    assert not journal.valid
    journal.format()
    return memory, journal


def history(actions):
    """Yields the journal's bytes before and after each action, and what the units then hold."""
    memory, journal = formatted()
    truth = {}
    for number, (action, unit) in enumerate(actions, 1):
        before = bytes(memory)
        if action == "claim":
            journal.claim([unit])
            yield before, bytes(memory), dict(truth)
            truth[unit] = WRITING  # the device starts only once the claim is whole
            before = bytes(memory)
        elif action == "publish" and truth.get(unit) == WRITING:
            truth[unit] = [number, unit]
            journal.publish([unit], np.array([truth[unit]], np.uint64))
        elif action == "forget":
            journal.forget()
        yield before, bytes(memory), dict(truth)


class Follower:
    def __init__(self):
        self.memory, self.kept = bytearray(SIZE), {}
        self.journal = Journal(self.memory, UNITS, WIDTH)

    def sees(self, data):
        self.memory[:] = data
        changes = self.journal.changes()
        self.kept = {unit: what for unit, what in self.kept.items() if unit not in changes.units}
        self.kept |= zip(changes.kept.tolist(), changes.payloads.tolist(), strict=True)
        return self

    def check(self, truth):
        assert all(truth[unit] == payload for unit, payload in self.kept.items())
        assert {u for u, what in truth.items() if what == WRITING} <= set(self.journal.hot())


@given(steps)
def test_a_write_cut_at_any_byte_leaves_the_truth(actions):
    for before, after, truth in history(actions[:8]):
        for cut in (n for n in range(SIZE) if before[n] != after[n]):
            for torn in (after[:cut] + before[cut:], before[:cut] + after[cut:]):
                Follower().sees(before).sees(torn).check(truth)


@given(steps, st.randoms())
def test_following_now_and_then_equals_reading_at_the_end(actions, random):
    follower = Follower()
    for before, after, truth in history(actions):
        if random.random() < 0.5:  # in the middle of a write
            follower.sees(bytes(random.choice(pair) for pair in zip(before, after, strict=True)))
        if random.random() < 0.5:
            fresh = Follower().sees(after)
            follower.sees(after).check(truth)
            assert follower.kept == fresh.kept
            assert list(follower.journal.hot()) == list(fresh.journal.hot())


def test_any_flipped_bit_costs_cache_and_never_truth():
    actions = [(action, unit) for unit in (0, 1) for action in ("claim", "publish")]
    *_, (_, whole, truth) = history([*actions, ("claim", 2)])
    assert Follower().sees(whole).kept == {0: truth[0], 1: truth[1]}
    for bit in range(8 * SIZE):
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        if (follower := Follower().sees(damaged)).journal.valid:
            follower.check(truth)


def test_another_shape_or_an_interrupted_wipe_is_not_valid():
    memory, journal = formatted()
    assert journal.valid and not Journal(memory, UNITS - 1, WIDTH).valid
    journal.invalidate()
    assert not journal.valid


def test_version_3_keeps_its_bytes():
    memory, _ = formatted()
    assert memory[:16] == b"shadowKV\x03\0\0\0\0\0\0\0"
    assert memory[40:48].hex() == "b5adcb7bc28f5a71"
