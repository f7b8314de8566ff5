"""Events, labels, evictions, logs and our own metrics, against an API server that can be made to fail."""

import json
import os
import re
import subprocess
import sys
import time
from datetime import datetime

import pytest
from prometheus_client import CollectorRegistry

from nearfit.kube import events
from nearfit.kube.client import ApiServer
from nearfit.kube.objects import ObjectRef
from nearfit.kube.pods import NodePods
from nearfit.model.names import BOOKS
from nearfit.simulation.kubelet import NotStarted
from tests.support.api_server import NODE
from tests.support.node import HOST, MEMORY, PERCENT, nearfit
from tests.support.standin import gpu, uuid
from tests.support.waiting import eventually

LABELS = {
    "nearfit.io/gpu-model": "NVIDIA-Stand-in",
    "nearfit.io/gpu-count": "2",
    "nearfit.io/gpu-memory-gib": "79",
}


@pytest.fixture
def api(rig, api_server):
    api_server.start_node = lambda **flags: rig.start(api_server.env, api_server="auto", **flags)

    def run(name, limits):
        pod = rig.kubelet.admit(name, {"main": limits})
        api_server.add_pod(pod.uid, name)
        try:
            rig.kubelet.start_containers(pod)
        except NotStarted:
            assert name.startswith("waiter")
        return pod

    api_server.run = run
    return api_server


def reasons(api, name):
    return [reason for reason, _ in api.events(name)]


def evicted(api):
    return [body["metadata"]["name"] for word, body in api.writes if word == "eviction"]


def test_a_pod_is_told_once_that_it_waits_and_once_where_it_went(rig, api):
    api.start_node()
    first = api.run("a", {MEMORY: 50, PERCENT: 25, HOST: 2})
    api.run("b", {MEMORY: 50})
    api.run("waiter", {MEMORY: 40})
    api.run("c", {MEMORY: 5})
    eventually(lambda: api.events("c"))
    rig.node.kill()
    api.start_node()

    rig.kubelet.delete(first)

    eventually(lambda: reasons(api, "waiter") == ["WaitingForGrant", "Placed"])
    assert "needs 40 GiB on one GPU; the best has 29" in api.events("waiter")[0][1]
    assert api.events("a") == [
        ("Placed", f"Allocated 50 GiB and 25% of GPU 0 ({uuid(0)}) to 'main'; 2 GiB on NUMA node 0")
    ]


def test_the_node_and_the_pods_on_a_gpu_hear_of_its_health(rig, api):
    api.start_node(quiet_period="1s")
    api.run("on-it", {MEMORY: 50})
    api.run("elsewhere", {MEMORY: 50})
    rig.standin.also("xid gpu=0 code=48")
    eventually(lambda: reasons(api, "on-it") == ["Placed", "GpuUnhealthy", "GpuHealthy"])
    assert api.events(NODE)[0] == ("GpuUnhealthy", f"GPU 0 ({uuid(0)}) is unhealthy: it raised Xid 48")
    assert reasons(api, "elsewhere") == ["Placed"]


def test_events_wait_out_a_failing_server_and_are_dropped_if_forbidden(rig, api):
    node = api.start_node()
    api.statuses = {"events": 503}
    api.run("late", {MEMORY: 1})
    eventually(lambda: node.series("api_requests_total", "request", "code")["create events", "503"] > 1)
    api.statuses = {}
    eventually(lambda: reasons(api, "late") == ["Placed"])
    api.statuses = {"events": 403}
    for name in "xy":
        api.run(name, {MEMORY: 1})
    eventually(lambda: node.series("events_dropped_total") == {(): 2})
    assert node.log.read_text().count("allow nearfit to create events") == 1


def test_without_retries_an_event_that_fails_holds_up_no_other(api_server, tasks):
    registry, about = CollectorRegistry(), ObjectRef.node(NODE)
    recorder = events.EventRecorder(ApiServer(api_server.kubeconfig), registry, retries=False)
    recorder.start(tasks)
    api_server.statuses = {"events": 503}
    recorder.record(about, events.Event("Lost", ""))
    eventually(lambda: registry.get_sample_value("nearfit_events_dropped_total") == 1)
    api_server.statuses = {}
    recorder.record(about, events.Event("Posted", ""))
    eventually(lambda: reasons(api_server, NODE) == ["Posted"])


def test_the_queue_of_events_is_bounded(api_server):
    registry = CollectorRegistry()
    recorder = events.EventRecorder(ApiServer(api_server.kubeconfig), registry)
    for _ in range(events.MOST_QUEUED + 3):
        recorder.record(ObjectRef.node(NODE), events.Event("Reason", "message"))
    assert registry.get_sample_value("nearfit_events_dropped_total") == 3


def test_labels_are_written_only_when_they_differ_and_outlast_a_missing_driver(rig, api):
    api.label({"team": "x"})
    api.start_node()
    eventually(lambda: api.labels == LABELS | {"team": "x"})
    rig.node.kill()
    rig.standin.also("fail call=* code=9")
    api.start_node()
    rig.standin.also()
    eventually(lambda: rig.kubelet.healthy(MEMORY))
    assert sum("labels" in body["metadata"] for body in api.written(NODE)) == 1

    api.label({})
    eventually(lambda: api.labels == LABELS)
    rig.node.kill()
    api.start_node(gpu_backend="none")
    eventually(lambda: api.labels == {})


def test_a_gpu_that_is_lost_at_start_still_counts(rig, api):
    rig.standin.describe(gpu(0), gpu(1), "lost gpu=1")
    api.start_node()
    eventually(lambda: api.labels == LABELS)


def test_without_the_right_to_label_it_warns_and_serves(rig, api):
    api.statuses = {NODE: 403}
    node = api.start_node()
    eventually(lambda: any("allow nearfit to patch nodes" in text for text in node.status()["warnings"]))
    api.run("a", {MEMORY: 1})
    api.statuses = {}
    eventually(lambda: api.labels == LABELS and not node.status()["warnings"])


def test_opted_out_it_writes_no_label_and_evicts_nobody(api):
    node = api.start_node(node_labels="false", publish_books="false", node_status="false")
    api.run("waiter", {MEMORY: 100})
    eventually(lambda: reasons(api, "waiter") == ["WaitingForGrant"])
    node.reconciles(2)
    assert {word for word, _ in api.writes} == {"events"}


def test_only_a_pod_that_waited_past_the_timeout_is_evicted(rig, api):
    node = api.start_node(placement_timeout="3s")
    first = api.run("a", {MEMORY: 50})
    api.run("b", {MEMORY: 50})
    lucky = api.run("waiter-in-luck", {MEMORY: 40})
    rig.kubelet.delete(first)
    rig.kubelet.start_containers(lucky)
    began = time.monotonic()
    late = api.run("waiter", {MEMORY: 50})

    eventually(lambda: reasons(api, "waiter") == ["WaitingForGrant", "PlacementTimeout"])
    assert time.monotonic() - began > 3
    assert evicted(api) == ["waiter"]
    assert next(b for w, b in api.writes if w == "eviction")["deleteOptions"] == {
        "preconditions": {"uid": late.uid}
    }
    assert node.series("placement_evictions_total") == {(): 1}


def test_while_the_api_server_is_away_it_is_not_ready_and_no_clock_runs(rig, api):
    node = api.start_node(placement_timeout="3s")
    steady = api.run("a", {MEMORY: 10})
    api.run("waiter", {MEMORY: 100})
    api.fail(503)
    eventually(lambda: "HTTP 503" in node.probe("/readyz"))
    rig.kubelet.start_containers(steady)
    node.reconciles(4)
    assert not any("eviction" in word for word, _ in api.writes)

    api.fail(None)
    began = time.monotonic()
    eventually(lambda: evicted(api) == ["waiter"])
    assert time.monotonic() - began > 3 and node.is_ready()


def test_unlabel_takes_only_our_labels(api_server):
    api_server.label(LABELS | {"nearfit.io/enabled": "true"}, {BOOKS: "{}", "a": "b"})
    result = nearfit("unlabel", env=api_server.env)
    assert (result.stdout, api_server.labels) == ("Nodes unlabelled: 1\n", {"nearfit.io/enabled": "true"})
    assert api_server.annotations == {"a": "b"}
    api_server.fail(403)
    assert nearfit("unlabel", env=api_server.env).stderr == "nearfit: HTTP 403; allow nearfit to list nodes\n"


def test_each_json_line_is_one_record_with_its_fields(rig):
    node = rig.start(log_format="json")
    pod = rig.kubelet.admit("a", {'x"\n\x1b[2J': {MEMORY: 10}})
    rig.kubelet.start_containers(pod)

    records = [json.loads(line) for line in node.log.read_text().splitlines()]

    [placed] = [record for record in records if record.get("event") == "Placed"]
    assert (placed["level"], placed["pod"], placed["pod_uid"]) == ("info", "default/a", pod.uid)
    assert abs(datetime.fromisoformat(placed["time"]).timestamp() - time.time()) < 60
    assert MEMORY in {record.get("resource") for record in records}


def test_the_log_names_a_pod_by_namespace_and_name_even_after_it_has_gone(rig):
    node = rig.start()
    pod = rig.run("trainer", {MEMORY: 10, HOST: 1})
    rig.kubelet.delete(pod)

    eventually(lambda: "released the allocation of pod default/trainer" in node.log.read_text())
    assert "pod default/trainer is allocated 10 GiB" in node.log.read_text()
    assert pod.uid not in node.log.read_text()


def test_a_tenants_text_that_looks_like_a_pods_uid_is_logged_as_it_is(rig):
    node = rig.start()
    first = rig.run("first", {MEMORY: 1})
    rig.kubelet.start_containers(rig.kubelet.admit("second", {f"pod {first.uid}": {MEMORY: 1}}))
    assert re.search(rf"pod default/second is allocated .* to 'pod {first.uid}'", node.log.read_text())


def test_a_failed_start_is_json_too(rig):
    node = rig.launch(log_format="json", placement_timeout="1m")
    assert node.child.wait(60) == 1
    record = json.loads(node.log.read_text())
    assert record["level"] == "critical" and "--placement-timeout needs the API server" in record["message"]


def test_calls_are_counted_by_status_and_timed(rig):
    node = rig.start()
    rig.run("a", {MEMORY: 10})
    with pytest.raises(NotStarted):
        rig.run("b", {MEMORY: 100})

    calls = node.series("kubelet_calls_total", "resource", "method", "code")
    assert {key[1:]: count for key, count in calls.items() if key[0] == MEMORY} == {
        ("GetDevicePluginOptions", "OK"): 1,
        ("Allocate", "OK"): 2,
        ("PreStartContainer", "OK"): 1,
        ("PreStartContainer", "RESOURCE_EXHAUSTED"): 1,
    }
    buckets = node.series("kubelet_call_duration_seconds_bucket", "resource", "method", "le")
    assert [buckets[MEMORY, "PreStartContainer", bound] for bound in ("0.0001", "30", "+Inf")] == [0, 2, 2]
    assert node.series("kubelet_registrations_total", "resource")[MEMORY] == 1
    writes = node.series("checkpoint_writes_total", "result")
    assert writes == {"ok": node.series("checkpoint_write_duration_seconds_count")[()], "error": 0}
    assert node.series("nvml_starts_total") == {(): 1}


def test_a_log_that_nobody_reads_holds_up_no_pod(rig):
    rig.prepare({})
    flags = (f"--{key}={value}" for key, value in (rig.flags | {"metrics-address": "127.0.0.1:0"}).items())
    command = [sys.executable, "-m", "nearfit", "node", *flags]
    with subprocess.Popen(
        command, env=os.environ | rig.standin.env, stderr=subprocess.PIPE, pipesize=4096
    ) as node:
        try:
            eventually(lambda: rig.kubelet.healthy(MEMORY))
            for number in range(60):
                rig.run(f"pod-{number}", {MEMORY: 1})
        finally:
            node.terminate()
        assert node.wait(20) == 0
        assert 0 < len(node.stderr.readlines()) < 60


def test_a_pod_is_not_placed_while_it_is_being_evicted_and_is_if_that_fails(rig, api):
    node = api.start_node(placement_timeout="1s")
    first = api.run("a", {MEMORY: 50})
    api.run("b", {MEMORY: 50})
    api.statuses = {"eviction": 429}
    api.answering.clear()
    waiter = api.run("waiter", {MEMORY: 50})
    eventually(lambda: "eviction" in api.held)

    rig.kubelet.delete(first)

    with pytest.raises(NotStarted):
        rig.kubelet.start_containers(waiter)
    api.answering.set()
    eventually(lambda: {allocation["pod"] for allocation in node.status()["grants"]} == {"b", "waiter"})


def test_a_watch_that_keeps_failing_is_tried_ever_more_slowly(api_server, tasks):
    registry = CollectorRegistry()
    pods = NodePods.find(api_server.env, registry)
    pods.start(tasks)
    eventually(lambda: pods.is_current)
    began = time.monotonic()
    while time.monotonic() - began < 3:
        for watch in list(api_server.watches["pods"]):
            watch.put({"type": "ERROR", "object": {"code": 500, "metadata": {}}})
        time.sleep(0.01)
    assert (
        2
        <= registry.get_sample_value("nearfit_api_requests_total", {"request": "list pods", "code": "200"})
        <= 6
    )
