"""`nvidia.com/gpu` under the Topology Manager's `single-numa-node`, with two NUMA nodes shown."""

import os
import signal

import pytest

from tests.support.cluster import container, kubectl, pod
from tests.support.node import MEMORY, WHOLE
from tests.support.standin import gpu, uuid
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(300)

# Links tempt the choice across NUMA nodes, so only the hints can keep a pod on one.
NODE_OF = [0, 1, 0, 1, 0, 1]
MACHINE = [*(gpu(i, numa=n) for i, n in enumerate(NODE_OF)), gpu(6)]
LINKS = ["nvlink a=0 b=1 links=12", "nvlink a=2 b=4 links=2", "nvlink a=3 b=5 links=2"]


def indexes(lab, name):
    return {[uuid(i) for i in range(7)].index(u) for u in lab.env(name)["NVIDIA_VISIBLE_DEVICES"].split(",")}


@pytest.fixture
def lab(cluster):
    cluster.standin.describe(*MACHINE, *LINKS)
    return cluster


def test_whole_gpus_are_aligned_and_best_linked(lab):
    lab.start_node(whole_gpus="0,1,2,3,4,5")
    lab.wait_for_allocatable({WHOLE: 6, MEMORY: 79})

    lab.run(*(pod(name, container({WHOLE: 2})) for name in ("first", "second")))
    lab.run(pod("slice", container({MEMORY: 10})))
    lab.create(pod("third", container({WHOLE: 2})))

    assert sorted(map(sorted, (indexes(lab, "first"), indexes(lab, "second")))) == [[2, 4], [3, 5]]
    assert indexes(lab, "slice") == {6}
    eventually(lambda: lab.pods()["third"]["status"].get("reason") == "TopologyAffinityError")
    eventually(lambda: sum(allocation["whole"] for allocation in lab.node.status()["grants"]) == 2)
    assert [row["assigned_percent"] for row in lab.node.status()["gpus"]] == [0, 0, 100, 100, 100, 100, 0]
    lab.delete("--all")
    eventually(lambda: not lab.node.status()["grants"])


def test_cdi_cri_hands_over_the_toolkits_devices(lab):
    lab.start_node(whole_gpus="2,4", device_list_strategy="cdi-cri")
    lab.wait_for_allocatable({WHOLE: 2})

    lab.run(pod("cuda", container({WHOLE: 2})))

    assert (
        kubectl("exec", "cuda", "--", "sh", "-c", "echo /dev/nvidia[0-9]*") == "/dev/nvidia2 /dev/nvidia4\n"
    )


def test_a_newcomer_waits_for_a_force_deleted_pod_and_then_restarts_while_we_are_down(lab):
    lab.start_node(whole_gpus="0")
    lab.wait_for_allocatable({WHOLE: 1})
    deaf = container({WHOLE: 1}, script="trap '' TERM; sleep 1000")
    lab.run(pod("old", deaf, terminationGracePeriodSeconds=600))
    old, uid = lab.processes()["old", "main"], lab.uid("old")
    lab.delete("old", "--wait=false")
    eventually(lambda: "Stopping container main" in lab.events("Killing"))
    lab.delete("old", "--force", "--grace-period=0")

    lab.create(pod("new", container({WHOLE: 1})))

    assert "waiting-for-its-gpu" in lab.waiting_message("new")
    eventually(lambda: f"pod {uid} still has processes on GPU 0" in " ".join(lab.events("WaitingForGrant")))
    assert [row["pod"] for row in lab.node.status()["waiting"]] == ["new"]
    assert not lab.processes()
    os.kill(old, signal.SIGKILL)
    lab.wait_until_running("new")

    lab.node.kill()
    os.kill(first := lab.processes()["new", "main"], signal.SIGKILL)
    eventually(lambda: lab.processes()["new", "main"] != first, 60)
    assert indexes(lab, "new") == {0}


def test_a_pod_survives_a_kubelet_restart_after_its_gpu_has_left_the_pool(lab):
    lab.start_node(whole_gpus="0")
    lab.wait_for_allocatable({WHOLE: 1})
    lab.run(pod("staged", container({WHOLE: 1}), initContainers=[container({WHOLE: 1}, "done", "true")]))
    before = lab.processes()
    lab.node.kill()
    lab.start_node(whole_gpus="none")

    lab.restart_kubelet()

    lab.wait_for_allocatable({WHOLE: 1, MEMORY: 6 * 79})
    lab.run(pod("later", container({MEMORY: 10})))
    assert lab.pods()["staged"]["status"]["phase"] == "Running"
    assert before.items() <= lab.processes().items()
    lab.delete("staged")
    lab.wait_for_allocatable({WHOLE: 0, MEMORY: 7 * 79})
