"""From NVIDIA's own plugin and back, under running pods. $LAB_PEER is the path of its binary."""

import contextlib
import os
import signal
import subprocess

import pytest

from tests.support.cluster import container, pod
from tests.support.node import WHOLE
from tests.support.standin import gpu, uuid
from tests.support.waiting import eventually

pytestmark = [
    pytest.mark.timeout(300),
    pytest.mark.skipif("LAB_PEER" not in os.environ, reason="LAB_PEER does not name NVIDIA's device plugin"),
]


@contextlib.contextmanager
def nvidias_plugin(cluster):
    command = [os.environ["LAB_PEER"], "--device-discovery-strategy=nvml"]
    with subprocess.Popen(command, env=os.environ | cluster.standin.env) as peer:
        try:
            yield
        finally:
            peer.terminate()


def test_whole_gpus_change_hands_without_a_drain(cluster):
    def run(name):
        cluster.wait_for_allocatable({WHOLE: 3})
        cluster.run(pod(name, container({WHOLE: 1})))

    cluster.standin.describe(gpu(0), gpu(1), gpu(2))
    with nvidias_plugin(cluster):
        run("before")
        node = cluster.start_node(whole_gpus="all")
        assert any("another GPU plugin" in text for text in node.status()["warnings"])
    cluster.wait_for_allocatable({WHOLE: 0})
    eventually(lambda: node.series("kubelet_watchers", "resource")[WHOLE] == 1, 40)
    run("during")
    eventually(lambda: {allocation["pod"] for allocation in node.status()["grants"]} == {"before", "during"})
    running = cluster.processes()

    node.kill(signal.SIGTERM)
    cluster.wait_for_allocatable({WHOLE: 0})
    with nvidias_plugin(cluster):
        run("after")

    assert running.items() < cluster.processes().items()
    seen = {cluster.env(name)["NVIDIA_VISIBLE_DEVICES"] for name in ("before", "during", "after")}
    assert seen == set(map(uuid, range(3)))
