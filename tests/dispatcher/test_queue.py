"""The order in which workloads start."""

import random

import pytest

from nearfit.scheduler.queue.sorted_queue import Position, Queue
from tests.support.scheduling import node, pod
from tests.support.world import World, gated


def one_at_a_time(world):
    for _ in range(len(world.pods) + 1):
        world.settle(1)
        world.delete(*world.bound("p"))
    return world.started


def mixed(**options):
    world = World(node("a", [8]), node("b", [8]), **options)
    world.add(pod("held", 8, on="b", namespace="rich"))
    world.add(gated("p-rich", 8, namespace="rich"), gated("p-old", 8), gated("p-new", 7))
    world.add(gated("p-high", 8, namespace="rich", priority=1, may_preempt=False))
    return world


def test_the_order_is_by_priority_then_by_the_namespaces_share_then_by_age():
    assert one_at_a_time(mixed()) == ["p-high", "p-old", "p-new", "p-rich"]


def test_fifo_is_by_age_alone():
    assert one_at_a_time(mixed(fifo=True)) == ["p-rich", "p-old", "p-new", "p-high"]


@pytest.mark.parametrize("planners", ["", "p"])
def test_freed_capacity_goes_to_the_first_in_order_whether_it_is_new_or_has_waited(planners):
    for waited, new in (("low", "high"), ("high", "low")):
        world, priority = World(node("a", [8])), {"low": 0, "high": 1}
        world.live_planners.update(planners)
        world.add(pod("x", 8, on="a", priority=9), gated(waited, 8, priority=priority[waited]))
        world.settle()
        world.delete("x")
        world.add(gated(new, 8, priority=priority[new]))
        world.settle()
        assert world.started == ["high"]


def test_a_newcomer_does_not_pass_very_many_waiting_gangs():
    world = World(node("a", [8]), reserve_after=1e9)
    world.add(pod("x", 8, on="a", priority=9))
    for number in range(300):
        world.add_gang(f"g{number}", 1, 8, priority=5)
    world.settle(40)
    world.delete("x")
    world.add(gated("low", 8))
    world.settle(2)
    assert world.started == ["g0-0"]


def test_capacity_is_not_reserved_for_ever_beside_a_pod_that_never_ends():
    world = World(node("a", [8, 8]), node("b", [8, 8]))
    world.add(pod("server", 8, on="a"), pod("s0", 8, on="b"), pod("s1", 8, on="b"), gated("large", 8, 0, 2))
    world.settle(40, step=2)
    for number in range(2, 30):
        world.add(gated(f"s{number}", 8))
        world.settle(2, step=1)
        world.delete(f"s{number - 2}")
        world.settle(20, step=5)
    assert world.bound("large") == {"large": "b"}


@pytest.mark.parametrize("planners", ["", "p"])
def test_namespaces_take_turns_within_one_burst(planners):
    world = World(node("a", [8] * 4))
    world.live_planners.update(planners)
    world.add(*(gated(f"{team}{n}", 8, namespace=team) for team in "xy" for n in range(4)))
    world.settle()
    assert sorted(world.bound()) == ["x0", "x1", "y0", "y1"]


def test_only_our_gate_on_our_schedulers_pods_is_touched():
    world = World(node("a", [8]))
    world.add(
        gated("theirs", 1, scheduler="other"), gated("both", 1, gates=("theirs", "nearfit.io/dispatch"))
    )
    world.add_gang("foreign", 2, 1, scheduler="other")
    world.settle()
    assert all(found.gates for found in world.pods.values()) and not world.statuses
    assert [(about, reason) for about, reason, _ in world.events] == [("both", "WaitingForGate")]


def test_small_workloads_overtake_a_large_one_until_it_gets_a_reservation():
    world = World(node("a", [8, 8]), node("spare", [4]), reserve_after=20)
    world.add(gated("small-0", 8))
    world.add_gang("large", 2, 8)
    for number in range(1, 9):
        world.add(gated(f"small-{number}", 8, gate=number % 2), gated(f"tiny-{number}", 1))
        world.settle(3)
        world.delete(*world.bound(f"small-{number - 1}"), *world.bound("tiny"))
        world.settle(3)
    assert len(world.bound("large")) == 2
    assert [name for name in world.started if "small" in name] == [f"small-{n}" for n in range(5)]
    assert sum("tiny" in name for name in world.started) == 8


def test_nothing_is_reserved_for_a_workload_that_the_end_of_gpu_pods_would_not_help():
    world = World(node("a", [8, 8], cpu=4), reserve_after=0)
    world.add(pod("hog", cpu=3, on="a"))
    world.add_gang("hungry", 2, 8, cpu=1)
    world.add_gang("huge", 3, 8)
    world.settle()
    assert "needs 1 CPUs" in world.statuses["hungry"]["message"]
    world.add(gated("next", 8, 0, 2))
    world.settle()
    assert list(world.bound()) == ["hog", "next"]
    assert (world.reasons("hungry"), world.reasons("huge")) == (["WaitingForRoom"], ["CanNeverFit"])
    assert "only 2 of its 3 pods" in world.statuses["huge"]["message"]


def test_a_bad_request_blocks_nobody_and_goes_once_it_is_fixed():
    world = World(node("a", [8]))
    world.add(gated("bad", 1, options={"numa-polcy": "required"}), gated("good", 1))
    world.settle()
    assert (list(world.bound()), world.reasons("bad")) == (["good"], ["BadRequest"])
    world.add(gated("bad", 1))
    world.settle()
    assert "bad" in world.bound()


def test_the_queue_agrees_with_sorting_everything():
    chance, queue, entries, inadmissible, shares = (
        random.Random(1),
        Queue(),
        {},
        set(),
        dict.fromkeys("xyz", 0),
    )
    for number in range(3000):
        some, namespace = chance.choice([None, *entries]), chance.choice("xyz")
        match chance.choice("aaarrpsu"):
            case "a":
                entries[number] = (
                    Position(chance.randint(0, 1), chance.randint(0, 9), number),
                    (namespace, chance.randint(0, 2)),
                )
                queue.add(number, entries[number][0], *entries[number][1])
            case "r" if some is not None:
                queue.remove(some)
                del entries[some]
                inadmissible &= {lane for _, lane in entries.values()}
            case "p" if some is not None:
                queue.mark_inadmissible(some)
                inadmissible.add(entries[some][1])
            case "s":
                queue.add_share(namespace, amount := chance.randint(-1, 1))
                shares[namespace] += amount
            case "u":
                queue.requeue_inadmissible()
                inadmissible.clear()
        order = sorted(
            entries, key=lambda n: (entries[n][0].rank, shares[entries[n][1][0]], *entries[n][0][1:])
        )
        assert queue.first() == next((n for n in order if entries[n][1] not in inadmissible), None)
    assert queue.in_order() == order
