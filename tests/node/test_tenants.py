"""What a pod's author can write may cost that author's pods, and no others."""

import json
import tracemalloc

import pytest
from prometheus_client import CollectorRegistry

from nearfit.kube import client
from nearfit.kube.nesting import read_any_depth
from nearfit.kube.pods import NodePods
from nearfit.model.allocation import SLICES
from nearfit.model.request import MOST_ANNOTATIONS
from nearfit.model.units import MIB
from nearfit.node.frontends.deviceplugin.slices import Refused
from nearfit.scheduler.api_objects import read_pod
from tests.support.node import MEMORY
from tests.support.scheduler import stored_pod
from tests.support.standin import uuid
from tests.support.waiting import eventually

MIRROR = "kubernetes.io/config.mirror"
STATIC_UID = "5f" * 16


def pod_object(uid, name, containers=("main",), init=(), phase="Pending", **metadata):
    spec = {"containers": [{"name": n} for n in containers], "initContainers": [{"name": n} for n in init]}
    metadata = {"uid": uid, "name": name, "namespace": "default"} | metadata
    return {"metadata": metadata, "spec": spec, "status": {"phase": phase}}


@pytest.fixture
def follow(api_server, desk, tasks):
    def follow(labels=(), registry=None):
        pods = NodePods.find(api_server.env, registry, desk.host.root / "log", labels)
        pods.start(tasks)
        eventually(lambda: pods.is_current)
        return pods

    return follow


def deliver(api_server, pods, key, found):
    """Returns once the watch has passed it on."""
    api_server.put("pods", key, found)
    marker = f"marker-{api_server.version}"
    api_server.put("pods", marker, pod_object(marker, marker))
    eventually(lambda: pods.get(marker))


@pytest.mark.parametrize("name", ["b", "a"])
def test_a_pod_that_claims_to_mirror_another_changes_nothing_about_it(desk, api_server, follow, name):
    desk.start(api=(pods := follow()))
    pod = desk.kubelet.admit("a", {"one": {MEMORY: 70}, "two": {MEMORY: 70}})
    on_one_gpu = {"nearfit.io/gpu-uuid": uuid(0)}
    deliver(api_server, pods, "a", pod_object(pod.uid, "a", ("one", "two"), annotations=on_one_gpu))
    forged = pod_object("b-uid", name, ["two"], ["one"], annotations=on_one_gpu | {MIRROR: pod.uid})

    for found in (forged, None):
        deliver(api_server, pods, "forged", found)
        with pytest.raises(Refused, match="70 GiB"):
            desk.kubelet.start_containers(pod)
        assert (pods.get(pod.uid).api_uid, desk.state.of(SLICES)) == (pod.uid, {})


def test_a_forged_mirror_does_not_stand_in_for_a_pod_that_is_not_seen_yet(desk, api_server, follow):
    pods = follow()
    desk.host.add_pod("0-0", "a", None)
    deliver(api_server, pods, "a", pod_object("other", "a", annotations={MIRROR: "0-0"}))
    assert pods.get("0-0") is None


def test_a_static_pod_is_known_only_by_the_mirror_of_its_own_name(desk, api_server, follow):
    pods, claim = follow(), {MIRROR: STATIC_UID}
    desk.host.add_pod(STATIC_UID, "static", None)
    deliver(api_server, pods, "forged", pod_object("1-1", "static", namespace="tenant", annotations=claim))
    assert pods.get(STATIC_UID) is None

    deliver(api_server, pods, "static", pod_object("2-2", "static", annotations=claim))
    assert pods.get(STATIC_UID).api_uid == "2-2"
    deliver(api_server, pods, "forged", None)
    assert pods.get(STATIC_UID).api_uid == "2-2"


def test_the_scheduler_takes_no_pod_for_the_mirror_of_an_ordinary_one():
    def seen_as(claimed):
        found = stored_pod("p", {MEMORY: 1})
        found["metadata"] |= {
            "uid": "1-1",
            "annotations": {MIRROR: claimed},
            "ownerReferences": [{"kind": "Node", "name": "n", "uid": "n", "controller": True}],
        }
        return read_pod(json.dumps(found)).uid

    assert [seen_as(claimed) for claimed in ("2-2", STATIC_UID)] == ["1-1", STATIC_UID]


def test_too_many_annotations_stop_only_their_own_pod(desk, api_server, follow):
    desk.start(api=(pods := follow()))
    greedy, modest = (desk.kubelet.admit(name, {"main": {MEMORY: 1}}) for name in ("greedy", "modest"))
    for pod, count in ((greedy, 10_000), (modest, MOST_ANNOTATIONS)):
        annotations = {f"nearfit.io/x{number}": "" for number in range(count)}
        deliver(api_server, pods, pod.name, pod_object(pod.uid, pod.name, annotations=annotations))

    with pytest.raises(Refused, match=f"more than {MOST_ANNOTATIONS} annotations"):
        desk.kubelet.start_containers(greedy)
    desk.kubelet.start_containers(modest)
    assert list(desk.state.of(SLICES)) == [modest.uid]


def test_finished_pods_and_unused_labels_take_little_memory(api_server, follow):
    follow()
    labels = {f"label-{number}": "x" * 63 for number in range(1000)} | {"team": "a"}
    bulk = {"labels": labels, "annotations": {"nearfit.io/note": "x" * 250_000}}
    for name in map(str, range(40)):
        api_server.objects["pods"][name] = pod_object(name, name, phase="Failed", **bulk)

    tracemalloc.start()
    try:
        pods = follow(["team"])
        eventually(lambda: tracemalloc.get_traced_memory()[0] < 2 * MIB)
    finally:
        tracemalloc.stop()
    assert (pods.get("7").finished, pods.get("7").labels) == (True, {"team": "a"})


def test_large_pods_are_listed_in_smaller_pages(api_server, follow, monkeypatch):
    monkeypatch.setattr(client, "_LARGEST_PAGE", MIB)
    for name in map(str, range(12)):
        api_server.put("pods", name, pod_object(name, name, annotations={"note": "x" * 200_000}))

    pods = follow(registry=(registry := CollectorRegistry()))

    assert all(pods.get(str(number)) for number in range(12))
    # Pages of 500, 100 and 20 are given up, and three of 4 are read.
    assert (
        registry.get_sample_value("nearfit_api_requests_total", {"request": "list pods", "code": "200"}) == 6
    )


def test_deep_values_are_dropped_and_brackets_in_strings_are_not_counted():
    deep = b'{"f:a":' * 9000 + b"{}" + b"}" * 9000
    text = json.dumps('{[\\"' * 100).encode()

    found = read_any_depth(json.loads, b'{"before":%b,"deep":%b,"after":[{"x":%b}]}' % (text, deep, text))

    assert found["before"] == found["after"][0]["x"] == json.loads(text)
    assert "null" in json.dumps(found["deep"])
