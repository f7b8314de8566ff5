"""The state that a node publishes, and how the cache combines it with pods and reservations."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest

from nearfit.formats.annotation import decode, encode
from nearfit.model.allocation import WHOLE_GPUS, Allocation, DeviceShare
from nearfit.model.errors import NearfitError
from nearfit.model.machine import Pool
from nearfit.model.state import NodeState
from nearfit.placement.fit import place
from nearfit.scheduler.cache.cluster import Reservation
from tests.support.node import GIB, HOST, MEMORY, WHOLE
from tests.support.scheduling import best, cache_of, node, pod, ranking
from tests.support.values import ask, filled, machine, request, where

SAMPLE = Path(__file__).parents[1] / "fixtures/books-1.json"


def holding(empty, *pods):
    """Returns the node as it is once it has placed these pods and published its state."""
    state = empty.state
    for one in pods:
        state = state.with_allocation(place(state, one.request()))
    return replace(empty, state=state)


def reserve(cache, new, expires=30):
    [name] = cache.nodes
    cache.reserve(new, name, cache.info(name).fit(new, new.request()), expires)


def test_format_1_opens_whole():
    state, published = decode(SAMPLE.read_text())

    assert json.loads(encode(state, published)) == json.loads(SAMPLE.read_text())
    assert (published, state.load("GPU-0")[:2], state.held_whole) == (1798200000, (6 * GIB, 25), {"GPU-2"})
    assert (state.numa_free, state.machine.links["GPU-0"]) == ({0: 60 * GIB, 1: 0}, {"GPU-1": 450})
    assert state.machine.gpu["GPU-1"].unavailable == "Xid 79"


def test_a_published_state_gives_the_same_placements():
    chance = random.Random(1)
    on = machine([(8, 0), (8, 0), (12, 1), (12, None)], {0: 9, 1: 9, 2: 20}, {(0, 2): 450, (1, 3): 100})
    for _ in range(100):
        state = filled(
            on, request(ask(3, 50, host=2, name="a"), ask(4, name="b"), concurrency_groups=["a", "b"])
        )
        for number in range(6):
            wanted = ask(chance.randint(0, 8), 0, chance.randint(1, 2), chance.randint(1, 8))
            new = request(wanted, pod=str(number), numa=chance.choice(["required", "preferred"]))
            outcome = place(state, new)
            assert place(decode(encode(state, 0)).state, new) == outcome
            state = state.with_allocation(outcome) if hasattr(outcome, "slices") else state


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version":1', '"version":2', "format 2, and this release reads 1. Upgrade"),
        ('"GPU-1","index"', '"GPU-0","index"', "listed twice"),
        ('"percent":25', '"percent":-1', "malformed"),
        ('"machine"', '"m"', "malformed"),
        ("{", "[" * 100_000, "malformed"),
    ],
    ids=range(5),
)
def test_a_bad_annotation_is_refused_with_the_cause(old, new, cause):
    with pytest.raises(NearfitError, match=cause):
        decode(SAMPLE.read_text().replace(old, new, 1))


def test_memory_in_use_beyond_the_allocations_is_published_and_counts_as_taken():
    empty = node("a", [8, 8])
    overrun = replace(empty.state, unallocated_use={"GPU-0": 6 * GIB, "GPU-1": 3 * GIB})
    cache = cache_of(replace(empty, state=decode(encode(overrun, 0)).state))
    assert [best(cache, pod(gib=gib)) for gib in (2, 5, 6)] == [("a", [0]), ("a", [1]), None]


def test_a_reservation_holds_until_it_expires():
    cache = cache_of(node("a", [8]))
    reserve(cache, pod("first", 5))
    cache.expire(29)
    assert best(cache, pod(gib=5)) is None
    cache.expire(30)
    assert best(cache, pod(gib=5)) == ("a", [0])


def test_a_reservation_is_checked_again_when_another_schedulers_pod_has_come_between():
    cache = cache_of(node("a", [8, 8]))
    reserve(cache, pod("ours", 5))
    cache.set_pod(pod("first", 5, on="a/0"))
    assert "GPU-1" in cache.confirm("ours", 60).annotations["nearfit.io/plan"]
    cache.set_pod(pod("second", 5, on="a/1"))
    assert cache.confirm("ours", 60) is None and not cache.reservations


def test_a_share_counts_once_from_its_reservation_until_the_node_releases_it():
    empty, first = node("a", [8]), pod("first", 5)
    cache = cache_of(empty, first)
    reserve(cache, first)
    bound = cache.reservations["first"].pod
    for step in (
        lambda: cache.set_pod(bound),
        lambda: cache.expire(1e9),
        lambda: cache.set_node(holding(empty, bound)),
        lambda: cache.set_pod(replace(bound, terminating=True)),
        lambda: cache.remove_pod("first"),
    ):
        step()
        assert best(cache, pod(gib=3)) and not best(cache, pod(gib=4))
    cache.set_node(empty)
    assert best(cache, pod(gib=8))


def test_the_node_is_right_where_it_differs_from_the_plan():
    """As in HAMi#2080."""
    empty = node("a", [8, 8])
    cache = cache_of(empty)
    reserve(cache, pod("first", 5))
    cache.set_pod(cache.reservations["first"].pod)
    assert best(cache, pod(gib=8)) == ("a", [1])
    cache.set_node(holding(empty, pod("first", 5, on="a/1")))
    assert best(cache, pod(gib=8)) == ("a", [0])


def test_a_plan_that_does_not_fit_or_cannot_be_read_leaves_the_choice_to_the_node():
    state = filled(machine([(8, 0), (8, 0), (8, 0)]), request(ask(6)))

    def gpus(plan):
        return where(place(state, pod(gib=4, options={"plan": plan}).request()))[0]

    plans = ['{"gpus":{"main":["GPU-%s"]},"numa":{}}' % gpu for gpu in (2, 0, 9)]  # noqa: UP031
    assert [gpus(plan) for plan in (*plans, "", "[]", '{"gpus":1}')] == [[2], [1], [1], [1], [1], [1]]
    assert best(cache_of(node("a", [8, 8, 8])), pod(gib=4, options={"plan": plans[0]})) == ("a", [0])


def test_other_schedulers_pods_count_before_the_node_has_placed_them():
    cache = cache_of(node("a", [8]), pod("theirs", 5, on="a", scheduler="default-scheduler"))
    assert best(cache, pod(gib=4)) is None


def test_a_deleted_pod_is_freed_and_its_namesake_is_spared():
    """As in HAMi#1458. tests/kube/test_informer.py has the deletion that the watch missed."""
    cache = cache_of(node("a", [8]), pod("old", 5, on="a"), replace(pod("old", 3, on="a"), uid="new"))
    cache.remove_pod("old")
    assert best(cache, pod("next", 5)) and not best(cache, pod("next", 6))


def test_containers_are_placed_against_a_running_total():
    """As in vgpu-manager#4."""
    cache = cache_of(node("a", [8, 4]))
    both = {"x": {MEMORY: 5}, "y": {MEMORY: 5}}
    assert best(cache, pod(limits=both)) is None
    assert best(cache, pod(limits=both, concurrency_groups=(frozenset("x"), frozenset("y")))) == (
        "a",
        {"x": [0], "y": [0]},
    )


def test_a_nomination_keeps_out_all_but_higher_priorities():
    cache, nominee = cache_of(node("a", [8])), pod("nominee", 5, priority=5)
    allocation = cache.info("a").fit(nominee, nominee.request())
    cache.nominate("nominee", Reservation(nominee.planned("a", allocation), allocation, 60))
    fits = [bool(best(cache, pod(gib=4, priority=priority))) for priority in (4, 5, 6)]
    assert fits == [False, False, True] and best(cache, nominee) and best(cache, pod(gib=3))
    cache.expire(60)
    assert best(cache, pod(gib=8))


def test_a_nominee_waits_for_terminating_pods_only_while_it_will_get_their_capacity():
    cache, nominee = cache_of(node("a", [8]), pod("victim", 8, on="a", terminating=True)), pod(gib=5)
    cache.nominate("new", Reservation(nominee.planned("a", None), None, 60))
    assert cache.is_being_freed(nominee)
    cache.set_pod(pod("quicker", 5, on="a", created=1))
    assert not cache.is_being_freed(nominee)


def test_memory_beside_whole_gpus_is_looked_for_near_those_that_are_free():
    on = machine([(8, 0), (8, 1)], {0: 16, 1: 4})
    on = replace(on, gpus=tuple(replace(gpu, pool=Pool.WHOLE) for gpu in on.gpus))
    taken = NodeState(on).with_allocation(
        Allocation("other", (DeviceShare.of_whole("main", ["GPU-0"]),), source=WHOLE_GPUS)
    )
    cache = cache_of(replace(node("a"), state=taken, whole_gpus=1))
    assert list(ranking(cache, pod(limits={"main": {WHOLE: 1, HOST: 4}}))) == ["a"]
    assert not ranking(cache, pod(limits={"main": {WHOLE: 1, HOST: 8}}))


def test_a_node_that_returns_in_anothers_column_starts_clean():
    cache = cache_of(node("a", [8, 8]), node("b", [4]))
    assert list(ranking(cache, pod(gib=8, gpus=2))) == ["a"]
    cache.remove_node("a")
    assert not ranking(cache, pod(gib=8))
    cache.set_node(node("c", [8]))
    assert list(ranking(cache, pod(gib=8))) == ["c"] and not ranking(cache, pod(gib=8, gpus=2))
