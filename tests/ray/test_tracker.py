"""The charges of each Ray object, with a fake clock."""

import json
import re
from functools import partial
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry
from pytest import approx

from nearfit.model.request import ContainerRequest
from nearfit.ray import series
from nearfit.ray.objects import Name, read_object
from nearfit.ray.records import RESULTS
from nearfit.ray.resources import read_node, read_pod
from nearfit.ray.tracker import MOST_IDLE_NAMESPACES, UsageTracker
from nearfit.runtime.http import Request
from nearfit.runtime.scrapes import ScrapeCache
from tests.support.node import COUNT, GIB, HOST, MEMORY, PERCENT, WHOLE, samples
from tests.support.ray import condition, pod_labels, stamp, stored
from tests.support.scheduler import node_object, stored_pod
from tests.support.scheduling import in_pool
from tests.support.values import ask, filled, machine, request

DURATION = "kuberay_job_execution_duration_seconds"
SECONDS, WAIT = "ray_gpu_assigned_seconds_total", "ray_gpu_wait_seconds_total"


class Scene:
    def __init__(self, now=1000):
        self.now, self.tracker = now, UsageTracker(now)
        allocatable = {MEMORY: "160", PERCENT: "200"}
        self.node(
            {
                "metadata": {"name": "n", "labels": {"nvidia.com/gpu.memory": "40960"}},
                "status": {"allocatable": allocatable},
            }
        )

    def node(self, found):
        self.tracker.nodes["n"] = read_node(json.dumps(found))

    def put(self, kind, name, status=None, after_sync=True, **fields):
        found = read_object(kind, json.dumps(stored(kind, name, status, **fields)))
        self.tracker.set_object(found, self.now, after_sync=after_sync)

    def delete(self, kind, name, namespace="default"):
        del self.tracker.records[Name(namespace, kind, name)]

    def pod(self, name, cluster, limits, created=None, bound=0, phase="Running", ran=None, **metadata):
        """`bound` is the seconds from the pod's creation to its binding, or None if it is unbound."""
        created = self.now if created is None else created
        found = stored_pod(
            name, limits, labels=pod_labels(cluster), **{} if bound is None else {"nodeName": "n"}
        )
        found["metadata"] |= {"creationTimestamp": stamp(created), **metadata}
        found["status"] = {
            "phase": phase,
            "conditions": [condition("PodScheduled", bound is not None, created + (bound or 0))],
        }
        run = {"running": {"startedAt": stamp(ran)}} if ran else {}
        found["status"]["containerStatuses"] = [{"name": "main", "state": run}]
        self.tracker.set_pod(read_pod(json.dumps(found)))

    def wait(self, seconds):
        self.now += seconds
        self.tracker.count(self.now)

    def __call__(self, name, *keys):
        self.wait(0)
        cache = ScrapeCache(CollectorRegistry(), partial(series.collect, with_kuberay=True))
        scrape = b"".join(cache.respond(Request(), self.tracker.snapshot(), ()).body)
        return samples(scrape.decode(), name, *keys or ["name"])


@pytest.fixture
def scene():
    return Scene()


def running(since=1000, state="Running", **more):
    return {"jobDeploymentStatus": state, "startTime": stamp(since), **more}


def test_a_job_holds_what_its_clusters_pods_do(scene):
    scene.put("RayJob", "job")
    scene.put("RayCluster", "c", made_by=("RayJob", "job"))
    for name, limits in {
        "a": {MEMORY: 20, HOST: 8},
        "b": {MEMORY: 20, PERCENT: 100, COUNT: 2},
        "w": {WHOLE: 1},
        "head": {},
    }.items():
        scene.pod(name, "c", limits)
    scene.wait(100)
    assert scene("ray_gpu_assigned") == {"job": 2.25, "c": 2.25}
    assert scene("ray_gpu_memory_assigned_bytes")["job"] == 80 * GIB
    assert scene("ray_numa_memory_assigned_bytes")["job"] == 8 * GIB
    assert scene(SECONDS) == {"job": 225, "c": 225}
    assert scene("ray_namespace_gpu_assigned_seconds_total", "namespace") == {"default": 225}


def test_in_one_pool_a_percent_alone_waits_for_its_allocation_and_a_whole_gpu_has_its_memory(scene):
    on = in_pool(machine([(40, 0), (80, 0)]))
    scene.node(node_object("n", on))
    for name, cluster, limits in (("pod-0", "alone", {PERCENT: 25}), ("w", "whole", {WHOLE: 1})):
        scene.put("RayCluster", cluster)
        scene.pod(name, cluster, limits, phase="Pending")
    assert scene("ray_pods_waiting") == {"alone": 1, "whole": 0}
    scene.node(node_object("n", filled(on, request(ContainerRequest("main", 1, percent=25), uuids="GPU-1"))))
    assert scene("ray_gpu_assigned") == {"alone": 0.25, "whole": 1}
    assert scene("ray_gpu_memory_assigned_bytes") == {"alone": 20 * GIB, "whole": 60 * GIB}


def test_without_the_annotation_a_gpus_size_does_not_shrink_by_what_a_percent_alone_takes(scene):
    labels, allocatable = {MEMORY: "80"}, {MEMORY: "40", PERCENT: "100"}
    scene.node({"metadata": {"name": "n", "labels": labels}, "status": {"allocatable": allocatable}})
    for name, limits in (("alone", {PERCENT: 50}), ("sized", {MEMORY: 20})):
        scene.put("RayCluster", name)
        scene.pod(name, name, limits)
    assert scene("ray_gpu_assigned") == {"alone": 0.5, "sized": 0.25}
    assert scene("ray_gpu_memory_assigned_bytes") == {"alone": 40 * GIB, "sized": 20 * GIB}


def test_waits_overlap_and_include_the_time_on_the_node(scene):
    scene.put("RayCluster", "c")
    scene.node(node_object("n", machine([(40, 0), (80, 0)])))
    for name in ("pod-0", "pod-1"):
        scene.pod(name, "c", {MEMORY: 10}, bound=None, phase="Pending")
    scene.pod("head", "c", {}, bound=None)
    scene.wait(30)
    assert (scene("ray_pods_waiting"), scene(WAIT)) == ({"c": 2}, {"c": 30})
    del scene.tracker.pods["pod-1"]
    scene.pod("pod-0", "c", {MEMORY: 10}, created=1000, bound=30, phase="Pending")
    scene.wait(20)
    scene.node(node_object("n", filled(machine([(40, 0), (80, 0)]), request(ask(10)))))
    scene.wait(40)
    assert (scene(WAIT), scene(SECONDS)) == ({"c": 50}, {"c": 10})
    assert scene("ray_namespace_gpu_wait_seconds_total", "namespace") == {"default": 50}


def test_after_a_restart_an_objects_counters_are_rebuilt_and_the_totals_start_at_0():
    scene = Scene(now=2000)
    scene.put("RayCluster", "c", after_sync=False)
    scene.put("RayJob", "over", running(state="Complete", endTime=stamp(1382)), after_sync=False)
    scene.pod("a", "c", {WHOLE: 2}, created=1000, bound=100)
    scene.wait(10)
    assert (scene(SECONDS), scene(WAIT), scene(DURATION)) == ({"c": 1820}, {"c": 100}, {"over": 382})
    assert scene("ray_namespace_gpu_assigned_seconds_total", "namespace") == {"default": 20}
    assert scene("ray_namespace_gpu_wait_seconds_total", "namespace") == {"default": 0}
    assert not any(scene("ray_namespace_jobs_total", "status", "reason").values())


def test_a_restart_recovers_the_wait_on_the_node_and_each_borrowers_start():
    scene, borrowing = Scene(now=2000), {"spec": {"clusterSelector": {"ray.io/cluster": "c"}}}
    scene.node(node_object("n", filled(machine([(40, 0)]), request(ask(20)))))
    scene.put("RayJob", "owner", running(state="Complete"), after_sync=False)
    scene.put("RayCluster", "c", made_by=("RayJob", "owner"))
    scene.put("RayJob", "first", running(1500), **borrowing)
    scene.put("RayJob", "second", running(1900), **borrowing)
    scene.pod("pod-0", "c", {MEMORY: 20}, created=1000, ran=1400)
    assert scene(SECONDS) == {"c": 300, "owner": 50, "first": 225, "second": 25} and scene(WAIT)["c"] == 400


def test_borrowers_share_a_cluster_for_as_long_as_they_run(scene):
    borrowing = {"spec": {"clusterSelector": {"ray.io/cluster": "c"}}}
    scene.put("RayCluster", "c")
    scene.pod("a", "c", {WHOLE: 2})
    scene.wait(10)
    scene.put("RayJob", "first", running(1010), **borrowing)
    scene.wait(10)
    scene.put("RayJob", "second", running(1020, rayClusterName="c"), **borrowing)
    scene.wait(10)
    assert scene("ray_pod_share_ratio") == {"c": 1, "first": 0.5, "second": 0.5}
    scene.put("RayJob", "first", running(1010, "Complete", rayClusterName="c"), **borrowing)
    scene.wait(10)
    assert scene(SECONDS) == {"c": 80, "first": 30, "second": 30}


def test_a_service_in_mid_upgrade_pays_for_both_clusters(scene):
    status = {
        "pendingServiceStatus": {"rayClusterName": "new"},
        "conditions": [condition("UpgradeInProgress")],
    }
    scene.put("RayService", "serve", status)
    scene.put("RayCluster", "old", made_by=("RayService", "serve"))
    scene.put("RayCluster", "new")
    scene.pod("a", "old", {WHOLE: 1})
    scene.pod("b", "new", {WHOLE: 2})
    assert scene("ray_gpu_assigned") == {"serve": 3, "old": 1, "new": 2}
    assert scene("kuberay_service_condition_upgrade_in_progress", "condition") == {"true": 1}
    assert scene("kuberay_service_condition_ready", "condition") == {"false": 1}
    assert scene("kuberay_cluster_info", "name", "owner_kind") == {
        ("old", "RayService"): 1,
        ("new", "None"): 1,
    }


def test_ending_pods_are_charged_to_their_job_and_not_to_its_namesake(scene):
    owned = {
        "made_by": ("RayJob", "job"),
        "ownerReferences": [{"kind": "RayJob", "name": "job", "uid": "uid-job"}],
    }
    scene.put("RayJob", "job")
    scene.put("RayCluster", "c", **owned)
    scene.pod("a", "c", {WHOLE: 1}, ownerReferences=[{"kind": "RayCluster", "name": "c", "uid": "uid-c"}])
    scene.wait(10)
    scene.delete("RayCluster", "c")
    scene.wait(5)
    assert scene(SECONDS) == {"job": 15}
    scene.put("RayJob", "job", uid="again")
    scene.put("RayCluster", "c", uid="too", made_by=("RayJob", "job"))
    scene.wait(5)
    assert scene(SECONDS) == {"job": 0, "c": 0}
    assert scene("ray_namespace_gpu_assigned_seconds_total", "namespace") == {"default": 20}


def test_a_submission_failure_counts_once_as_failed_and_keeps_its_duration(scene):
    """As in kuberay#2314."""
    scene.put("RayJob", "job", running())
    failed = running(
        state="Failed", jobStatus="RUNNING", reason="SubmissionFailed", endTime=stamp(1382), failed=1
    )
    for _ in range(3):
        scene.wait(500)
        scene.put("RayJob", "job", failed)
    assert scene(DURATION, "job_deployment_status", "retry_count") == {("Failed", "0"): 382}
    assert scene("ray_job_result", "status", "reason") == {("Failed", "SubmissionFailed"): 1}
    counted = scene("ray_namespace_jobs_total", "status", "reason")
    assert {key: count for key, count in counted.items() if count} == {("Failed", "SubmissionFailed"): 1}


def test_series_leave_with_their_objects_and_the_totals_stay_bounded(scene):
    """As in kuberay#3820."""
    for number in range(MOST_IDLE_NAMESPACES + 200):
        namespace = "default" if number % 10 == 0 else f"team-{number}"
        scene.put(
            "RayJob",
            "job",
            running(state="Failed", reason=f"odd-{number}"),
            uid=str(number),
            namespace=namespace,
        )
        scene.delete("RayJob", "job", namespace)
        scene.now += 1
    assert scene(DURATION) == scene("kuberay_job_info") == scene("ray_info") == {}
    counted = scene("ray_namespace_jobs_total", "namespace", "status", "reason")
    assert (
        len(counted) == (len(RESULTS) + 1) * MOST_IDLE_NAMESPACES
        and counted["default", "Failed", "Other"] == 120
    )


def test_each_attempt_has_its_own_duration(scene):
    for failures, took in ((1, 30), (2, 50)):
        began = scene.now
        scene.put("RayJob", "job", running(began, failed=failures - 1))
        scene.wait(took)
        for _ in range(2):
            scene.put("RayJob", "job", running(began, "Retrying", failed=failures))
            scene.wait(7)
    scene.put("RayJob", "job", running(2000, "Complete", failed=2, endTime=stamp(2070)))
    attempts = {("Retrying", "0"): 30, ("Retrying", "1"): 50, ("Complete", "2"): 70}
    assert scene(DURATION, "job_deployment_status", "retry_count") == approx(attempts)


ODD = [
    [],
    "text",
    7,
    {"x": []},
    [None, 1, {"type": []}],
    "0001-01-01T00:00:00Z",
    "9999-12-31T23:59:59-23:59",
    -1,
    True,
    None,
]
FIELDS = (
    "conditions",
    "jobDeploymentStatus",
    "startTime",
    "endTime",
    "failed",
    "reason",
    "rayClusterName",
    "activeServiceStatus",
)


@pytest.mark.parametrize("kind", ["RayCluster", "RayJob", "RayService"])
def test_a_malformed_status_or_spec_costs_only_its_own_series(kind, scene):
    good = running(state="Complete", endTime=stamp(1005))
    scene.put("RayJob", "good", good)
    statuses = [*ODD, *(good | {field: odd} for field in FIELDS for odd in ODD)]
    for number, status in enumerate(statuses):
        scene.put(
            kind, f"odd-{number}", status, after_sync=False, spec={"clusterSelector": ODD[number % len(ODD)]}
        )
    assert len(scene("ray_info")) == len(statuses) + 1
    assert scene(DURATION)["good"] == 5 and min(scene(DURATION).values()) >= 0


def test_a_snapshot_keeps_its_figures_while_the_tracker_changes(scene):
    scene.put("RayJob", "job", running())
    scene.put("RayCluster", "c", made_by=("RayJob", "job"))
    scene.pod("a", "c", {WHOLE: 1})
    scene.wait(10)
    snapshot = scene.tracker.snapshot()
    before = list(series.collect(snapshot, with_kuberay=True))

    scene.put("RayJob", "job", running(state="Complete", endTime=stamp(1010)))
    scene.wait(10)

    assert list(series.collect(snapshot, with_kuberay=True)) == before
    assert scene(SECONDS) == {"job": 20, "c": 20}


def test_users_text_stays_text(scene):
    text = 'a"} 1\n\\'
    scene.put("RayJob", "job", {"jobDeploymentStatus": text})
    assert scene("kuberay_job_deployment_status", "deployment_status") == {text: 1}


def test_the_manual_lists_every_metric():
    manual = (Path(__file__).parents[2] / "docs/ray.md").read_text()
    assert set(re.findall(r"^\| `((?:nearfit_ray|kuberay)_\w+)` \|", manual, re.MULTILINE)) == set(
        series.HELP
    )
