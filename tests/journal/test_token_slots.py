"""Slot chains: whatever a writer did, a follower only ever finds slots that hold their prefix."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shadow_core.journal.rows import Journal
from shadow_core.journal.token_slots import Prefix, TokenSlots, Written

SLOTS, PEERS, SPAN = 16, 8, 2
KEYS = (0, 2**127 + 5)


def chains():
    return TokenSlots(SLOTS, PEERS, SPAN)


def page(token):
    """A slot's tokens. One that stands for an image takes nearly all of a word."""
    return [token, 2**62 + token]


class Writer:
    """An engine whose units remember the whole prefix that was computed into them."""

    def __init__(self):
        self.chains, self.truth = chains(), {}
        self.memory = bytearray(Journal.size(self.chains.units, self.chains.width))
        self.journal = self.view()
        self.journal.format()
        self.sequences, self.unpublished = [], []

    def view(self):
        return Journal(self.memory, self.chains.units, self.chains.width)

    def holds(self, key, tokens, units):
        """Unit 0 is none."""
        return all(self.truth.get(u) == (key, *tokens[: n + 1]) for n, u in enumerate(units) if u)

    def extend(self, key, tokens, slots, new_tokens, new_slots, new_peers=()):
        """Compute more of a sequence, evicting whatever the new units held."""
        new_slots = [slot for slot in new_slots if slot not in slots][: len(new_tokens)]
        if not new_slots or not self.holds(key, tokens, slots):
            return
        start = max(len(slots) - 1, 0)
        tokens, slots = [*tokens, *new_tokens[: len(new_slots)]], [*slots, *new_slots]
        peers = [*[0] * len(slots), *new_peers][-len(slots) :]  # an older slot may get one too
        self.chains.claim(self.journal, np.array([*new_slots, *filter(None, peers)]))
        for units in (slots, peers):
            self.truth |= {unit: (key, *tokens[: n + 1]) for n, unit in enumerate(units) if unit}
        self.sequences.append((key, tokens, slots))
        parts = [*map(page, tokens)], slots, peers
        prefix = Prefix(key, *(np.array(part[start:]) for part in parts))
        self.unpublished.append(Written(prefix, start, self.chains.claims))

    def publish(self):
        self.chains.publish(self.journal, self.unpublished)
        self.unpublished = []

    def followed(self):
        (follower := chains()).follow(self.view().changes())
        return follower


def taken(follower):
    prefixes = [*map(follower.prefix_to, follower.leaves())]
    assert all(row == page(row[0]) for prefix in prefixes for row in prefix.tokens.tolist())
    return [(p.key, p.tokens[:, 0].tolist(), p.slots.tolist()) for p in prefixes]


growth = st.tuples(
    st.integers(0, 9),
    st.integers(0, 6),
    st.lists(st.integers(0, 2), min_size=1, max_size=4),
    st.lists(st.integers(1, SLOTS - 1), min_size=1, max_size=4, unique=True),
    st.lists(st.integers(SLOTS + 1, SLOTS + PEERS - 1), max_size=3, unique=True),
)


@given(st.lists(growth | st.sampled_from(["publish", "follow"]), min_size=5, max_size=40))
def test_every_chain_is_true_however_late_it_is_published_or_followed(actions):
    writer = Writer()
    view, follower, meanings, peers = writer.view(), chains(), {}, {}
    for action in [*actions, "follow"]:
        if action == "publish":
            writer.publish()
        elif action == "follow":
            repaired = follower.follow(view.changes())
            for leaf, prefix in zip(follower.leaves(), taken(follower), strict=True):
                assert meanings.setdefault(leaf, prefix) == prefix
                now = follower.prefix_to(leaf).peers
                assert writer.holds(*prefix[:2], now.tolist())
                assert set(np.array(prefix[2])[peers.get(leaf, now) != now]) <= set(repaired)
            peers = {leaf: follower.prefix_to(leaf).peers for leaf in follower.leaves()}
        else:
            which, keep, *new = action
            earlier = writer.sequences[-1 - which :][:1] if keep else []
            key, tokens, slots = earlier[0] if earlier else (KEYS[which % 2], [], [])
            writer.extend(key, tokens[:keep], slots[:keep], *new)
    found = taken(follower)
    assert found == taken(writer.followed())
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
        assert taken(writer.followed()) == expected
        writer.chains.claim(writer.journal, np.array([2]))


def test_a_growing_answer_stays_one_segment_until_it_loses_a_slot():
    writer = Writer()
    view, follower, numbers = writer.view(), chains(), set()
    for length in range(3):
        writer.extend(0, [7] * length, [1, 2][:length], [7], [length + 1])
        writer.publish()
        follower.follow(view.changes())
        numbers |= {number for number, _ in follower.leaves()}
    assert len(numbers) == 1 and taken(follower) == [(0, [7, 7, 7], [1, 2, 3])]
    # The engine has swapped slot 2 for an equal one, and takes it again for the next token.
    writer.chains.claim(writer.journal, np.array([2]))
    end = Prefix(0, np.array([page(7), page(8)]), np.array([3, 2]), np.zeros(2, int))
    writer.chains.publish(writer.journal, [Written(end, 2, writer.chains.claims)])
    follower.follow(view.changes())
    assert taken(follower) == [(0, [7], [1])]


def test_a_claimed_peer_cuts_nothing():
    writer = Writer()
    writer.extend(0, [], [], [7, 8, 9], [1, 2, 3], [SLOTS + 1, SLOTS + 2])
    writer.publish()
    writer.chains.claim(writer.journal, np.array([SLOTS + 1]))
    follower = writer.followed()
    (leaf,) = follower.leaves()
    assert taken(follower) == [(0, [7, 8, 9], [1, 2, 3])]
    assert follower.prefix_to(leaf).peers.tolist() == [0, 0, SLOTS + 2]


def test_a_chain_is_mended_when_the_engine_has_replaced_its_first_slots():
    writer = Writer()
    writer.extend(0, [], [], [7, 8, 9], [1, 2, 3])
    writer.extend(0, [], [], [7], [4])
    writer.publish()
    writer.chains.claim(writer.journal, np.array([1]))
    assert taken(writer.followed()) == [(0, [7], [4])]
    prefix = Prefix(0, np.array([*map(page, [7, 8, 9])]), np.array([4, 2, 3]), np.zeros(3, int))
    writer.chains.publish(writer.journal, [Written(prefix, 0, writer.chains.claims)])
    assert taken(writer.followed()) == [(0, [7, 8, 9], [4, 2, 3])]
