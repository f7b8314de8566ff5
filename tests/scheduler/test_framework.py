"""The steps, their order, and what a pod can ask of them."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from nearfit.scheduler.framework import plugins
from nearfit.scheduler.framework.cycle import PluginError
from nearfit.scheduler.framework.plugin import Scorer
from nearfit.scheduler.framework.preemption import find_candidate
from nearfit.scheduler.framework.status import SKIP, Code, Status, merge, unresolvable, unschedulable
from nearfit.scheduler.framework.victims import PreemptionRules
from tests.support.node import MEMORY
from tests.support.scheduling import best, cache_of, cycle_for, node, pod, ranking


def steps_of(new, **profile):
    steps, cache = [], cache_of(node("a", [8, 8]))
    tried = cycle_for(cache, new, record=lambda step, plugin, _: steps.append(f"{step} {plugin}"), **profile)
    list(tried.choices(tried.filter(cache.table.alive)))
    return steps


def test_plugins_run_in_order_and_one_that_skips_is_not_asked_again():
    assert steps_of(pod(gib=1), filters=("GpuFit", "NumaFit", "Resources")) == [
        *("pre_filter GpuFit", "pre_filter NumaFit", "pre_filter Resources"),
        *("filter GpuFit", "filter Resources"),
        *("pre_score LeastFragmentation", "score LeastFragmentation", "pre_score LinkQuality"),
    ]


def test_a_pods_own_filters_follow_the_profiles_and_run_once():
    new = pod(gib=1, gpus=2, options={"hard-constraints": " linkquality , GpuFit,LinkQuality,"})
    filters = [step.split()[1] for step in steps_of(new) if step.startswith("filter")]
    assert filters == ["NodeAffinity", "NodeBooks", "Resources", "GpuFit", "DeviceIds", "LinkQuality"]


def test_merging_keeps_every_reason_and_the_worst_code():
    assert merge([SKIP]) == Status()
    assert merge([unschedulable("a"), unresolvable("b"), unschedulable("a")]) == (
        Code.UNRESOLVABLE,
        ("a", "b"),
    )
    assert merge([Status(Code.ERROR), unresolvable("b")]).code is Code.ERROR


def test_the_first_filter_that_objects_gives_the_reason():
    cache = cache_of(node("both", [4], cpu=1), node("small", [4]), node("full", [8]), pod("x", 4, on="full"))
    tried = cycle_for(cache, pod(gib=6, cpu=2))
    assert not tried.filter(cache.table.alive).any()
    both, small, full = map(tried.why, range(3))
    assert both == unschedulable("needs 2 CPUs; the node has 1")
    assert small.code is Code.UNRESOLVABLE and "never" in small.message
    assert full.code is Code.UNSCHEDULABLE and "6 GiB" in full.message and "4" in full.message


class Fixed(Scorer):
    def __init__(self, *scores):
        self.scores = np.array(scores, float)

    def score(self, context, feasible):
        return self.scores


def test_scores_are_normalised_over_the_feasible_nodes_and_then_weighted(monkeypatch):
    monkeypatch.setitem(plugins.SCORERS, "Large", Fixed(1000, 3000, 2000, 1e9))
    monkeypatch.setitem(plugins.SCORERS, "Small", Fixed(0.2, 0.1, 0.2, 0))
    cache = cache_of(*(node(name, [8]) for name in "abc"), node("d", [1]))
    tried = cycle_for(cache, pod(gib=2), scorers={"Large": 1, "Small": 3})
    columns, scores = tried.score(tried.filter(cache.table.alive))
    assert (columns.tolist(), scores.tolist()) == ([0, 1, 2], [75, 25, 87.5])


def test_a_plugin_that_fails_or_scores_out_of_range_fails_the_attempt(monkeypatch):
    class Broken(type(plugins.FILTERS["Resources"])):
        def pre_filter(self, context):
            return Status(Code.ERROR, ("no luck",))

    wild, cache = Fixed(101), cache_of(node("a", [8]))
    wild.normalize = lambda scores: scores
    monkeypatch.setitem(plugins.SCORERS, "Wild", wild)
    monkeypatch.setitem(plugins.FILTERS, "Broken", Broken())
    with pytest.raises(PluginError, match="Broken failed in pre_filter: no luck"):
        cycle_for(cache, pod(), filters=("Broken",))
    with pytest.raises(PluginError, match="outside 0 to 100"):
        cycle_for(cache, pod(), scorers={"Wild": 1}).score(cache.table.alive)


@pytest.mark.parametrize(
    ("key", "text", "cause"),
    [
        ("soft-constraints", "Sprad", "Did you mean Spread?"),
        ("hard-constraints", "Pack", "Write some of GpuFit"),
        ("soft-constraints", "Pack:0", "weight from 1"),
        ("soft-constraints", "Pack:1:2", "weight from 1"),
        ("soft-constraints", "Pack:" + "9" * 30, "weight from 1"),
        ("soft-constraints", "Pack," * 300, "over 1024 characters"),
        ("soft-constraint", "Pack", "soft-constraints"),
        ("numa-policy", "strict", "required"),
    ],
)
def test_a_bad_annotation_fails_the_pod_with_the_fix(key, text, cause):
    status = cycle_for(cache_of(), pod(gib=1, options={key: text})).status
    assert status.code is Code.UNRESOLVABLE and cause in status.message and key in status.message


def test_a_slow_pod_gives_way_and_gets_further_with_each_try():
    """Each container fits alone, and the better scores are on nodes where the two do not."""
    cache = cache_of(*(node(f"n{n}", [8]) for n in range(20)), node("last", [8, 8]))
    new, ticks, outcomes = pod(limits={"x": {MEMORY: 5}, "y": {MEMORY: 5}}), itertools.count(0, 0.11), []
    for _ in range(5):
        tried = cycle_for(cache, new, clock=ticks.__next__, scorers={})
        outcomes.append(tried.choice(tried.filter(cache.table.alive)))
    assert [found and found.column for found in outcomes] == [None, None, None, None, 20]

    cache.set_pod(pod("low", 8, gpus=2, on="last"))
    for number in range(20):
        cache.set_pod(pod(f"lowest-{number}", 1, on=f"n{number}", priority=-1))
    attempts = (cycle_for(cache, replace(new, priority=1), clock=ticks.__next__) for _ in range(25))
    found = [find_candidate(tried, cache.table.alive, PreemptionRules(0)) for tried in attempts]
    assert found[0] is None and {each.node for each in found if each} == {"last"}


def test_pack_and_spread_choose_the_node_and_the_gpu():
    cache = cache_of(node("a", [8, 8]), node("b", [8, 8]), pod("x", 1, on="a/0"), pod("y", 4, on="b/1"))
    assert best(cache, pod(gib=2), "pack") == ("b", [1])
    assert best(cache, pod(gib=2), "spread") == ("a", [1])
    assert best(cache, pod(gib=2, options={"gpu-policy": "spread"})) == ("a", [1])
    assert best(cache, pod(gib=2, options={"soft-constraints": "Spread:9,Spread:2"}), "pack") == ("a", [1])
    assert best(cache, pod(gib=2, options={"soft-constraints": "Pack:3,Spread:2"}), "pack") == ("b", [1])


def test_the_default_leaves_a_remainder_that_the_pods_seen_so_far_can_use():
    """The tightest GPU would keep 1 GiB, which nobody asks for."""
    seen = [pod(f"seen-{n}", 4) for n in range(20)]
    cache = cache_of(node("a", [12, 12]), pod("x", 8, on="a/0"), pod("y", 5, on="a/1"), *seen)
    assert best(cache, pod(gib=3)) == ("a", [1])
    assert best(cache, pod(gib=3), "pack") == ("a", [0])


def test_the_default_keeps_the_cpu_that_free_gpus_will_need():
    cache = cache_of(node("lean", [8], cpu=8), node("rich", [8], cpu=32), pod("seen", 8, cpu=8))
    assert list(ranking(cache, pod(cpu=6))) == ["rich", "lean"]


def test_link_quality_is_a_score_and_on_request_a_filter():
    cache = cache_of(
        node("pcie", [8, 8], links={(0, 1): 30}), node("nvlink", [8] * 3, links={(1, 2): 450, (0, 1): 30})
    )
    assert list(ranking(cache, pod(gib=8, gpus=2)).items()) == [("nvlink", [1, 2]), ("pcie", [0, 1])]
    assert ranking(cache, pod(gib=8, gpus=2, options={"hard-constraints": "LinkQuality"})) == {
        "nvlink": [1, 2]
    }


def test_a_rule_across_nodes_follows_pods_that_are_added_and_removed():
    sibling, new = (
        pod("sibling", 1, on="a", owner="job"),
        pod(gib=1, owner="job", options={"hard-constraints": "SameModel"}),
    )
    cache = cache_of(node("a", [8], model="A100"), node("b", [8], model="H100"), node("c", [8], model="A100"))
    assert list(ranking(cache, new)) == ["a", "b", "c"]
    cache.set_pod(sibling)
    assert list(ranking(cache, new)) == ["a", "c"]

    cache.set_pod(stray := pod("stray", 1, on="b", owner="job"))
    tried, b = cycle_for(cache, new), cache.info("b")
    assert tried.what_if(b, [stray], tried.context.request) == unschedulable("SameModel")
    assert not isinstance(tried.what_if(b, [], tried.context.request), Status)

    cache.remove_pod("stray")
    tried, b = cycle_for(cache, new), cache.info("b")
    assert tried.what_if(b, [], tried.context.request) == unschedulable("SameModel")
    assert not isinstance(tried.what_if(b.plus(stray, None), [], tried.context.request), Status)
