"""A gang's life cycle, one step at a time."""

from collections import Counter
from dataclasses import replace

import pytest

from nearfit.model import names
from nearfit.scheduler.framework.affinity import Taint
from nearfit.scheduler.framework.pods import GangName
from nearfit.scheduler.framework.victims import DisruptionBudget
from nearfit.scheduler.queue.planners import owner
from tests.support.scheduling import node, pod
from tests.support.world import World, gated, pod_group


def per_node(world, prefix=""):
    return dict(Counter(world.bound(prefix).values()))


def until(world, done):
    """Runs single steps, so that a test can stop between two writes."""
    for _ in range(900):
        for step in (world.deliver, world.dispatch, world.write, world.call_filter, world.call_bind):
            step()
            if done():
                return
    pytest.fail("it never came to that")


@pytest.mark.parametrize("gate", [True, False])
def test_a_gang_holds_nothing_until_all_its_members_exist(gate):
    world = World(node("a", [8, 8]))
    world.add_gang("g", 1, 8, min_member=2, gate=gate)
    world.settle()
    assert not world.cache.reservations and bool(world.pods["g-0"].gates) == gate
    assert world.statuses["g"]["message"] == "1 of the 2 pods that minMember asks for exist"
    world.add(gated("g-1", 8, gang="g", gate=gate))
    world.settle()
    assert per_node(world) == {"a": 2} and world.reasons("g") == ["WaitingForMembers", "GangScheduled"]


@pytest.mark.parametrize(
    ("count", "spread"),
    [(2, {"two": 2}), (4, {"four": 4}), (7, {"six": 6, "one": 1}), (10, {"six": 6, "four": 4})],
)
def test_a_gang_takes_as_few_nodes_as_will_do_and_the_tightest(count, spread):
    world = World(
        *(node(name, [8] * gpus) for name, gpus in {"six": 6, "one": 1, "four": 4, "two": 2}.items())
    )
    world.add_gang("g", count, 8)
    world.settle()
    assert per_node(world) == spread


def test_a_node_whose_numa_memory_is_split_badly_is_passed_over():
    gpus = [(8, 0), (8, 0), (8, 1), (8, 1)]
    world = World(node("split", gpus, numa={0: 15, 1: 15}), node("good", gpus * 2, numa={0: 20, 1: 20}))
    world.add_gang("g", 3, 8, host=10)
    world.settle()
    assert per_node(world) == {"good": 3}


def test_a_head_with_no_gpu_joins_its_workers():
    world = World(node("lean", [8, 8], cpu=2), node("cpus", cpu=4), node("roomy", [8] * 3, cpu=4))
    world.add_gang("g", 2, 8, cpu=1, min_member=3, gate=False)
    world.add(gated("g-head", cpu=2, gang="g", gate=False))
    world.settle()
    assert per_node(world) == {"roomy": 3}


def test_a_constrained_member_is_not_crowded_out_by_a_larger_one():
    world = World(node("a", [8]), node("b", [1, 8]))
    world.add_gang("g", 1, 8, min_member=2)
    world.add(gated("g-1", 7, gang="g", options={"gpu-uuid": "GPU-0"}))
    world.settle()
    assert world.bound() == {"g-0": "b", "g-1": "a"}


def test_members_keep_to_one_model_on_request():
    world = World(node("a", [8, 8], model="x"), node("b", [8], model="y"), node("c", [8], model="x"))
    world.add_gang("g", 3, 8, owner="job", options={"hard-constraints": "SameModel"})
    world.settle()
    assert per_node(world) == {"a": 2, "c": 1}


@pytest.mark.parametrize("gate", [True, False])
def test_members_beyond_the_minimum_follow_one_by_one(gate):
    world = World(node("a", [8] * 3))
    world.add(gated("g-large", 8, 0, 4, gang="g", gate=gate))
    world.add_gang("g", 4, 8, min_member=2, gate=gate)
    world.settle()
    assert sorted(world.bound()) == ["g-0", "g-1", "g-2"]


def test_a_replacement_goes_alone_and_members_that_succeeded_count():
    world = World(node("a", [8] * 3))
    world.add_gang("g", 3, 8, owner="job")
    world.settle()
    world.delete("g-0", "g-1")
    for uid, controller in {"g-0": "job", "old": "another job"}.items():
        world.cache.gangs.set_succeeded(GangName("default", "g"), uid, controller)
    world.settle(200, step=5)
    assert list(world.bound()) == ["g-2"]
    world.add(gated("g-3", 8, gang="g", owner="job"))
    world.settle()
    assert list(world.bound()) == ["g-2", "g-3"] and not world.evicted
    world.add(gated("g-4", 8, gang="g", owner="job"))
    world.settle()
    world.add(gated("high", 8, priority=1))
    world.settle()
    assert len(world.evicted) == 1


def test_a_spare_member_on_its_way_takes_the_place_of_one_that_ends():
    world = World(node("a", [8] * 3))
    world.add_gang("g", 2, 8)
    world.settle()
    world.add(gated("g-2", 8, gang="g"))
    until(world, lambda: "g-2" in world.cache.reservations)
    world.add(replace(world.pods["g-0"], terminating=True))
    world.settle()
    assert "g-2" in world.bound()


def test_a_replacement_gets_capacity_that_is_reserved_for_another_and_never_preempts_its_own_gang():
    world = World(node("a", [8] * 3), reserve_after=0)
    world.add_gang("g", 3, 8)
    world.add_gang("next", 3, 8)
    world.settle()
    world.delete("g-2")
    world.add(gated("g-3", 8, gang="g"))
    world.settle()
    assert len(world.bound("g")) == 3
    world.delete("g-3")
    world.add(pod("other", 8, on="a", priority=9), gated("g-head", 8, gang="g", priority=5))
    world.settle(10)
    assert not world.evicted


def test_a_node_that_kube_scheduler_rejected_is_tried_again():
    world = World(node("a", [8]), node("b", [8]))
    world.barred |= {("g-0", "b"), ("g-1", "b")}
    world.add_gang("g", 2, 8)
    world.settle(6)
    assert "kube-scheduler has rejected b" in world.statuses["g"]["message"]
    world.barred.clear()
    world.settle(20)
    assert len(world.bound()) == 2


def test_a_gang_that_preempted_in_vain_spares_the_next_victims():
    world = World(node("a", [8]), node("b", [8]))
    world.barred |= {("g-1", "a"), ("g-1", "b")}
    world.add(pod("low", 8, on="a"))
    world.add_gang("g", 2, 8, priority=1, timeout=5)
    until(world, lambda: world.evicted)
    world.settle(1)
    world.add(gated("again", 8))
    world.settle(500, step=5)
    assert world.evicted == ["low"] and "again" in world.bound()


def test_a_gang_whose_eviction_is_refused_is_finished_or_left_alone():
    world = World(node("a", [8] * 3))
    world.refused_bindings, world.refuses_evictions = {"g-2"}, True
    world.add_gang("g", 3, 8, timeout=5)
    world.settle(14)
    world.refused_bindings.clear()
    world.settle(30)
    assert len(world.bound()) == 3
    world.add(gated("high", 8, priority=1))
    world.settle()
    world.delete("high")
    world.settle(30)
    world.refuses_evictions = False
    world.settle(30)
    assert len(world.bound()) == 3


def test_a_taint_keeps_a_gang_gated_and_its_gpus_free():
    world = World(node("a", [8]), replace(node("b", [8]), taints=(Taint("mine"),)), reserve_after=0)
    world.add_gang("g", 2, 8)
    world.settle()
    assert "does not tolerate" in world.statuses["g"]["message"]
    assert not world.cache.reservations and not world.cache.nominations


def test_a_member_that_kube_scheduler_never_passes_frees_the_capacity_in_time_and_the_gang_is_tried_again():
    world = World(node("a", [8, 8]))
    world.barred.add(("g-1", "a"))
    world.add_gang("g", 2, 8, timeout=6)
    world.add(gated("next", 8))
    world.settle(5)
    assert not world.bound() and world.held == {"g-0"}
    world.settle(2)
    assert list(world.bound()) == ["next"] and "GangTimedOut" in world.reasons("g")
    world.barred.clear()
    world.delete("next")
    world.settle(5)
    assert len(world.bound("g")) == 2


def test_a_member_goes_elsewhere_if_kube_scheduler_does_not_offer_its_node():
    world = World(node("a", [8, 8]), node("b", [8]))
    world.barred.add(("g-1", "a"))
    world.add_gang("g", 2, 8)
    world.settle()
    assert world.bound() == {"g-0": "a", "g-1": "b"}


@pytest.mark.parametrize(
    ("mishap", "reason"),
    [
        (lambda world: world.delete("g-2"), "MemberDeleted"),
        (lambda world: world.set_group("g", None), "PodGroupMissing"),
        (lambda world: world.set_group("g", pod_group("g", 4)), "WaitingForMembers"),
        (lambda world: world.set_group("g", pod_group("g", 3, error="minMember is -1")), "PodGroupInvalid"),
    ],
)
def test_a_mishap_midway_frees_what_was_reserved_and_is_reported(mishap, reason):
    world = World(node("a", [8] * 3))
    world.add_gang("g", 3, 8)
    world.add(gated("next", 8, 0, 3))
    until(world, lambda: world.held)
    mishap(world)
    world.deliver()
    world.settle()
    assert list(world.bound()) == ["next"] and reason in world.reasons("g-0") and not world.held


def test_capacity_that_another_scheduler_takes_midway_fails_the_attempt():
    world = World(node("a", [8, 8]))
    world.add_gang("g", 2, 8)
    until(world, lambda: len(world.held) + len(world.assumed) == 2)
    world.add(pod("theirs", 1, on="a"))
    while world.watch_events:
        world.deliver()
    world.settle()
    assert list(world.bound()) == ["theirs"] and "PlanStale" in world.reasons("g")


@pytest.mark.parametrize("written", [1, 6, 69])
def test_a_binding_that_was_interrupted_is_finished_before_anything_else(written):
    world = World(node("a", [35, 35]))
    world.add_gang("g", 70, 1)
    until(world, lambda: len(world.bound()) == written)
    world.add(gated("competitor", 1, priority=9, may_preempt=False))
    world.restart()
    world.settle()
    assert len(world.bound("g")) == 70 and "competitor" not in world.bound()


@pytest.mark.parametrize("restarts", [False, True])
def test_a_binding_that_cannot_be_finished_is_rolled_back(restarts):
    world = World(node("a", [8] * 3))
    world.refused_bindings.add("g-2")
    world.add_gang("g", 3, 8, timeout=5)
    world.settle(2)
    assert len(world.bound()) == 2
    if restarts:
        world.restart()
    world.settle(14)
    assert list(world.pods) == ["g-2"] and "RolledBack" in world.reasons("g") and not world.cache.reservations


def test_a_gang_preempts_as_a_whole_or_not_at_all():
    world = World(node("a", [8]), node("b", [8]))
    world.add(pod("low", 8, on="a"), pod("kept", 8, on="b", options={"preemptible": "false"}))
    world.add_gang("g", 2, 8, priority=1)
    world.settle(8)
    assert not world.evicted
    world.add(pod("kept", 8, on="b"), gated("competitor", 8, priority=1))
    world.settle(8)
    assert sorted(world.evicted) == ["kept", "low"] and sorted(world.bound()) == ["g-0", "g-1"]


def test_a_budget_counts_the_victims_of_all_its_members():
    world = World(node("a", [8]), node("b", [8]))
    world.budgets["default"] = [DisruptionBudget("default", "b", 1, lambda labels: True)]
    world.add(pod("x", 8, on="a"), pod("y", 8, on="b"))
    world.add_gang("g", 2, 8, priority=1)
    world.settle(8)
    assert not world.evicted


@pytest.mark.parametrize(
    ("min_member", "protected", "lost"), [(3, False, 3), (2, False, 1), (3, True, 0), (2, True, 1)]
)
def test_a_victim_gang_goes_whole_or_loses_only_what_it_can_spare(min_member, protected, lost):
    world = World(*(node(name, [8]) for name in "abc"))
    world.add_gang("g", 2, 8, min_member=min_member)
    world.add(gated("g-2", 8, gang="g", options={"preemptible": str(not protected)}))
    world.settle()
    world.add(gated("high", 8, priority=1))
    world.settle()
    assert len(world.evicted) == lost and ("high" in world.bound()) == bool(lost)


def test_a_lone_pod_is_a_cheaper_victim_than_a_gang_and_a_successor_finishes_an_eviction():
    world = World(*(node(name, [8]) for name in "abcd"))
    world.add_gang("g", 3, 8)
    world.add(gated("lone", 8))
    world.settle()
    world.add(gated("first", 8, priority=1))
    world.settle()
    assert world.evicted == ["lone"]
    world.add(gated("second", 8, priority=1))
    until(world, lambda: len(world.evicted) == 2)
    world.restart()
    world.settle(8)
    assert sorted(world.pods) == sorted(world.bound()) == ["first", "second"]


def test_workloads_go_to_the_least_loaded_planner_and_stale_plans_cost_a_retry():
    world = World(node("a", [8] * 3))
    world.live_planners |= {"p", "q"}
    world.add(*(gated(f"s{n}", 8) for n in range(4)))
    world.settle()
    assert sorted(world.bound()) == ["s0", "s1", "s2"]
    stats = world.stats.dispatches
    assert [sum(n for (name, _), n in stats.items() if name == planner) for planner in "pq"] == [2, 2]
    assert stats["p", "stale"] + stats["q", "stale"] == 1


def test_a_workload_is_dispatched_again_when_its_planner_has_died():
    world = World(node("a", [8, 8]))
    world.live_planners.add("p")
    world.add_gang("g", 2, 8)
    until(world, lambda: names.TICKET in world.pods["g-0"].annotations)
    world.live_planners = {"q"}
    world.settle(7)
    assert len(world.bound()) == 2 and set(world.stats.dispatches) == {("p", "lost"), ("q", "reserved")}


def test_a_pod_groups_spec_requeues_its_gang_and_its_status_does_not():
    world = World(node("a", [8]))
    world.add_gang("g", 2, 8)
    world.settle()
    for group, is_requeued in ((pod_group("g", 2, status_message="new"), False), (pod_group("g", 1), True)):
        world.set_group("g", group)
        while world.watch_events:
            world.deliver()
        assert world.manager.has_dirty == is_requeued


def test_partitions_are_even_and_only_a_newcomers_share_moves():
    nodes = [f"node-{n}" for n in range(900)]
    before, after = ({name: owner(name, planners) for name in nodes} for planners in ("pq", "pqr"))
    assert all(250 < count < 350 for count in Counter(after.values()).values())
    assert all(after[name] in (before[name], "r") for name in nodes)
