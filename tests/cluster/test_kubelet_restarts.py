"""What docs/node.md says of a kubelet that restarts while the plugin is down."""

import subprocess

import pytest

from tests.support.cluster import container, pod
from tests.support.node import MEMORY
from tests.support.standin import gpu
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(300)


def test_only_a_pod_with_a_finished_container_that_held_our_ids_is_failed(cluster):
    cluster.standin.describe(gpu(0), gpu(1))
    cluster.start_node()
    cluster.wait_for_allocatable({MEMORY: 158})
    first = {
        "sidecar": container({MEMORY: 1}, "first", restartPolicy="Always"),
        "plain-init": container({}, "first", "true"),
        "gpu-init": container({MEMORY: 1}, "first", "true"),
    }
    cluster.run(*(pod(name, container({MEMORY: 1}), initContainers=[init]) for name, init in first.items()))
    before = {key: pid for key, pid in cluster.processes().items() if key[0] != "gpu-init"}
    cluster.node.kill()

    subprocess.run(["restart-kubelet"], check=True)

    eventually(lambda: cluster.pods()["gpu-init"]["status"]["reason"] == "UnexpectedAdmissionError", 60)
    node = cluster.start_node()
    eventually(
        lambda: {allocation["pod"] for allocation in node.status()["grants"]} == {"sidecar", "plain-init"}
    )
    assert eventually(lambda: cluster.processes() == before)
