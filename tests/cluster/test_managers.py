"""Beside the kubelet's static CPU and Memory Managers, with two NUMA nodes shown."""

from pathlib import Path

from nearfit.kubelet.manager_state import KubeletManagerState
from tests.support.cluster import container, pod
from tests.support.node import GIB, HOST, MEMORY
from tests.support.standin import gpu, uuid


def test_a_pod_that_the_kubelet_pinned_gets_a_gpu_on_that_node(cluster):
    # Packing alone would choose the smaller GPU, which the other pod has also sliced.
    cluster.standin.describe(gpu(0, 24, numa=1), gpu(1, numa=0))
    cluster.start_node()
    cluster.wait_for_allocatable({MEMORY: 102})

    cluster.run(pod("other", container({MEMORY: 10})))
    cluster.run(pod("guaranteed", container({MEMORY: 10, HOST: 1, "cpu": 1})))

    managers, uid = KubeletManagerState(Path("/var/lib/kubelet")), cluster.uid("guaranteed")
    assert (managers.pinned_nodes(uid), len(managers.exclusive_cpus(uid))) == ({0}, 1)
    assert [cluster.env(name)["NVIDIA_VISIBLE_DEVICES"] for name in ("guaranteed", "other")] == [
        uuid(1),
        uuid(0),
    ]
    assert [pin["numa"] for pin in cluster.node.status()["pins"]] == [{"0": GIB}]
