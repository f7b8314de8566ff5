"""Gangs, gated pods and fair shares on nodes whose GPUs serve both whole requests and slices."""

import pytest

from tests.support.scheduling import pod, pooled
from tests.support.world import World, gated, pod_group


def add_mixed_gang(world, **fields):
    world.set_group("g", pod_group("g", 3))
    sizes = {"g-whole": {"whole": 1}, "g-sized": {"gib": 4}, "g-alone": {"percent": 50}}
    world.add(*(gated(name, gang="g", **size, **fields) for name, size in sizes.items()))


@pytest.mark.parametrize("planners", ["", "p"])
def test_a_gang_of_both_kinds_starts_only_when_it_has_an_idle_gpu_and_room_beside_it(planners):
    world = World(pooled("a", [8, 8]))
    world.live_planners.update(planners)
    world.add(pod("x", 1, on="a"))
    add_mixed_gang(world)
    world.settle()
    assert not world.started and world.statuses["g"]["reason"] == "WaitingForRoom"
    world.delete("x")
    world.settle(5)
    assert sorted(world.started) == ["g-alone", "g-sized", "g-whole"]


def test_a_gang_of_both_kinds_preempts_pods_of_both_kinds():
    world = World(pooled("a", [8, 8, 8]))
    world.add(pod("w", whole=1, on="a/0"), pod("s", 1, on="a/1"), pod("kept", 8, on="a/2", priority=9))
    add_mixed_gang(world, priority=1)
    world.settle(8)
    assert sorted(world.evicted) == ["s", "w"] and len(world.bound("g")) == 3


def test_a_gang_can_never_fit_only_if_the_pool_has_too_few_gpus():
    world = World(pooled("a", [8, 8]))
    world.add(pod("x", 1, gpus=2, on="a"))
    world.add_gang("two", 2, whole=1)
    world.add_gang("three", 3, whole=1)
    world.settle()
    assert [world.statuses[name]["reason"] for name in ("two", "three")] == ["WaitingForRoom", "CanNeverFit"]


def test_slices_cannot_overtake_a_waiting_whole_pod_for_ever():
    world = World(pooled("a", [8]), reserve_after=2)
    world.add(pod("x", 1, on="a"), gated("whole", whole=1))
    world.settle(6)
    world.add(gated("late", 1))
    world.settle()
    world.delete("x")
    world.settle(5)
    assert world.started == ["whole"]


def test_a_namespaces_share_counts_a_percent_alone_and_whole_gpus():
    world = World(pooled("a", [8] * 3))
    holders = {"whole": {"whole": 1}, "alone": {"percent": 75}, "sized": {"gib": 2}}
    world.add(*(pod(f"has-{name}", on="a", namespace=name, **size) for name, size in holders.items()))
    world.add(*(gated(name, whole=1, namespace=name) for name in holders))
    for _ in holders:
        world.settle(4)
        world.delete(*world.started)
    assert world.started == ["sized", "alone", "whole"]
