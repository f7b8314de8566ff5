"""What the scheduler, a planner, the Ray exporter and the commands that read a cluster show."""

import json
import os
import time

import pytest

from tests.support.golden import assert_golden, canonical_json, canonical_scrape
from tests.support.node import COUNT, GIB, HOST, MEMORY, PERCENT, WHOLE, nearfit
from tests.support.ray import KINDS, condition, pod_labels, stamp, stored
from tests.support.scheduler import BOOKS, GATED, node_object, pod_group, stored_pod
from tests.support.waiting import eventually

VOLATILE = (
    r"(?<!_duration)_seconds(_total)?\b",
    r"_seconds_sum\b",
    r"^(process|python)_",
    r"^nearfit_api_requests_total",
    r"^nearfit_scheduler_plugin_duration_seconds_count",
    r'result="no_room"',
)


def gpu_node(name):
    """Two GPUs of 8 GiB, each on a NUMA node of 16 GiB."""
    gpus = [{"uuid": f"GPU-{name}{n}", "index": n, "allocatable": 8 * GIB, "numa": n} for n in range(2)]
    numa = [{"id": n, "allocatable": 16 * GIB} for n in range(2)]
    annotation = {"version": 1, "time": int(time.time()), "machine": {"gpus": gpus, "numa": numa}}
    node = node_object(name, None)
    node["metadata"]["annotations"] = {BOOKS: json.dumps(annotation)}
    node["status"]["allocatable"] |= {MEMORY: "16", PERCENT: "200", COUNT: "1000", HOST: "32"}
    return node


def put(api, found, created=1000):
    metadata = found["metadata"]
    metadata |= {"namespace": "default"} if found["kind"] != "Node" else {}
    metadata.setdefault("uid", metadata["name"])
    metadata.setdefault("creationTimestamp", stamp(created))
    api.put(f"{found['kind'].lower()}s", metadata["name"], found)
    return found


def put_gang(api, name, size, present, limits, created):
    put(api, pod_group(name, size))
    labels = {"scheduling.x-k8s.io/pod-group": name}
    for number in range(present):
        put(api, stored_pod(f"{name}-{number}", limits, labels=labels, **GATED), created)


@pytest.fixture
def api(api_server):
    """Two GPU nodes, one with a pod, and the node n without the annotation. Three units cannot start."""
    for name in "ab":
        put(api_server, gpu_node(name))
    put(api_server, stored_pod("running", {MEMORY: 6, HOST: 4}, nodeName="a"))
    put(api_server, stored_pod("pending", {MEMORY: 5, PERCENT: 50, HOST: 8}))
    put(api_server, stored_pod("huge", {MEMORY: 12}))
    put(api_server, stored_pod("gated", {MEMORY: 12}, **GATED), 1001)
    put_gang(api_server, "wide", 5, 5, {MEMORY: 8}, 1002)
    put_gang(api_server, "short", 3, 2, {MEMORY: 1}, 1003)
    return api_server


def json_of(*args, env=None, volatile=()):
    result = nearfit(*args, "-o", "json", env=os.environ | (env or {}))
    assert result.returncode == 0, result.stderr
    return canonical_json(json.loads(result.stdout), volatile)


@pytest.mark.parametrize("pod", ["running", "pending", "huge"])
def test_explain_is_unchanged(api, pod):
    assert_golden(f"explain/{pod}.json", lambda: json_of("explain", pod, env=api.env), settles=False)


def test_queue_is_unchanged(api):
    put_gang(api, "fits", 2, 2, {MEMORY: 1}, 999)
    assert_golden(
        "queue.json", lambda: json_of("queue", env=api.env, volatile=["waited_seconds"]), settles=False
    )


def test_simulate_is_unchanged(tmp_path):
    shapes = [(1, 300), (1, 1000), (0, 0), (1, 650), (2, 1000), (1, 450), (4, 1000)]
    nodes, pods = tmp_path / "nodes.csv", tmp_path / "pods.csv"
    nodes.write_text("sn,cpu_milli,memory_mib,gpu\na,16000,4096,2\nb,32000,4096,4\nc,8000,4096,2\n")
    rows = (f"p{n},{1000 + 500 * n},64,{count},{milli}\n" for n, (count, milli) in enumerate(shapes))
    pods.write_text("name,cpu_milli,memory_mib,num_gpu,gpu_milli\n" + "".join(rows))
    files = "--nodes", nodes, "--pods", pods
    assert_golden("simulate.json", lambda: json_of("simulate", *files, "--seeds=2"), settles=False)


def test_the_schedulers_replies_and_scrape_are_unchanged(api, start_scheduler):
    scheduler = start_scheduler(api.env, gang_timeout="120s").ready()
    eventually(lambda: scheduler.series("dispatcher_leader") == {(): 1})
    pods, nodes = api.objects["pods"], ["a", "b", "n"]
    replies = {
        "filter huge": scheduler.post("filter", {"Pod": pods["huge"], "NodeNames": nodes}),
        "filter": scheduler.post("filter", {"Pod": pods["pending"], "NodeNames": nodes}),
        "prioritize": scheduler.post("prioritize", {"Pod": pods["pending"], "NodeNames": ["a", "b"]}),
        "bind": scheduler.bind(pods["pending"], "a"),
        "bind huge": scheduler.bind(pods["huge"], "a"),
        "bindings": api.written("binding"),
    }
    put_gang(api, "fits", 2, 2, {MEMORY: 1}, 999)
    assert_golden("scheduler/replies.json", lambda: canonical_json(replies), settles=False)
    assert_golden("scheduler/metrics.txt", lambda: canonical_scrape(scheduler.get("/metrics"), VOLATILE))


def test_a_planners_scrape_is_unchanged(api, start_scheduler):
    planner = start_scheduler(api.env, role="planner").ready()
    assert_golden("planner/metrics.txt", lambda: canonical_scrape(planner.get("/metrics"), VOLATILE))


def test_the_ray_exporters_scrape_is_unchanged(api_server, start_ray_exporter):
    api = api_server
    api.objects |= {f"{kind.lower()}s": {} for kind in KINDS}
    running = {"jobDeploymentStatus": "Running", "startTime": stamp(1010), "rayClusterName": "train-c"}
    provisioned = {"conditions": [condition("RayClusterProvisioned", since=1042)]}
    put(api, gpu_node("a"))
    put(api, stored("RayJob", "train", running))
    put(api, stored("RayJob", "fails", running | {"rayClusterName": ""}))
    put(api, stored("RayCluster", "train-c", {}, made_by=("RayJob", "train")))
    put(api, stored("RayService", "serve", {"conditions": [condition("Ready")]}))
    labels = pod_labels("train-c")
    put(api, stored_pod("whole", {WHOLE: 1}, labels=labels, nodeName="n"))
    sliced = stored_pod("slice", {MEMORY: 2, HOST: 4}, labels=labels, nodeName="a")
    put(api, sliced | {"status": {"phase": "Running"}})
    put(api, stored_pod("waits", {MEMORY: 4}, labels=labels))
    exporter = start_ray_exporter(api.env).ready()
    eventually(lambda: len(exporter.series("kuberay_job_info", "name")) == 2)
    failed = {"jobDeploymentStatus": "Failed", "reason": "AppFailed", "endTime": stamp(1100), "failed": 1}
    put(api, stored("RayJob", "fails", failed | {"startTime": stamp(1010)}))
    put(api, stored("RayCluster", "train-c", provisioned, made_by=("RayJob", "train")))
    assert_golden("ray-exporter/metrics.txt", lambda: canonical_scrape(exporter.get("/metrics"), VOLATILE))
