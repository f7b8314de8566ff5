"""The choice of victims."""

from dataclasses import replace
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nearfit.model.allocation import Allocation
from nearfit.scheduler.framework.affinity import Expression
from nearfit.scheduler.framework.preemption import amend, find_candidate
from nearfit.scheduler.framework.victims import DisruptionBudget, PreemptionRules
from tests.support.scheduling import cache_of, cycle_for, node, pod

ANY = PreemptionRules(now=1000)


def victims(cache, new, rules=ANY):
    found = find_candidate(cycle_for(cache, new), cache.table.alive, rules)
    return found and (found.node, sorted(victim.name for victim in found.victims))


def budget(allowed, name="b"):
    return DisruptionBudget("default", name, allowed, lambda labels: "guarded" in labels)


def test_one_pod_on_the_right_gpu_goes_rather_than_several_that_only_free_the_total():
    small = [pod(f"small-{n}", 2, on="a/0") for n in range(3)]
    cache = cache_of(node("a", [8, 8]), *small, pod("large", 5, on="a/1"), pod("tiny", 1, on="a/1"))
    assert victims(cache, pod(gib=7, priority=1)) == ("a", ["large"])


def test_the_victims_are_fewest_also_among_many_gpus_and_where_another_placement_spares_some():
    small = [pod(f"p{gpu}-{n}", 2, on=f"a/{gpu}") for gpu in range(12) for n in range(4)]
    cache = cache_of(node("a", [8] * 16), *small, pod("last", 8, on="a/12"))
    assert victims(cache, pod(gib=8, gpus=4, priority=1)) == ("a", ["last"])
    near = [pod(f"m{n}", host=2, on="a") for n in range(4)]
    cache = cache_of(node("a", [8], numa={0: 8, 1: 64}), pod("gpu", 8, on="a"), *near)
    assert victims(cache, pod(gib=8, host=8, priority=1, options={"numa-policy": "preferred"})) == (
        "a",
        ["gpu"],
    )


def test_no_pod_is_evicted_whose_capacity_a_bound_pod_would_take_or_which_the_preemptor_must_be_near():
    cache = cache_of(node("a", [8]), pod("low", 5, on="a", labels={"app": "cache"}))
    assert (
        victims(cache, pod(gib=6, priority=5, affinity_selectors=((Expression("app", values=("cache",)),),)))
        is None
    )
    cache.set_pod(pod("waiter", 6, on="a", priority=9, created=1))
    assert victims(cache, pod(gib=6, priority=5)) is None


def test_another_resource_costs_a_victim_only_if_it_is_short():
    card = (("rdma", 1),)
    cache = cache_of(
        replace(node("a", [8]), other_resources=(("rdma", 2),)),
        pod("gpu", 8, on="a"),
        pod("x", on="a", other_resources=card),
    )
    assert victims(cache, pod(gib=8, priority=1, other_resources=card)) == ("a", ["gpu"])
    assert victims(cache, pod(gib=8, priority=1, other_resources=(("rdma", 2),))) == ("a", ["gpu", "x"])


def test_victims_free_numa_memory_and_cpu_as_well():
    others = [pod("near", host=6, gib=1, on="a/0"), pod("far", host=6, gib=8, on="a/1", priority=9)]
    cache = cache_of(
        node("a", [(8, 0), (8, 1)], cpu=4, numa={0: 8, 1: 8}), *others, pod("busy", cpu=3, on="a")
    )
    assert victims(cache, pod(gib=4, host=4, priority=1)) == ("a", ["near"])
    assert victims(cache, pod(gib=4, host=4, cpu=2, priority=1)) == ("a", ["busy", "near"])


@pytest.mark.parametrize(
    ("fields", "rules"),
    [
        ({"priority": 1}, ANY),
        ({"options": {"preemptible": "false"}}, ANY),
        ({"options": {"preemptible": " No"}}, ANY),
        ({"is_unevictable": True}, ANY),
        ({"started": 950}, PreemptionRules(1000, protected_for=60)),
        ({"started": None}, PreemptionRules(1000, protected_for=60)),
        ({"labels": {"guarded": ""}}, PreemptionRules(1000, budgets={"default": [budget(0)]})),
        (
            {"labels": {"guarded": ""}},
            PreemptionRules(1000, budgets={"default": [budget(5), budget(5, "c")]}),
        ),
    ],
)
def test_a_protected_pod_stays(fields, rules):
    def beside(**fields):
        cache = cache_of(node("a", [8]), pod("old", 5, on="a", **{"started": 0} | fields))
        return victims(cache, pod(gib=5, priority=1), rules)

    assert (beside(), beside(**fields)) == (("a", ["old"]), None)


def test_no_pod_is_evicted_for_a_pod_that_may_not_preempt_or_would_not_fit_anyway():
    cache = cache_of(node("a", [8]), pod("old", 4, on="a"), pod("high", 3, on="a", priority=9))
    assert victims(cache, pod(gib=5, priority=1, may_preempt=False)) is None
    assert victims(cache, pod(gib=6, priority=1)) is None


def test_a_budget_counts_the_victims_already_taken():
    guarded = [pod(f"guarded-{n}", 3, on="a", labels={"guarded": ""}) for n in range(2)]
    cache = cache_of(node("a", [9]), *guarded, *(pod(f"free-{n}", 1, on="a") for n in range(3)))
    taken = [
        victims(cache, pod(gib=6, priority=1), PreemptionRules(0, budgets={"default": [budget(n)]}))
        for n in range(3)
    ]
    assert [found and len(found[1]) for found in taken] == [None, 4, 2]


@pytest.mark.parametrize(
    ("worse", "better"),
    [
        ([{"priority": 5}], [{"priority": 4}, {"priority": 4}]),
        ([{"priority": 4}, {"priority": 3}], [{"priority": 4}, {"priority": 2}]),
        ([{"priority": -5}, {"priority": -9}], [{"priority": -5}]),
        ([{"started": 10}], [{"started": 20}]),
        ([{"priority": -9}], [{"priority": 99, "terminating": True}]),
    ],
)
def test_candidates_go_by_top_priority_then_its_sum_then_the_latest_start(worse, better):
    for order in (1, -1):
        nodes = {"worse": worse, "better": better}
        pods = [pod(f"{on}{n}", 1, on=on, **fields) for on in nodes for n, fields in enumerate(nodes[on])]
        cache = cache_of(*[node(name, [8]) for name in nodes][::order], *pods)
        assert victims(cache, pod(gib=8, priority=10))[0] == "better"


def test_kube_schedulers_victims_are_replaced_unless_it_may_have_its_own_need_of_them():
    cache = cache_of(
        node("a", [8, 8]), pod("x", 2, on="a/0"), pod("y", 6, on="a/0", priority=9), pod("z", 6, on="a/1")
    )

    def amended(**fields):
        found = amend(cycle_for(cache, pod(gib=4 + 1, priority=1, **fields)), {0: ["x"]}, ANY)
        return sorted(victim.name for victim in found.victims)

    assert (amended(), amended(has_other_needs=True)) == (["z"], ["x", "z"])


amounts = st.tuples(
    st.integers(1, 6), st.sampled_from([0, 0, 50, 100]), st.sampled_from([1, 1, 2]), st.integers(0, 4)
)


@settings(max_examples=300)
@given(st.lists(st.tuples(amounts, st.integers(0, 2)), min_size=3, max_size=8), amounts, st.booleans())
def test_the_victims_are_as_few_as_exhaustive_search_finds(running, wanted, gpuless):
    cache = cache_of(node("a", [(8, 0), (8, 0), (8, 1)], numa={0: 8, 1: 8}))
    for number, (sizes, priority) in enumerate(running):
        other = pod(str(number), *sizes, on="a", priority=priority, created=number)
        if isinstance(cache.info("a").fit(other, other.request()), Allocation):
            cache.set_pod(other)
    info, new = (
        cache.info("a"),
        pod(host=wanted[0], priority=2) if gpuless else pod("new", *wanted, priority=2),
    )
    lower = [uid for uid, other in info.pods.items() if other.priority < 2]

    def fits_without(uids):
        return isinstance(info.minus(uids).fit(new, new.request()), Allocation)

    fewest = next((n for n in range(len(lower) + 1) if any(map(fits_without, combinations(lower, n)))), None)

    found = victims(cache, new)

    if fewest != 0:
        assert (found and len(found[1])) == fewest
    assert not found or (fits_without(found[1]) and set(found[1]) <= set(lower))
