"""Slices on the real kubelet, scheduler and containerd."""

import os

import pytest

from tests.support.cluster import container, environ, kubectl, mems_allowed, pod
from tests.support.node import COUNT, GIB, HOST, MEMORY, PERCENT
from tests.support.standin import gpu, uuid
from tests.support.waiting import eventually

MIB = 1 << 20
pytestmark = pytest.mark.timeout(400)


@pytest.fixture
def lab(cluster):
    cluster.standin.describe(gpu(0), gpu(1), gpu(2), gpu(3), "nvlink a=1 b=3 links=12")
    cluster.start_node()
    cluster.wait_for_allocatable({MEMORY: 4 * 79, PERCENT: 400, COUNT: 4 * 79})
    return cluster


def agreed_placement(lab, sizes):
    """Checks that containers, status, checkpoint and metrics tell one story, and returns it."""
    names = {found["metadata"]["uid"]: name for name, found in lab.pods().items()}
    pids = {name: pid for (name, _), pid in lab.processes().items()}
    envs = {name: environ(pid) for name, pid in pids.items()}
    inside = {n: (e["NVIDIA_VISIBLE_DEVICES"], int(e["NEARFIT_GPU_MEMORY_BYTES"])) for n, e in envs.items()}
    assert {name: size for name, (_, size) in inside.items()} == {n: gib * GIB for n, gib in sizes.items()}

    assert inside == {
        names[allocation["pod_uid"]]: (share["uuid"], share["memory_bytes"])
        for allocation in lab.node.status()["grants"]
        for share in allocation["gpus"]
    }
    assert inside == {
        names[allocation["pod_uid"]]: (record["uuid"], allocation["memory"])
        for record in lab.node.checkpoint()["gpus"]
        for allocation in record["grants"]
    }
    limits = lab.node.series("container_gpu_memory_limit_bytes", "pod", "uuid")
    assert inside == {name: (held, size) for (name, held), size in limits.items()}
    for index in range(4):
        assert sum(size for held, size in inside.values() if held == uuid(index)) <= 79 * GIB

    # Each container uses the GPU that it was told of, by an amount that no other does.
    use = {name: (100 + i) * MIB for i, name in enumerate(sorted(pids))}
    index = {uuid(i): i for i in range(4)}
    lab.standin.also(*(f"proc gpu={index[inside[n][0]]} pid={pids[n]} mem={use[n]} sm=2" for n in pids))
    expected = {("default", name, "main", inside[name][0]): use[name] for name in pids}
    keys = ("namespace", "pod", "container", "uuid")
    eventually(lambda: lab.node.series("container_gpu_memory_used_bytes", *keys) == expected)
    lab.standin.also()
    return inside, pids


def test_thirty_pods_at_once_keep_their_gpus_through_crashes_and_free_them(lab):
    # From 1 to 16 GiB: more than three GPUs hold, and few enough to fit four in any order.
    sizes = {f"job-{i}": 1 + i * 7 % 16 for i in range(30)}
    limits = {name: {MEMORY: gib, PERCENT: 5} for name, gib in sizes.items()}
    for name in ("job-3", "job-17"):
        limits[name][HOST] = 1
    greedy = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]

    lab.run(*(pod(name, container(limits[name], env=greedy)) for name in sizes))

    assert not [message for message in lab.events("Failed") if "nearfit:" in message]
    placed = agreed_placement(lab, sizes)
    assert len({held for held, _ in placed[0].values()}) == 4

    lab.node.kill()
    lab.start_node()
    assert agreed_placement(lab, sizes) == placed

    lab.restart_kubelet()
    lab.wait_for_allocatable({MEMORY: 4 * 79})
    lab.run(pod("late", container({MEMORY: 2})))
    lab.delete("late")
    eventually(lambda: len(lab.node.status()["grants"]) == 30)
    assert agreed_placement(lab, sizes) == placed

    lab.delete("--all")
    eventually(lambda: not lab.node.status()["grants"])
    status, checkpoint = lab.node.status(), lab.node.checkpoint()
    assert (status["pins"], status["waiting"], checkpoint["pods"]) == ([], [], {})
    assert {row["assigned_bytes"] for row in status["gpus"] + status["numa"]} == {0}
    assert not lab.node.series("container_gpu_memory_limit_bytes", "pod")
    # Only the spec for whole GPUs stays, because any idle GPU can be given whole.
    eventually(lambda: os.listdir("/var/run/cdi") == ["k8s.device-plugin.nvidia.com-gpu.json"])


def test_a_pod_waits_with_numbers_and_starts_when_there_is_room(lab):
    lab.run(*(pod(f"full-{i}", container({MEMORY: 49})) for i in range(4)))

    lab.create(pod("big", container({MEMORY: 50})), pod("huge", container({MEMORY: 30, PERCENT: 101})))

    assert "needs 50 GiB on one GPU; the best has 30" in lab.waiting_message("big")
    assert "101 does not divide among 2 GPUs" in lab.waiting_message("huge")
    assert "the best has 30" in kubectl("describe", "pod/big")
    freed = lab.env("full-2")["NVIDIA_VISIBLE_DEVICES"]
    lab.delete("full-2")
    lab.wait_until_running("big")
    assert lab.env("big")["NVIDIA_VISIBLE_DEVICES"] == freed


@pytest.mark.parametrize("api_server", ["auto", "none"])
def test_init_containers_count_as_their_maximum_and_sidecars_add(lab, api_server):
    lab.node.kill()
    lab.start_node(api_server=api_server)
    init = [
        container({MEMORY: 60, HOST: 1}, "fetch", "test -n $NVIDIA_VISIBLE_DEVICES"),
        container({MEMORY: 10}, "sidecar", restartPolicy="Always"),
    ]

    lab.run(pod("stages", container({MEMORY: 40, HOST: 1}), initContainers=init))

    status = lab.node.status()
    assert sorted(row["assigned_bytes"] for row in status["gpus"]) == [0, 0, 0, 60 * GIB]
    assert [allocation["container"] for allocation in status["grants"]] == ["fetch", "main", "sidecar"]
    assert [pin["numa"] for pin in status["pins"]] == [{"0": GIB}]
    assert lab.env("stages", "sidecar")["NEARFIT_GPU_MEMORY_BYTES"] == str(10 * GIB)
    assert lab.env("stages")["NEARFIT_NUMA_NODES"] == mems_allowed(lab.processes()["stages", "main"]) == "0"


def test_links_and_annotations_decide_the_gpus(lab):
    lab.run(pod("pair", container({MEMORY: 20, COUNT: 2})))
    lab.run(
        pod("chosen", container({MEMORY: 5}), annotations={"nearfit.io/gpu-uuid": uuid(2), "x": "a\u2028b"}),
        pod("apart", container({MEMORY: 5}), annotations={"nearfit.io/gpu-policy": "spread"}),
    )
    lab.create(pod("typo", container({MEMORY: 5}), annotations={"nearfit.io/numa-policy": "prefered"}))

    assert lab.env("pair")["NVIDIA_VISIBLE_DEVICES"] == f"{uuid(1)},{uuid(3)}"
    assert lab.env("chosen")["NVIDIA_VISIBLE_DEVICES"] == uuid(2)
    assert lab.env("apart")["NVIDIA_VISIBLE_DEVICES"] == uuid(0)
    assert "'prefered'. Write required or preferred" in lab.waiting_message("typo")
    kubectl("annotate", "--overwrite", "pod/typo", "nearfit.io/numa-policy=preferred")
    lab.wait_until_running("typo")
