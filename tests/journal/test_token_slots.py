"""Slot chains: whatever a writer did, a follower only ever finds slots that hold their prefix."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shadow_core.journal import token_slots
from shadow_core.journal.rows import Journal
from shadow_core.journal.token_slots import Prefix, TokenSlots

SLOTS = 16
KEYS = (0, 2**127 + 5)


class Writer:
    """An engine whose slots remember the whole prefix that was computed into them."""

    def __init__(self):
        self.memory = bytearray(Journal.size(SLOTS, token_slots.WIDTH))
        self.journal = self.view()
        self.journal.format()
        self.chains, self.truth = TokenSlots(SLOTS), {}
        self.sequences, self.unpublished = [], []

    def view(self):
        return Journal(self.memory, SLOTS, token_slots.WIDTH)

    def holds(self, key, tokens, slots):
        return all(self.truth.get(s) == (key, *tokens[: n + 1]) for n, s in enumerate(slots))

    def extend(self, key, tokens, slots, new_tokens, new_slots):
        """Compute more of a sequence, evicting whatever the new slots held."""
        new_slots = [slot for slot in new_slots if slot not in slots][: len(new_tokens)]
        if not new_slots or not self.holds(key, tokens, slots):
            return
        self.chains.claim(self.journal, np.array(new_slots))
        start = max(len(slots) - 1, 0)
        tokens, slots = [*tokens, *new_tokens[: len(new_slots)]], [*slots, *new_slots]
        self.truth |= {slot: (key, *tokens[: n + 1]) for n, slot in enumerate(slots)}
        self.sequences.append((key, tokens, slots))
        prefix = Prefix(key, np.array(tokens[start:]), np.array(slots[start:]))
        self.unpublished.append((prefix, start, self.chains.claims))

    def publish(self):
        while self.unpublished:
            self.chains.publish(self.journal, *self.unpublished.pop(0))


def taken(follower):
    prefixes = map(follower.prefix_to, follower.leaves())
    return [(c.key, c.tokens.tolist(), c.slots.tolist()) for c in prefixes]


growth = st.tuples(
    st.integers(0, 9),
    st.integers(0, 6),
    st.lists(st.integers(0, 2), min_size=1, max_size=4),
    st.lists(st.integers(0, SLOTS - 1), min_size=1, max_size=4, unique=True),
)


@given(st.lists(growth | st.sampled_from(["publish", "follow"]), min_size=5, max_size=40))
def test_every_chain_is_true_however_late_it_is_published_or_followed(actions):
    writer = Writer()
    view, follower, meanings = writer.view(), TokenSlots(SLOTS), {}
    for action in actions:
        if action == "publish":
            writer.publish()
        elif action == "follow":
            follower.follow(view.changes())
            for leaf, prefix in zip(follower.leaves(), taken(follower), strict=True):
                assert meanings.setdefault(leaf, prefix) == prefix
        else:
            which, keep, *new = action
            earlier = writer.sequences[-1 - which :][:1] if keep else []
            key, tokens, slots = earlier[0] if earlier else (KEYS[which % 2], [], [])
            writer.extend(key, tokens[:keep], slots[:keep], *new)
    follower.follow(view.changes())
    latecomer = TokenSlots(SLOTS)
    latecomer.follow(writer.view().changes())
    found = taken(follower)
    assert found == taken(latecomer)
    for key, tokens, slots in found:
        assert writer.holds(key, tokens, slots)
        assert not set(slots) & set(view.hot().tolist())


def test_branches_are_kept_and_a_claim_cuts_all_behind_it():
    writer, key = Writer(), KEYS[1]
    writer.extend(key, [], [], [7, 8, 9], [1, 2, 3])
    writer.extend(key, [7, 8, 9], [1, 2, 3], [4, 5], [4, 5])
    writer.extend(key, [7], [1], [6], [6])
    writer.publish()
    for expected in (
        [(key, [7, 8, 9, 4, 5], [1, 2, 3, 4, 5]), (key, [7, 6], [1, 6])],
        [(key, [7, 6], [1, 6])],
    ):
        follower = TokenSlots(SLOTS)
        follower.follow(writer.view().changes())
        assert taken(follower) == expected
        writer.chains.claim(writer.journal, np.array([2]))
