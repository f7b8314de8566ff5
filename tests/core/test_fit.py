from dataclasses import replace

import pytest

from nearfit.model import concurrency
from nearfit.model.state import NodeState
from nearfit.placement.fit import Refusal, place
from tests.support.node import GIB
from tests.support.values import ask, filled, machine, request, where

TWO = machine([(80, 0), (80, 1)])


def on(index, *containers):
    return request(*containers, uuids=f"GPU-{index}")


def test_a_slice_gets_memory_on_its_gpus_node():
    assert where(place(NodeState(TWO), on(1, ask(19, 25, host=32)))) == ([1], {1: 32})


def test_a_slice_with_no_host_memory_is_not_pinned():
    assert where(place(NodeState(TWO), request(ask(19)))) == ([0], {})


@pytest.mark.parametrize(("policy", "chosen"), [("pack", 1), ("spread", 2)])
def test_policies(policy, chosen):
    state = filled(machine([(80, 0)] * 3), on(0, ask(10)), on(1, ask(60)))
    assert where(place(state, request(ask(20), policy=policy)))[0] == [chosen]


def test_packing_keeps_the_large_gpu_for_large_slices():
    assert where(place(NodeState(machine([(80, 0), (24, 0)])), request(ask(20))))[0] == [1]


def test_a_tighter_gpu_is_passed_over_when_its_node_is_short_of_memory():
    state = filled(TWO, on(0, ask(50, host=60)))
    assert where(place(state, request(ask(10, host=8)))) == ([1], {1: 8})


def test_a_hundred_percent_has_the_gpu_to_itself():
    one = machine([(80, 0)])
    assert "to itself" in place(filled(one, request(ask(1))), request(ask(1, 100))).reason
    assert "the best has 0" in place(filled(one, request(ask(1, 100))), request(ask(1))).reason
    assert isinstance(place(NodeState(one), request(ask(1, 100), ask(1, name="b"))), Refusal)
    assert where(place(filled(one, request(ask(1, 50)), request(ask(1, 50))), request(ask(1))))[0] == [0]


def test_containers_are_placed_against_a_running_total():
    outcome = place(NodeState(machine([(80, 0)])), request(ask(50, name="a"), ask(50, name="b")))
    assert outcome == Refusal(
        "its slices fit one by one but not together: they need 50 GiB + 50 GiB; the GPUs have 80 GiB at 100%",
        forever=True,
    )


def test_the_search_backs_out_of_a_greedy_choice():
    state = NodeState(machine([(50, 0), (60, 0)]))
    containers = [ask(gib, name=name) for name, gib in {"a": 40, "b": 30, "c": 20, "d": 20}.items()]
    assert where(place(state, request(*containers)))[0]["a"] == [1]


def test_a_pods_containers_stay_on_one_numa_node_where_they_can():
    state = filled(machine([(80, 0), (80, 1), (80, 1)]), on(0, ask(30)))
    outcome = place(state, request(ask(50, name="a", host=4), ask(50, name="b")))
    assert where(outcome) == ({"a": [1], "b": [2]}, {1: 4})


@pytest.mark.parametrize("policy", ["pack", "spread"])
def test_init_containers_count_as_their_maximum_and_sidecars_add(policy):
    order = concurrency.from_spec([("early", False), ("sidecar", True), ("late", False)], ["app"])
    containers = [
        ask(70, name="early", host=9),
        ask(10, name="sidecar", host=5),
        ask(65, name="late", host=6),
    ]
    wanted = request(*containers, ask(40, name="app", host=1), concurrency_groups=order, policy=policy)

    allocation = place(NodeState(TWO), wanted)

    assert sum(load.memory for load in allocation.loads.values()) == 75 * GIB
    assert sum(allocation.numa.values()) == 11 * GIB


def test_several_gpus_are_chosen_by_their_links():
    linked = machine([(80, 0)] * 4, links={(1, 3): 1200, (0, 2): 50})
    assert where(place(NodeState(linked), request(ask(10, gpus=2))))[0] == [1, 3]


def test_memory_is_divided_as_the_gpus_are():
    state = NodeState(machine([(80, 0), (80, 0), (80, 1)]))
    assert where(place(state, request(ask(10, gpus=3, host=30))))[1] == {0: 20, 1: 10}
    assert where(place(state, request(ask(10, gpus=3, host=120))))[1] == {0: 64, 1: 56}


def test_well_linked_gpus_give_way_when_only_others_have_the_memory():
    nodes = dict.fromkeys(range(4), 64)
    links = {(a, b): 500 if a // 8 == b // 8 else 10 for a in range(16) for b in range(a)}
    state = NodeState(machine([(80, i // 4) for i in range(16)], nodes, links))
    assert set(where(place(state, request(ask(10, gpus=8, host=250))))[1]) == {0, 1, 2, 3}


def test_required_waits_for_near_memory_and_preferred_takes_the_nearest():
    far = {0: {1: 32, 2: 12}, 1: {0: 32, 2: 32}, 2: {0: 12, 1: 32}}
    state = filled(machine([(80, 0)], {0: 64, 1: 64, 2: 64}, distances=far), request(ask(1, host=44)))

    refusal = place(state, request(ask(1, host=32)))

    assert (
        "needs 32 GiB of host memory on the NUMA node of a GPU with room; the best has 20" in refusal.reason
    )
    assert not refusal.forever
    assert where(place(state, request(ask(1, host=32), numa="preferred")))[1] == {2: 32}
    assert where(place(state, request(ask(1, host=100), numa="preferred")))[1] == {0: 20, 2: 64, 1: 16}


def test_preferred_still_takes_a_gpu_with_near_memory_first():
    state = filled(TWO, on(0, ask(60, host=60)))
    assert where(place(state, request(ask(10, host=8), numa="preferred"))) == ([1], {1: 8})


def test_memory_alone_needs_one_node_unless_preferred():
    state = filled(machine(), request(ask(host=40)), request(ask(host=34)))
    assert "needs 50 GiB of host memory on one NUMA node; the best has 30" in (
        place(state, request(ask(host=50))).reason
    )
    assert where(place(state, request(ask(host=50), numa="preferred")))[1] == {1: 30, 0: 20}


def test_a_gpu_of_unknown_locality_takes_memory_anywhere():
    state = filled(machine([(80, None)]), request(ask(host=60)))
    assert where(place(state, request(ask(10, host=32)))) == ([0], {1: 32})
    assert where(place(state, request(ask(10, host=66))))[1] == {1: 64, 0: 2}


def test_the_memory_managers_node_decides_the_gpu():
    assert where(place(NodeState(TWO), request(ask(10, host=4), fixed_nodes=frozenset({1})))) == ([1], {1: 4})
    refusal = place(filled(TWO, on(1, ask(75))), request(ask(10), fixed_nodes=frozenset({1})))
    assert "Memory Manager pinned it to NUMA node 1" in refusal.reason


def test_exclusive_cpus_are_a_preference():
    near_one = request(ask(10), cpu_nodes=frozenset({1}))
    assert where(place(filled(TWO, on(0, ask(50))), near_one))[0] == [1]
    assert where(place(filled(TWO, on(1, ask(75))), near_one))[0] == [0]


def test_memory_follows_a_whole_gpu():
    assert where(place(NodeState(TWO), request(ask(host=8), whole_gpus=("GPU-1",))))[1] == {1: 8}


def test_a_gpu_can_be_excluded():
    assert where(place(NodeState(TWO), request(ask(1), uuids="!gpu-0")))[0] == [1]


@pytest.mark.parametrize(
    ("wanted", "reason", "forever"),
    [
        (request(ask(50)), "container 'main' needs 50 GiB on one GPU; the best has 30", False),
        (request(ask(81)), "container 'main' needs 81 GiB on one GPU; the best has 80", True),
        (request(ask(25, gpus=2)), "needs 25 GiB on each of 2 GPUs; the best 2 have 30, 20", False),
        (request(ask(25, 70)), "needs 70% of one GPU with 25 GiB free; the best has 60%", False),
        (request(ask(1, gpus=3)), "needs 3 GPUs; the node slices 2", True),
        (request(ask(1), uuids="GPU-9"), "of which nearfit.io/gpu-uuid allows 0", True),
        (request(ask(1, host=65)), "needs 65 GiB of host memory on the NUMA node of a GPU with room", True),
        (request(ask(1, gpus=2, host=129)), "node 0 has 64, node 1 has 64", True),
        (request(ask(host=129), numa="preferred"), "all NUMA nodes together have 128", True),
    ],
)
def test_refusals_carry_numbers_and_tell_never_from_not_now(wanted, reason, forever):
    refusal = place(filled(TWO, on(0, ask(50, 40)), on(1, ask(60))), wanted)
    assert reason in refusal.explain()
    assert refusal.forever == forever


def test_a_broken_gpu_is_not_now_and_is_named():
    broken = replace(TWO, gpus=(replace(TWO.gpus[0], fault="it fell off the bus"), TWO.gpus[1]))
    refusal = place(NodeState(broken), request(ask(1, gpus=2)))
    assert "GPU 0 is out of use: it fell off the bus" in refusal.reason
    assert not refusal.forever


@pytest.mark.parametrize("held", [64, 60])
def test_a_pod_is_not_pinned_to_a_node_that_has_next_to_nothing(held):
    uneven = replace(TWO, numa=tuple(replace(node, total=node.total + (10 << 20)) for node in TWO.numa))
    state = filled(uneven, on(0, ask(1, host=held)))
    assert "each with at least half its share" in place(state, request(ask(1, gpus=2, host=60))).reason
    assert where(place(state, request(ask(1, gpus=2, host=60), numa="preferred")))[1] == {1: 60}


def test_many_slices_over_like_gpus_are_found_a_place():
    shapes = [(4, 10), (1, 79), (1, 60), (4, 20), (4, 40), (4, 20)]
    containers = [ask(gib, gpus=count, name=str(i)) for i, (count, gib) in enumerate(shapes)]
    allocation = place(NodeState(machine([(79, i // 4) for i in range(8)])), request(*containers))
    assert max(load.memory for load in allocation.loads.values()) == 79 * GIB


def test_never_is_not_said_without_knowing():
    assert not place(NodeState(replace(machine(), complete=False)), request(ask(1))).forever
    # One more large slice than there are GPUs, but too many ways to arrange the rest to find that out.
    containers = [ask(41 + i, name=str(i)) for i in range(9)]
    refusal = place(NodeState(machine([(72 + i, 0) for i in range(8)])), request(*containers))
    assert "no way was found" in refusal.reason
    assert not refusal.forever
