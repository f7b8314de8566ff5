"""Kubernetes' objects, read as Kubernetes reads them."""

import json

import pytest

from nearfit.scheduler.api_objects import read_budget, read_node, read_pod
from tests.support.cluster import container
from tests.support.node import GIB, MEMORY, WHOLE
from tests.support.scheduler import node_object, stored_pod
from tests.support.scheduling import cache_of, ranking


def requiring(*terms):
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    return {"affinity": {"nodeAffinity": required}, "tolerations": [{"operator": "Exists"}]}


def term(key, operator, *values, kind="matchExpressions"):
    return {kind: [{"key": key, "operator": operator, "values": values}]}


@pytest.mark.parametrize(
    ("spec", "nodes"),
    [
        ({}, "a"),
        ({"tolerations": [{"key": "gpu", "value": "yes"}]}, "a b"),
        (
            {"tolerations": [{"key": "gpu", "value": "no"}, {"operator": "Exists", "effect": "NoSchedule"}]},
            "a c",
        ),
        ({"tolerations": [{"operator": "Exists"}], "nodeSelector": {"size": "80"}}, "b"),
        (requiring(term("size", "Gt", "9")), "a b"),
        (requiring(term("size", "Lt", "80"), term("size", "DoesNotExist")), "a c"),
        (requiring(term("size", "NotIn", "80"), {}), "a c"),
        (requiring(term("metadata.name", "In", "c", kind="matchFields")), "c"),
        (requiring(term("size", "Exists")) | {"nodeSelector": {"size": "40"}}, "a"),
    ],
)
def test_taints_cordons_selectors_and_affinity(spec, nodes):
    specs = {
        "a": ({"size": "40"}, {"taints": [{"key": "soft", "effect": "PreferNoSchedule"}]}),
        "b": ({"size": "80"}, {"taints": [{"key": "gpu", "value": "yes", "effect": "NoExecute"}]}),
        "c": ({}, {"unschedulable": True}),
    }
    new = read_pod(json.dumps(stored_pod("p", {}, **spec)))
    cache = cache_of(*(read_node(json.dumps(node_object(name, None))) for name in specs))
    ranking(cache, new)
    for name, (labels, own) in specs.items():
        cache.set_node(read_node(json.dumps(node_object(name, None, labels=labels) | {"spec": own})))
    assert sorted(ranking(cache, new)) == nodes.split()


def test_init_containers_count_as_their_maximum_and_sidecars_add():
    def sized(name, cpu, **fields):
        return container({WHOLE: 1}, name, **fields) | {
            "resources": {"requests": {"cpu": cpu}, "limits": {WHOLE: "1"}}
        }

    init = [sized("side", "500m", restartPolicy="Always"), sized("fetch", "4")]
    found = stored_pod("p", {MEMORY: 0}, initContainers=init, overhead={"memory": "1Gi"})
    found["spec"]["containers"].append(sized("work", "2"))
    pod = read_pod(json.dumps(found))
    assert (pod.cpu, pod.memory, pod.whole_gpus, pod.request().containers) == (4500, GIB, 2, ())


@pytest.mark.parametrize(
    ("selector", "selected"),
    [(None, False), ({}, True), ({"matchLabels": {"a": "b"}}, True), (term("a", "NotIn", "b"), False)],
)
def test_a_budgets_selector(selector, selected):
    budget = read_budget(json.dumps({"metadata": {"name": "b"}, "spec": {"selector": selector}}))
    assert budget.selects({"a": "b"}) == selected
