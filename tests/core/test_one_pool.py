"""Small requests spare the linked sets of idle GPUs, and a percent alone fits any model."""

from dataclasses import replace
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nearfit.model.machine import Pool
from nearfit.model.request import ContainerRequest
from nearfit.model.state import NodeState
from nearfit.placement.fit import place
from nearfit.placement.links import nvlinks
from nearfit.placement.whole import choose_whole
from tests.support.node import COUNT, GIB, PERCENT
from tests.support.values import ask, filled, machine, request, where


def pooled(on):
    return replace(on, gpus=tuple(replace(gpu, pool=Pool.AUTO) for gpu in on.gpus))


def in_sets_of(size):
    """Eight GPUs, with neighbours on one PCIe switch and four on each NUMA node."""
    links = {
        (a, b): 400 * (a // size == b // size) + (50 if a // 2 == b // 2 else 20 if a // 4 == b // 4 else 10)
        for a, b in combinations(range(8), 2)
    }
    return pooled(machine([(80, index // 4) for index in range(8)], links=links))


def on(index, gib=70):
    return request(ask(gib), uuids=f"GPU-{index}")


def whole(state, count):
    return sorted(int(uuid[4:]) for uuid in choose_whole(state.machine, state.idle_gpus(), count))


def percent(share, count=0):
    return request(ContainerRequest.from_limits("main", {PERCENT: share, COUNT: count}))


@pytest.mark.parametrize(("size", "broken"), [(2, {4}), (4, {4, 6, 7}), (8, {4})])
def test_one_gpu_comes_from_the_set_that_is_broken_already(size, broken):
    state = filled(in_sets_of(size), on(5))
    assert set(whole(state, 1)) <= broken
    assert set(where(place(state, request(ask(40))))[0]) <= broken


def test_two_gpus_come_from_a_broken_set_although_another_has_a_shorter_pcie_path():
    state = filled(in_sets_of(4), on(4), on(6))
    assert whole(state, 2) == where(place(state, request(ask(40, gpus=2))))[0] == [5, 7]


def test_no_nvlink_is_given_up_to_spare_a_set():
    state = filled(in_sets_of(2), on(0), on(2))
    assert whole(state, 2) == where(place(state, request(ask(40, gpus=2))))[0] == [4, 5]


def test_a_sliced_gpu_goes_before_an_idle_one_that_would_be_a_tighter_fit():
    state = filled(pooled(machine([(16, 0), (80, 1)])), on(1, 1))
    assert where(place(state, request(ask(16))))[0] == [1]
    assert where(place(state, request(ask(16), policy="spread")))[0] == [0]


def test_a_slice_on_two_gpus_joins_those_that_are_sliced():
    state = filled(in_sets_of(8), on(1, 1), on(3, 1))
    assert where(place(state, request(ask(10, gpus=2))))[0] == [1, 3]


@given(st.sampled_from([2, 4, 8]), st.sets(st.integers(0, 7), min_size=1), st.integers(1, 8))
def test_a_whole_set_has_as_many_nvlinks_as_any(size, idle, count):
    node, gpus, count = in_sets_of(size), [f"GPU-{index}" for index in sorted(idle)], min(count, len(idle))
    chosen = choose_whole(node, gpus, count)
    assert len(set(chosen) & set(gpus)) == count
    assert nvlinks(node.links, chosen) == max(nvlinks(node.links, some) for some in combinations(gpus, count))


@pytest.mark.parametrize(
    ("sizes", "share", "count", "gib"),
    [([79], 25, 0, 19), ([15], 25, 0, 3), ([15], 1, 0, 1), ([79], 100, 0, 79), ([79, 39], 100, 2, 19)],
)
def test_a_percent_alone_gets_that_share_of_the_memory(sizes, share, count, gib):
    [held] = place(NodeState(machine([(size, 0) for size in sizes])), percent(share, count)).devices
    assert (held.memory, held.percent, len(held.gpus)) == (gib * GIB, share // len(sizes), len(sizes))


def test_a_percent_alone_waits_for_memory_that_others_have_taken_without_a_percent():
    refusal = place(filled(machine([(80, 0)]), on(0, 60)), percent(50))
    assert not refusal.forever
    assert refusal.reason.endswith("needs 50% of the compute and memory of one GPU; the best has 26%")
