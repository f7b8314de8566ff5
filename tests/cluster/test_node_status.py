"""Cordons and the node's status on the real kubelet, with the chart's RBAC and admission policy."""

import json
import os
import signal
from pathlib import Path

import pytest
import yaml
from lightkube import KubeConfig
from lightkube.config.client_adapter import Client, ConnectionParams

from nearfit.kube.client import NODES, STRATEGIC_PATCH
from nearfit.model.names import BOOKS, CORDONED_GPUS, GPUS_HEALTHY
from tests.support.cluster import DEPLOY, container, helm, kubectl, pod
from tests.support.node import MEMORY, WHOLE, nearfit
from tests.support.standin import gpu, uuid
from tests.support.waiting import eventually

OUR_CONDITION = {"status": {"conditions": [{"type": GPUS_HEALTHY, "status": "True"}]}}


@pytest.fixture
def ours(cluster, tmp_path):
    """A kubeconfig for the node plugin's service account, bound to the lab's node. It has a neighbour."""
    only = [f"--show-only=templates/{name}.yaml" for name in ("rbac", "node-policy")]
    objects = helm("template", "nearfit", DEPLOY / "chart", "--kube-version=1.34.0", *only)
    objects += "---\n{apiVersion: v1, kind: Node, metadata: {name: other}}\n"
    kubectl("create", "-f", "-", stdin=objects)
    token = kubectl("create", "token", "nearfit", "--bound-object-kind=Node", "--bound-object-name=lab")
    config, path = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text()), tmp_path / "kubeconfig"
    config["users"][0]["user"] = {"token": token.strip()}
    path.write_text(json.dumps(config))
    eventually(lambda: "only the node that it runs on" in patch_status(path, OUR_CONDITION, "other"))
    yield path
    kubectl("delete", "-f", "-", stdin=objects)


def patch_status(kubeconfig, body, node="lab"):
    """What the API server says against it. Nothing is stored."""
    context = KubeConfig.from_file(kubeconfig).get()
    with Client(context, ConnectionParams()) as client:
        path, headers = f"{NODES}/{node}/status?dryRun=All", {"Content-Type": STRATEGIC_PATCH}
        response = client.patch(path, json=body, headers=headers)
    return "" if response.is_success else response.json()["message"]


def status():
    return json.loads(kubectl("get", "node/lab", "-o", "json"))["status"]


def conditions():
    return {found["type"]: found["status"] for found in status()["conditions"]}


def test_the_policy_allows_only_our_condition_and_lower_counts(ours):
    counts = {WHOLE: "8", MEMORY: "1k", "example.com/other": "8"}
    kubectl("patch", "node/lab", "--subresource=status", "-p", json.dumps({"status": {"capacity": counts}}))
    eventually(lambda: status()["allocatable"][MEMORY] == "1k")

    def allocatable(resource, count):
        return patch_status(ours, {"status": {"allocatable": {resource: count}}})

    assert patch_status(ours, OUR_CONDITION) == allocatable(WHOLE, "7") == allocatable(MEMORY, "999") == ""
    for change in (
        (WHOLE, "10"),
        (WHOLE, None),
        ("nearfit.io/new", "0"),
        ("pods", "1"),
        ("example.com/other", "7"),
    ):
        assert "may only lower" in allocatable(*change)
    for fields in (
        {"conditions": [{"type": "Ready", "status": "False"}]},
        {"conditions": [{"type": "Ready", "$patch": "delete"}]},
        {"conditions": [{"type": "New", "status": "True"}]},
        {"capacity": {WHOLE: "7"}},
        {"addresses": None},
        {"volumesInUse": ["a"]},
    ):
        assert "only its own condition" in patch_status(ours, {"status": fields})
    for metadata in (
        {"labels": {"role": "admin"}},
        {"labels": {"nearfit.io/gpu-count": "9"}},
        {"annotations": {CORDONED_GPUS: "0"}},
        {"annotations": {BOOKS: "{}"}},
        {"finalizers": ["example.com/keep"]},
    ):
        assert "nearfit may change" in patch_status(ours, {"metadata": metadata})
    policy = json.loads(kubectl("get", "validatingadmissionpolicy/nearfit-node-writes", "-o", "json"))
    assert policy["status"]["typeChecking"] == {}


def test_a_cordon_takes_the_room_at_once_and_harms_no_pod(cluster, ours):
    cluster.standin.describe(gpu(0), gpu(1), gpu(2), gpu(3))
    node = cluster.start_node({"KUBECONFIG": str(ours)}, whole_gpus="2,3")
    cluster.wait_for_allocatable({MEMORY: 158, WHOLE: 2})

    def status_writes():
        return node.series("api_requests_total", "request", "code")["patch nodes/status", "200"]

    eventually(lambda: conditions()[GPUS_HEALTHY] == "True")
    before = eventually(status_writes)
    kubectl("annotate", "node/lab", f"{CORDONED_GPUS}=1,{uuid(3).lower()}")
    cluster.wait_for_allocatable({MEMORY: 79, WHOLE: 1})
    eventually(lambda: status_writes() > before)

    # The kubelet admits a pod that has its IDs, even before it has raised the counts that nearfit lowered.
    kubectl("annotate", "node/lab", f"{CORDONED_GPUS}-")
    eventually(lambda: not any(found["unavailable"] for found in node.status()["gpus"]))
    cluster.create(
        pod("whole", container({WHOLE: 2}), nodeName="lab"),
        *(pod(name, container({MEMORY: 50}), nodeName="lab") for name in "ab"),
    )
    cluster.wait_until_running("whole", "a", "b")
    cluster.wait_for_allocatable({MEMORY: 158, WHOLE: 2})

    kubectl("annotate", "node/lab", f"{CORDONED_GPUS}=0 1 2 3")
    cluster.wait_for_allocatable({MEMORY: 100, WHOLE: 2})
    cluster.create(pod("late", container({MEMORY: 1})))
    assert f"Insufficient {MEMORY}" in cluster.unbound_message("late")
    cluster.restart_kubelet()
    for pid in cluster.processes().values():
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: all(cluster.statuses(name)[0]["restartCount"] for name in ("whole", "a", "b")), 60)
    cluster.wait_until_running("whole", "a", "b")
    assert node.status()["warnings"] == []

    cluster.standin.also("lost gpu=3")
    eventually(lambda: conditions()[GPUS_HEALTHY] == "False")
    kubectl("annotate", "node/lab", f"{CORDONED_GPUS}-")
    cluster.delete("--all")
    node.kill()
    assert nearfit("unlabel").returncode == 0
    assert GPUS_HEALTHY not in conditions() and conditions()["Ready"] == "True"
