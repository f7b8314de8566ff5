"""Whole GPUs and slices from one pool, and the device IDs that the kubelet needs for them."""

import json
import random
from dataclasses import replace

import pytest

from nearfit.formats.annotation import decode, encode
from nearfit.model.allocation import WHOLE_GPUS, Allocation, DeviceShare
from nearfit.model.machine import Pool
from nearfit.model.state import NodeState
from nearfit.placement.fit import place
from nearfit.scheduler.api_objects import read_node
from nearfit.scheduler.cache.cluster import Reservation
from nearfit.scheduler.framework.preemption import find_candidate
from nearfit.scheduler.framework.victims import PreemptionRules
from tests.support.node import COUNT, GIB, MEMORY, PERCENT, WHOLE, nearfit
from tests.support.scheduler import PLAN, node_object, stored_pod
from tests.support.scheduling import best, cache_of, cycle_for, in_pool, node, pod, pooled, ranking
from tests.support.values import machine
from tests.support.waiting import eventually

TWO = in_pool(machine([(8, 0), (8, 0)]))
PAIRS = {(0, 1): 450, (2, 3): 450}
UNSCHEDULABLE = {"status": {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable"}]}}


def reserve(cache, new):
    """Returns the pod as it will be bound, or None if it fits nowhere."""
    with cache.snapshot_for(new) as table:
        cycle = cycle_for(cache, new)
        choice = cycle.choice(cycle.filter(table.alive))
    if choice:
        cache.reserve(new, table.info(choice.column).node.name, choice.allocation, 1e9)
    return choice and cache.reservations[new.uid].pod


def why(cache, new):
    cycle = cycle_for(cache, new)
    assert not cycle.choice(cycle.filter(cache.table.alive))
    return cycle.why(0).message


def victims(cache, new):
    found = find_candidate(cycle_for(cache, new), cache.table.alive, PreemptionRules(now=1000))
    return found and sorted(victim.name for victim in found.victims)


def held_whole(uid, *gpus):
    return Allocation(uid, (DeviceShare.of_whole("main", gpus),), source=WHOLE_GPUS)


def publishing(empty, *allocations):
    state = empty.state
    for allocation in allocations:
        state = state.with_allocation(allocation)
    return replace(empty, state=decode(encode(state, 0)).state)


def with_status(found, amounts):
    """None takes a resource out of the status."""
    allocatable = found["status"]["allocatable"] | amounts
    return found | {"status": {"allocatable": {k: str(v) for k, v in allocatable.items() if v is not None}}}


def test_an_idle_gpu_goes_to_whichever_kind_is_reserved_first_whatever_the_status_says():
    cache = cache_of(replace(pooled("a", [8, 8]), whole_gpus=2))
    assert reserve(cache, pod("slice", 1))
    assert why(cache, pod(whole=2)) == "needs 2 of nvidia.com/gpu; the node has 1 idle, 1 sliced"
    cache.set_node(pooled("a", [8, 8]))
    assert json.loads(reserve(cache, pod("whole", whole=1)).annotations[PLAN])["gpus"] == {WHOLE: ["GPU-1"]}
    assert best(cache, pod(gib=7)) and not best(cache, pod(gib=8)) and not best(cache, pod(whole=1))


def test_elsewhere_the_status_counts_whole_gpus():
    fixed = replace(node("a"), state=NodeState(in_pool(TWO, Pool.WHOLE)))
    for one in (fixed, node("a", [8, 8]), replace(node("a"), state=None)):
        cache = cache_of(replace(one, whole_gpus=2), pod("low", whole=1, on="a"))
        assert why(cache, pod(whole=2)) == "needs 2 of nvidia.com/gpu; the node has 1"
        assert victims(cache, pod(whole=2, priority=1)) == ["low"]
        assert reserve(cache, pod("second", whole=1)) and not best(cache, pod(whole=1))
        assert cache.confirm("second", 60)
        cache.set_pod(pod("quicker", whole=1, on="a"))
        assert not cache.confirm("second", 60)


def test_a_bound_pods_planned_gpus_count_until_the_node_says_otherwise():
    empty = pooled("a", [8, 8, 8])
    cache = cache_of(empty, pod("w", whole=2, on="a/0,2"))
    assert best(cache, pod(gib=8)) == ("a", [1])
    cache.set_node(publishing(empty, held_whole("w", "GPU-1", "GPU-2")))
    assert best(cache, pod(gib=8)) == ("a", [0])


def test_a_pod_counts_in_full_whatever_its_plan_says_and_however_little_is_published():
    empty = pooled("a", [8, 8, 8])
    for plan in ("a/0", "a/0,0", "a/7,8", "a/0,1,2"):
        assert cache_of(empty, pod("w", whole=2, on=plan)).table.whole[0] == 1
    assert (
        cache_of(publishing(empty, held_whole("w", "GPU-1")), pod("w", whole=2, on="a")).table.whole[0] == 1
    )


def test_a_whole_reservation_moves_or_ends_when_another_schedulers_slice_comes_between():
    cache = cache_of(pooled("a", [8, 8]))
    assert "GPU-0" in reserve(cache, pod("ours", whole=1)).annotations[PLAN]
    cache.set_pod(pod("first", 5, on="a/0"))
    assert "GPU-1" in cache.confirm("ours", 60).annotations[PLAN]
    cache.set_pod(pod("second", 5, on="a/1"))
    assert cache.confirm("ours", 60) is None and not cache.reservations


def test_a_nominated_whole_pod_keeps_slices_off_the_gpu_that_is_being_freed():
    cache, nominee = cache_of(pooled("a", [8]), pod("victim", 1, on="a")), pod("high", whole=1, priority=5)
    found = find_candidate(cycle_for(cache, nominee), cache.table.alive, PreemptionRules(now=1000))
    cache.nominate("high", Reservation(nominee.planned("a", found.allocation), found.allocation, 60))
    cache.set_pod(pod("victim", 1, on="a", terminating=True))
    assert cache.is_being_freed(nominee)
    assert not best(cache, pod(gib=1, priority=5)) and best(cache, pod(gib=1, priority=6))


def test_a_pod_with_both_kinds_needs_a_gpu_for_each():
    both = pod(limits={"train": {WHOLE: 1}, "main": {MEMORY: 1}})
    cache = cache_of(pooled("one", [8]), pooled("two", [8, 8]))
    assert list(ranking(cache, both)) == ["two"]
    assert json.loads(reserve(cache, both).annotations[PLAN])["gpus"] == {"main": ["GPU-1"], WHOLE: ["GPU-0"]}


def test_whole_gpus_are_planned_where_their_host_memory_is():
    cache = cache_of(pooled("a", [(8, 0), (8, 1)], numa={0: 4, 1: 16}))
    assert best(cache, pod(whole=1, host=8)) == ("a", {WHOLE: [1]})


def test_a_node_that_has_lost_a_record_gives_no_gpu_whole():
    empty = pooled("a", [8])
    cache = cache_of(replace(empty, state=replace(empty.state, unaccounted=frozenset({"x"}))))
    assert "lost its record" in why(cache, pod(whole=1))


@pytest.mark.parametrize(
    ("on", "status", "fitting"),
    [
        (TWO, {WHOLE: 0}, {"slice", "whole"}),
        (TWO, {MEMORY: 0, PERCENT: 0, COUNT: 0}, {"slice", "whole"}),
        (TWO, {MEMORY: 0, PERCENT: 0, COUNT: 0, WHOLE: 0}, set()),
        (TWO, {WHOLE: None}, {"slice"}),
        (TWO, {COUNT: None}, {"whole"}),
        (in_pool(TWO, Pool.SLICES), {MEMORY: 0, PERCENT: 0, COUNT: 0, WHOLE: 2}, {"whole"}),
    ],
    ids=["late for whole", "late for slices", "down", "no whole yet", "no count yet", "down beside another"],
)
def test_a_node_is_refused_when_its_plugin_is_down_but_not_when_its_status_is_late(on, status, fitting):
    cache = cache_of(read_node(json.dumps(with_status(node_object("a", on), status))))
    for new in (pod("slice", 1), pod("whole", whole=1)):
        assert best(cache, new) if new.name in fitting else "DaemonSet running" in why(cache, new)


@pytest.mark.parametrize("make", [node, pooled])
def test_a_pod_that_waits_on_the_node_keeps_its_device_ids(make):
    cache = cache_of(make("a", [8, 8]), pod("waiter", 12, 30, on="a"))
    assert best(cache, pod(gib=4))
    assert why(cache, pod(gib=5)) == f"needs 5 of {MEMORY}; pods that wait on the node leave 4"
    assert best(cache, pod(percent=85, gpus=2)) and not best(cache, pod(percent=86, gpus=2))
    assert not best(cache, pod(whole=1))
    assert victims(cache, pod(gib=5, priority=1)) == ["waiter"]


def test_a_whole_pod_preempts_the_fewest_slices_that_leave_enough_gpus_idle():
    slices = [
        pod(f"{gpu}-{n}", 1, on=f"a/{gpu}") for gpu, count in enumerate([3, 1, 2]) for n in range(count)
    ]
    cache = cache_of(pooled("a", [8] * 4), *slices)
    assert victims(cache, pod(whole=2, priority=1)) == ["1-0"]
    assert victims(cache, pod(whole=3, priority=1)) == ["1-0", "2-0", "2-1"]
    assert victims(cache, pod(whole=5, priority=1)) is None
    cache.set_pod(pod("kept", 1, on="a/1", priority=9))
    assert victims(cache, pod(whole=2, priority=1)) == ["2-0", "2-1"]
    assert victims(cache, pod(whole=4, priority=1)) is None


def test_either_kind_preempts_a_whole_pod_of_the_lowest_priority():
    held = pod("dear", whole=1, on="a/0", priority=1), pod("cheap", whole=2, on="a/1,2")
    cache = cache_of(pooled("a", [8] * 3), *held)
    for new in (pod(gib=1), pod(percent=10), pod(whole=1)):
        assert victims(cache, replace(new, priority=2)) == ["cheap"]
    assert victims(cache, pod(gib=1, gpus=3, priority=2)) == ["cheap", "dear"]
    assert victims(cache, pod(gib=1)) is None


@pytest.mark.parametrize(
    ("make", "gone", "new"),
    [
        (pooled, pod("x", 1, on="a"), pod(whole=1)),
        (pooled, pod("x", whole=1, on="a"), pod(gib=1)),
        (node, pod("x", percent=50, on="a"), pod(gib=5)),
    ],
)
def test_a_pod_that_leaves_before_the_node_has_published_it_keeps_its_gpu_for_a_moment(make, gone, new):
    cache = cache_of(make("a", [8]), gone)
    cache.remove_pod("x")
    for now in (100, 101):
        cache.expire(now)
        assert not best(cache, new) and victims(cache, replace(new, priority=1)) == []
    cache.changed.clear()
    cache.expire(102)
    assert best(cache, new) and cache.changed == {"a"}


@pytest.mark.parametrize("deleted_first", [True, False])
def test_a_gpu_is_free_at_once_when_its_pod_has_left_and_the_node_has_released_it(deleted_first):
    empty = pooled("a", [8])
    cache = cache_of(publishing(empty, held_whole("x", "GPU-0")), pod("x", whole=1, on="a"))
    steps = [lambda: cache.set_node(empty), lambda: cache.remove_pod("x")]
    for step in reversed(steps) if deleted_first else steps:
        assert not best(cache, pod(gib=1))
        step()
    assert best(cache, pod(gib=1))


@pytest.mark.parametrize("policy", ["least-fragmentation", "pack", "best-fit"])
def test_a_slice_joins_a_sliced_gpu_or_else_takes_the_idle_one_whose_link_is_already_broken(policy):
    cache = cache_of(pooled("idle", [8] * 4), pooled("a", [8] * 4, links=PAIRS), pod("x", 3, on="a/3"))
    # After these, 1 GiB that is left over looks like pure waste, and 4 GiB like none.
    for number in range(20):
        cache.histogram.observe(pod(str(number), 4))
    assert best(cache, pod(gib=4), policy) == ("a", [3])
    assert best(cache, pod(gib=6), policy) == ("a", [2])
    assert best(cache, pod(whole=1), policy) == ("a", {WHOLE: [2]})
    assert best(cache, pod(whole=2), policy) == ("a", {WHOLE: [0, 1]})


def test_a_slice_that_spreads_takes_an_idle_gpu():
    cache = cache_of(pooled("a", [8, 8]), pod("x", 1, on="a/0"))
    assert best(cache, pod(gib=1), "spread") == ("a", [1])
    assert best(cache, pod(gib=1, options={"gpu-policy": "spread"})) == ("a", [1])


def test_small_requests_go_to_a_broken_node_rather_than_a_smaller_one_that_is_whole():
    cache = cache_of(pooled("four", [8] * 4), pooled("seven", [8] * 8), pod("x", whole=1, on="seven"))
    assert [best(cache, new)[0] for new in (pod(gib=1), pod(whole=1), pod(whole=2))] == ["seven"] * 3


def test_whole_gpus_prefer_a_node_where_they_are_linked_and_can_require_it():
    taken = pod("x", whole=2, on="split/1,2"), pod("y", whole=1, on="paired/0")
    cache = cache_of(*(pooled(name, [8] * 4, links=PAIRS) for name in ("split", "paired")), *taken)
    assert list(ranking(cache, pod(whole=2))) == ["paired", "split"]
    assert list(ranking(cache, pod(whole=2, options={"hard-constraints": "LinkQuality"}))) == ["paired"]


def test_a_percent_alone_needs_that_share_of_each_models_memory():
    cache = cache_of(
        node("small", [8]), node("large", [80]), pod("x", 6, on="small"), pod("y", 41, on="large")
    )
    assert [sorted(ranking(cache, pod(percent=percent))) for percent in (37, 38, 49, 50)] == [
        ["large", "small"],
        ["large"],
        ["large"],
        [],
    ]


@pytest.mark.parametrize("seed", range(20))
def test_no_pod_lacks_its_device_ids_in_whatever_order_the_node_and_the_watches_act(seed):
    chance, empty = random.Random(seed), pooled("a", [8] * 4, links=PAIRS)
    cache, state, bound, gone, started = cache_of(empty), empty.state, [], [], 0
    kinds = [{"whole": 1}, {"whole": 2}, {"gib": 3}, {"gib": 5}, {"gib": 2, "gpus": 2}, {"percent": 50}]
    for now in range(400):
        step, running = chance.random(), [found.pod for found in state.all_allocations()]
        if step < 0.4:
            if planned := reserve(cache, pod(str(now), **chance.choice(kinds), created=now)):
                cache.set_pod(planned)
                bound.append(planned)
        elif step < 0.6 and bound:
            new, started = bound.pop(chance.randrange(len(bound))), started + 1
            gpus = new.request().options.plan.gpus.get(WHOLE)
            assert set(gpus or ()) <= set(state.idle_gpus())
            allocation = held_whole(new.uid, *gpus) if gpus else place(state, new.request())
            assert isinstance(allocation, Allocation), allocation
            state = state.with_allocation(allocation)
        elif step < 0.75 and running:
            cache.remove_pod(uid := chance.choice(running))
            gone.append(uid)
        elif step < 0.9:
            state, gone = state.without(gone), []
        else:
            cache.set_node(replace(empty, state=decode(encode(state, 0)).state))
            cache.expire(now)
    assert started > 10 and all(load.within(8 * GIB) for load in state.sliced.values())


def put(api, found):
    api.put(f"{found['kind'].lower()}s", found["metadata"]["name"], found)
    return found


def test_the_extender_reserves_and_plans_whole_gpus_and_requeues_when_the_plugin_is_back(
    api_server, start_scheduler
):
    up = node_object("a", TWO)
    put(api_server, with_status(up, dict.fromkeys([MEMORY, PERCENT, COUNT, WHOLE], 0)))
    scheduler = start_scheduler(api_server.env).ready()
    first, second = (put(api_server, stored_pod(name, {WHOLE: 2}) | UNSCHEDULABLE) for name in "xy")
    assert "DaemonSet running" in scheduler.filter(first, "a")["a"]

    put(api_server, with_status(up, {WHOLE: 0}))

    eventually(lambda: api_server.written("x"))
    rows = json.loads(nearfit("explain", "x", "-o", "json", env=api_server.env).stdout)["nodes"]
    assert [row["detail"] for row in rows] == [f"{WHOLE} on GPU 0,1", f"needs 2 of {WHOLE}; the node has 0"]
    assert scheduler.filter(first, "a", "n") == ["a"]
    assert "0 idle, 2 held whole" in scheduler.filter(second, "a")["a"]
    assert scheduler.bind(first, "a") == ""
    [binding] = api_server.written("binding")
    assert json.loads(binding["metadata"]["annotations"][PLAN])["gpus"] == {WHOLE: ["GPU-0", "GPU-1"]}


def test_a_pod_that_waits_for_a_sliced_gpu_keeps_slices_off_it_and_can_be_preempted():
    empty, sliced = pooled("a", [8]), pod("sliced", 1, on="a/0")
    state = empty.state.with_allocation(place(empty.state, sliced.request()))
    state = replace(state, promised={"GPU-0": "waiter"}, held_back={"waiter": "waiting for its GPU"})
    published = replace(empty, state=decode(encode(state, 0)).state)
    cache = cache_of(published, sliced, pod("waiter", whole=1, on="a", created=1))

    assert not best(cache, pod(gib=2))
    assert victims(cache, pod(gib=2, priority=9)) == ["waiter"]
    assert victims(cache, pod(whole=1, priority=9)) == ["sliced", "waiter"]


def test_the_holder_of_a_gpu_that_cannot_be_sliced_is_preempted_too():
    first, second = TWO.gpus
    mixed = replace(TWO, gpus=(first, replace(second, pool=Pool.WHOLE, allocatable=0)))
    pods = pod("low", whole=1, on="a/1"), pod("high", 1, on="a/0", priority=9)
    cache = cache_of(replace(pooled("a", [8, 8]), state=NodeState(mixed)), *pods)
    assert victims(cache, pod(whole=1, priority=5)) == ["low"]


@pytest.mark.parametrize("sizes", [[80, 8], [8, 80]])
def test_a_pod_of_both_kinds_leaves_its_slice_the_gpu_that_it_needs(sizes):
    assert best(cache_of(pooled("a", sizes)), pod(limits={"train": {WHOLE: 1}, "serve": {MEMORY: 40}}))


def test_a_pod_that_requires_nvlink_avoids_whole_gpus_whose_links_are_not_known():
    cache = cache_of(replace(node("other"), state=None, whole_gpus=8))
    assert best(cache, pod(whole=2))
    assert "links are not known" in why(cache, pod(whole=2, options={"hard-constraints": "LinkQuality"}))
