"""The policy for requests that kill engines, against a simulated worker."""

import itertools
import math
import random
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from shadow_core.gateway import inquiry
from shadow_core.gateway.bodies import Fingerprint, Memory
from shadow_core.gateway.inquiry import Case, Inquiry

STEP = 0.25
REARM = 20
seeds = st.integers().map(random.Random)


class Request:
    names = itertools.count()

    def __init__(self, length=10, deadly_at=None, body=None):
        self.length, self.deadly_at, self.case = length, deadly_at, Case()
        self.body = body or Fingerprint(1, b"%d" % next(self.names))
        self.made, self.end, self.kills = 0, None, 0

    def copy(self):
        return Request(self.length, self.deadly_at, self.body)


class World:
    """Each step gives every running request a token, unless one of them kills the engine."""

    def __init__(self, *requests):
        self.inquiry, self.now, self.armed_at = Inquiry(), 0, 0
        self.requests, self.running, self.suspected = {}, [], set()
        self.framed = set()
        self.deaths = self.deaths_unarmed = 0
        self.send(*requests)

    def send(self, *requests):
        for request in requests:
            self.requests[request.case], request.case.body = request, request.body
            self.obey({request.case: self.inquiry.screen(request.case, self.now) or "cleared"})

    def obey(self, rulings):
        for case, ruling in rulings.items():
            request = self.requests[case]
            if ruling in ("tried", "cleared"):
                case.board(self.now)
                self.running.append(request)
            elif ruling == "suspected":
                self.suspected.add(request)
            else:
                request.end, case.over = ruling, True

    def die(self, from_within):
        self.deaths += 1
        self.deaths_unarmed += self.now < self.armed_at
        self.armed_at = self.now + REARM
        aboard, self.running = [request.case for request in self.running], []
        for case in aboard:
            case.reached = self.requests[case].made
        rulings = self.inquiry.died(aboard, from_within, self.now)
        for case, ruling in rulings.items():
            if from_within and ruling != "too_many_deaths":
                self.inquiry.remember(case, ruling == "guilty", self.now)
        self.obey(dict.fromkeys(aboard, "cleared") | rulings)

    def step(self, count=1):
        for _ in range(count):
            self.now += STEP
            self.obey(self.inquiry.review(self.now >= self.armed_at, self.now))
            if killers := [r for r in self.running if r.made == r.deadly_at]:
                killers[0].kills += 1
                if killers[0].case.proven:  # it cannot be told from a suspect's first steps
                    self.framed |= {r for r in self.running if r.case in self.inquiry.trial}
                self.die(from_within=True)
            for request in [] if killers else list(self.running):
                request.made += 1
                request.case.advance(self.now, request.made)
                if request.made == request.length:
                    request.end, request.case.over = "answered", True
                    request.case.prove()
                    self.running.remove(request)
        return self

    def finish(self):
        while self.running or self.inquiry.is_open:
            self.step()
        return self

    def ends(self, requests):
        return Counter(request.end for request in requests)


def shuffled(chance, *lists):
    requests = [request for some in lists for request in some]
    return chance.sample(requests, len(requests))


@given(st.integers(0, 20), st.integers(0, 15) | st.integers(0, 300), seeds)
def test_a_new_culprit_is_found_and_never_gets_the_last_engine(old, new, chance):
    streams, others = [Request(200) for _ in range(old)], [Request() for _ in range(new)]
    world, culprit = World(*streams).step(), Request(deadly_at=0)
    world.send(*shuffled(chance, others, [culprit]))
    world.finish()
    assert world.suspected == {culprit, *others} and culprit.end == "guilty"
    assert world.deaths <= (2 if new < inquiry.GROUPS else 2 + math.ceil(math.log2(new + 1)))
    assert world.deaths_unarmed == 0
    assert world.ends(streams + others).keys() <= {"answered"}


@given(st.integers(0, 3) | st.integers(0, 300), st.integers(1, 12), seeds)
def test_a_culprit_in_mid_answer_is_found(count, place, chance):
    others, culprit = [Request(20) for _ in range(count)], Request(20, deadly_at=place)
    world = World(*shuffled(chance, others, [culprit])).finish()
    assert culprit.end == "guilty" and world.ends(others).keys() <= {"answered"}
    assert world.deaths <= 2 + math.ceil(math.log2(count + 1))
    assert world.deaths_unarmed == 1  # the first death gave no reason to suspect it


def test_the_most_suspects_do_not_bring_a_culprit_to_the_limit_of_deaths():
    others, culprit = [Request(3) for _ in range(8192)], Request(deadly_at=1)
    World(culprit, *others).finish()
    assert culprit.end == "guilty" and {request.end for request in others} == {"answered"}


@given(st.lists(st.integers(0, 6), min_size=2, max_size=4), st.integers(0, 40), seeds)
def test_several_culprits_are_all_found(places, count, chance):
    others, culprits = [Request() for _ in range(count)], [Request(deadly_at=n) for n in places]
    world = World(*shuffled(chance, others, culprits)).finish()
    assert world.ends(culprits) == {"guilty": len(culprits)}
    assert world.ends(set(others) - world.framed).keys() <= {"answered"}
    bound = 2 + math.ceil(math.log2(count + len(culprits)))
    assert all(culprit.kills <= bound for culprit in culprits)


@given(st.lists(st.sampled_from(["send", "step", "kill", "rearm", "switch"])), st.booleans())
def test_deaths_from_outside_make_nobody_guilty(events, after_an_error):
    world = World(Request(), Request())
    if after_an_error:  # so that they meet trials too
        world.die(from_within=True)
    before = set(world.suspected)
    for event in events:
        match event:
            case "send":
                world.send(Request())
            case "step":
                world.step()
            case "kill":
                world.die(from_within=False)
            case "rearm":
                world.armed_at = 0
            case "switch":
                aboard, world.running = [request.case for request in world.running], []
                world.obey(dict.fromkeys(aboard, "cleared") | world.inquiry.handed_over(world.now))
    world.finish()
    assert world.suspected == before and not world.inquiry.guilty
    for request in world.requests.values():
        worn_out = request.case.deaths == inquiry.MAX_DEATHS
        assert request.end == ("too_many_deaths" if worn_out else "answered")


@given(st.integers(1, 40), st.lists(st.integers(0, 100), max_size=5))
def test_the_same_body_kills_nothing_more(at_once, pauses):
    culprit = Request(deadly_at=0)
    world = World(culprit, *(culprit.copy() for _ in range(at_once - 1)))
    for pause in pauses:
        world.step(1 + pause).send(culprit.copy())
    world.finish()
    assert world.deaths == 2 and world.ends(world.requests.values()).keys() == {"guilty"}
    world.now += inquiry.GUILTY_FOR
    world.step().send(culprit.copy())
    assert world.running


def test_the_body_of_a_suspect_whose_client_left_is_still_suspected():
    world = World(first := Request(deadly_at=0)).step()
    first.case.over = True
    world.step().send(second := first.copy())
    assert (world.finish().deaths, world.deaths_unarmed, second.end) == (2, 0, "guilty")


def test_a_hang_is_not_put_down_to_the_suspect_after_one_whose_client_left():
    world = World(innocent := Request(), culprit := Request())
    world.die(from_within=True)
    world.obey(world.inquiry.review(True, world.now))
    assert world.running.pop() is culprit
    culprit.case.over = True
    assert not world.inquiry.review(True, world.now + 10)
    world.die(from_within=True)
    assert culprit.body in world.inquiry.guilty and world.finish() and innocent.end == "answered"


def test_copies_of_an_innocent_suspect_go_on_together_once_it_is_cleared():
    world = World(first := Request(length=1))
    world.die(from_within=True)
    world.send(*(copies := [first.copy() for _ in range(50)]))
    assert world.step(int(REARM / STEP) + 1).ends(copies) == {"answered": 50}


def test_errors_far_apart_suspect_no_stream():
    world = World(stream := Request(100))
    for _ in range(inquiry.MAX_DEATHS - 1):
        world.step(8).die(from_within=True)
    assert not world.finish().suspected and stream.end == "answered"


def test_a_suspect_does_not_wait_for_ever_for_a_shadow():
    world = World(suspect := Request())
    world.die(from_within=True)
    world.armed_at = math.inf
    assert world.finish().now < inquiry.LONGEST_WAIT + 1 and suspect.end == "waited_too_long"


def test_the_memory_of_bodies_is_bounded():
    memory = Memory(most=3, seconds=10)
    for size in range(5):
        memory.add(Fingerprint(size, b""), now=size)
    assert [memory.has_size(size) for size in range(5)] == [False] * 2 + [True] * 3
    memory.expire(now=13)
    assert len(memory) == 1 and Fingerprint(4, b"") in memory and not memory.has_size(3)
