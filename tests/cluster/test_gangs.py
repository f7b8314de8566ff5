"""Queues and gangs under the real kube-scheduler."""

import json
import os
import random
import time

import pytest

from nearfit.kube.client import ApiServer
from tests.support.cluster import DEPLOY, container, helm, kubectl
from tests.support.node import MEMORY, nearfit
from tests.support.scheduler import (
    GATED,
    create_all,
    gang,
    kube_scheduler,
    node_object,
    our_pod,
    planned_use,
    pod_group,
    remove_made_up,
)
from tests.support.values import machine
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(300)

LISTEN = "127.0.0.1:9481"
MADE_UP = {"nodeSelector": {"made": "up"}}
WHOLE_GPU = {MEMORY: 8}


@pytest.fixture(scope="module", autouse=True)
def stock(tmp_path_factory):
    with kube_scheduler(tmp_path_factory.mktemp("stock")):
        yield


@pytest.fixture(autouse=True)
def tidy(cluster):
    yield
    print(kubectl("get", "podgroups,pods"))
    remove_made_up()
    kubectl("delete", "podgroups", "--all")


def install_crd():
    text = helm(
        "template", DEPLOY / "chart", "--set=scheduler.podGroupCrd=true", "-s", "templates/podgroup-crd.yaml"
    )
    kubectl("apply", "-f", "-", stdin=text)
    kubectl("wait", "--for=condition=Established", "crd/podgroups.scheduling.x-k8s.io")


def make_nodes(count, gpus=2, **options):
    create_all(
        node_object(f"n{n}", machine([(8, 0)] * gpus), labels={"made": "up"}, **options) for n in range(count)
    )


def status(name):
    return json.loads(kubectl("get", f"podgroup/{name}", "-o", "json"))["status"]


def reasons(name):
    found = json.loads(kubectl("get", "events", "-o", "json", f"--field-selector=involvedObject.name={name}"))
    return {event["reason"] for event in found["items"]}


def end(*names):
    kubectl("delete", "pods", "--force", "--wait=false", *names)


def test_two_interleaved_gangs_with_room_for_one_run_in_turn_on_the_real_node(cluster, start_scheduler):
    cluster.start_node(gpu_backend="simulated", simulated_gpus="10Gi,10Gi,10Gi")
    cluster.wait_for_allocatable({MEMORY: 27})
    start_scheduler(listen=LISTEN).ready()
    first, second = gang("first", 3, {MEMORY: 5}), gang("second", 2, {MEMORY: 5}, gated=False)
    head = our_pod("second-head", {}, labels=second[0]["metadata"]["labels"])
    create_all([first[0], second[0], first[1], second[1], first[2], head])
    eventually(lambda: "PodGroupMissing" in reasons("first-0"))
    install_crd()
    create_all([pod_group("first", 3), pod_group("second", 3)])

    cluster.wait_until_running("first-0", "first-1", "first-2")

    eventually(lambda: status("first")["phase"] == "Running" and "needs 5 GiB" in status("second")["message"])
    assert len(cluster.bound()) == 3 and "its gang 'second'" in cluster.unbound_message("second-head")
    [unit] = json.loads(nearfit("queue", "-o", "json").stdout)["units"]
    assert (unit["position"], unit["name"], unit["pods"], unit["reason"]) == (
        1,
        "second",
        3,
        "WaitingForRoom",
    )
    assert "default/second (gang)" in nearfit("queue").stdout
    cluster.delete("first-0", "first-1", "first-2")
    cluster.wait_until_running("second-0", "second-1", "second-head")
    assert {"WaitingForRoom", "GangScheduled"} <= reasons("second") and not cluster.node.status()["waiting"]
    cluster.delete("--all")

    example = (DEPLOY / "examples/gang.yaml").read_text().replace("busybox:1", "lab.test/busybox:1")
    kubectl("create", "-f", "-", stdin=example)
    eventually(lambda: (status("train")["phase"], status("train")["succeeded"]) == ("Finished", 4), 40)
    kubectl("delete", "job/train")


def test_a_gang_that_is_blocked_by_a_taint_by_cpu_or_by_a_port_frees_its_gpus(cluster, start_scheduler):
    install_crd()
    make_nodes(2, cpu=4)
    kubectl("taint", "node", "n1", "mine:NoSchedule")
    scheduler = start_scheduler(listen=LISTEN, keep_room_after="0").ready()
    ported = gang("ported", 2, WHOLE_GPU, **MADE_UP)
    for found in ported:
        found["spec"]["containers"] = [container(WHOLE_GPU, ports=[{"containerPort": 1, "hostPort": 7}])]
    create_all(
        [pod_group("tainted", 3), pod_group("hungry", 2), pod_group("ported", 2, scheduleTimeoutSeconds=5)]
    )
    create_all(
        [
            *gang("tainted", 3, WHOLE_GPU, **MADE_UP),
            *gang("hungry", 2, WHOLE_GPU | {"cpu": 3}, False, **MADE_UP),
            *ported,
        ]
    )
    eventually(lambda: status("ported")["phase"] == "Scheduling")

    create_all([pod_group("fine", 2), *gang("fine", 2, WHOLE_GPU, **MADE_UP)])

    eventually(lambda: cluster.bound() == {"fine-0": "n0", "fine-1": "n0"})
    assert "GangTimedOut" in reasons("ported") and "CanNeverFit" in reasons("tainted") & reasons("hungry")
    assert "CPU for only 1 of its 2" in status("hungry")["message"]
    assert scheduler.series("dispatcher_gang_failures_total", "reason")["GangTimedOut"] >= 1
    end("fine-0", "fine-1", "hungry-0", "hungry-1", "ported-0", "ported-1")
    kubectl("taint", "node", "n1", "mine-")
    eventually(lambda: len(cluster.bound()) == 3)


def test_a_higher_priority_ends_a_whole_gang(cluster, start_scheduler):
    install_crd()
    make_nodes(3, gpus=1)
    kubectl("create", "priorityclass", "gang-high", "--value=9")
    start_scheduler(listen=LISTEN).ready()
    for high in ([our_pod("high", WHOLE_GPU, **MADE_UP)], gang("pair", 2, WHOLE_GPU, **MADE_UP)):
        kubectl("delete", "podgroups", "--all")
        create_all([pod_group("low", 3), pod_group("pair", 2), *gang("low", 3, WHOLE_GPU, **MADE_UP)])
        eventually(lambda: len(cluster.bound()) == 3)
        create_all(found | {"spec": found["spec"] | {"priorityClassName": "gang-high"}} for found in high)

        eventually(
            lambda: all("deletionTimestamp" in cluster.pods()[f"low-{n}"]["metadata"] for n in range(3))
        )
        end("low-0", "low-1", "low-2")

        eventually(lambda: sorted(cluster.bound()) == [found["metadata"]["name"] for found in high])  # noqa: B023
        remove_made_up(nodes=False)


def test_killing_any_process_loses_no_pod_and_leaves_no_partial_gang(cluster, start_scheduler):
    install_crd()
    make_nodes(30, gpus=4)
    chance = random.Random(1)
    flags = {"leader": {"listen": LISTEN}}
    flags |= {
        n: {"listen": f"127.0.0.1:949{n}", "role": "planner", "partition_nodes": "true"} for n in (1, 2)
    }
    running = {name: start_scheduler(**some) for name, some in flags.items()}
    eventually(lambda: running["leader"].series("dispatcher_planners")[()] == 2, 30)
    create_all(our_pod(f"s{n}", {MEMORY: 4}, **GATED, **MADE_UP) for n in range(8))
    eventually(lambda: len(cluster.bound()) == 8)
    assert running["leader"].series("dispatcher_dispatches_total", "planner", "result")["remote", "reserved"]

    cut_short = 0
    for number in range(8):
        name, victim = f"g{number}", "leader" if number % 4 else chance.choice([1, 2])
        running["leader"].ready()
        create_all([pod_group(name, 20), *gang(name, 20, {MEMORY: 6}, number % 2 == 0, **MADE_UP)])
        if number in (1, 2, 3):
            until_a_pod_is_bound(name)
        else:
            time.sleep(chance.uniform(0, 0.3))
        running[victim].kill()
        cut_short += 0 < sum(pod.startswith(name) for pod in cluster.bound()) < 20
        running[victim] = start_scheduler(**flags[victim])

    def sizes():
        bound = cluster.bound()
        return sorted(sum(pod.startswith(f"g{number}") for pod in bound) for number in range(8))

    eventually(lambda: sizes() == [0] * 3 + [20] * 5, 60)
    pods = cluster.pods()
    assert cut_short and len(pods) == 168 and max(planned_use(pods.values()).values()) <= 8
    assert not [name for name, found in pods.items() if "deletionTimestamp" in found["metadata"]]
    end(*cluster.bound())
    eventually(lambda: sizes() == [0] * 5 + [20] * 3, 60)


def until_a_pod_is_bound(name):
    query = {"watch": "true", "fieldSelector": "spec.nodeName!=", "timeoutSeconds": 60}
    query["labelSelector"] = f"scheduling.x-k8s.io/pod-group={name}"
    with ApiServer.required(os.environ).request(
        "watch", "GET", "/api/v1/pods", params=query, timeout=70
    ) as response:
        assert next(response.iter_lines())


def test_a_standby_dispatches_once_the_leaders_lease_has_expired(cluster, start_scheduler):
    install_crd()
    make_nodes(1)
    leader = start_scheduler(listen=LISTEN)
    eventually(lambda: leader.series("dispatcher_leader")[()])
    standby = start_scheduler().ready()
    assert not standby.series("dispatcher_leader")[()]
    leader.kill()
    create_all([our_pod("gated", WHOLE_GPU, **GATED, **MADE_UP)])
    eventually(lambda: "schedulingGates" not in cluster.pods()["gated"]["spec"])
    start_scheduler(listen=LISTEN)
    eventually(lambda: cluster.bound() and not standby.series("dispatcher_leader")[()])
