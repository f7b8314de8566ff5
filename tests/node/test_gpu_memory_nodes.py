"""Two Grace Hopper modules: GPUs 0 and 1 are near nodes 0 and 1, and their memory is nodes 2 and 3."""

import json

import msgspec
import pytest

from nearfit.config.node import load_settings
from nearfit.host.gpus import DeviceInventory
from nearfit.model.allocation import SLICES
from nearfit.node.enforcers import qrm_memory
from nearfit.node.frontends.qrm import replies
from nearfit.runtime.conditions import Conditions
from tests.support.node import COUNT, HOST, MEMORY, WHOLE
from tests.support.qrm import BOUND, EXCLUSIVE, admit_at_desk, granted, serve
from tests.support.rigs import gpus_of
from tests.support.standin import gpu
from tests.support.waiting import eventually

LIMITS = {MEMORY: 50, HOST: 4}


def lay_out(simulated):
    for node, (gib, cpus) in enumerate([(65, "0"), (65, "1"), (80, ""), (80, "")]):
        simulated.numa((node, gib, cpus, [10 if other == node else 80 for other in range(4)]))


def answer(desk, memory_nodes=(2, 3)):
    desk.gpus((80, 0), (80, 1))
    devices = desk.source.inventory.devices.items()
    desk.source.inventory = DeviceInventory(
        2, {i: msgspec.structs.replace(device, memory_node=memory_nodes[i]) for i, device in devices}
    )


def allow(simulated, nodes):
    (simulated.host.root / "cgroup/kubepods/cpuset.mems.effective").write_text(nodes)


@pytest.fixture
def grace(desk):
    lay_out(desk)
    answer(desk)
    allow(desk, "0-3")
    return desk


def test_the_pin_has_the_memory_of_the_pods_own_gpu_but_the_grant_does_not(grace):
    grace.start()

    pods = [grace.run(name, LIMITS) for name in "ab"]

    assert {gpus_of(pod)[0]: grace.mems(pod) for pod in pods} == {0: "0,2", 1: "1,3"}
    assert sorted(pod.env["main"]["NEARFIT_NUMA_NODES"] for pod in pods) == ["0", "1"]
    grace.start()
    assert sorted(list(allocation.numa) for allocation in grace.state.of(SLICES).values()) == [[0], [1]]
    assert "CUDA" not in grace.warnings()


def test_a_pod_gets_the_nodes_of_all_its_gpus_and_none_without_a_gpu_or_a_pin(grace):
    grace.start()
    assert grace.mems(grace.run("both", {MEMORY: 10, COUNT: 2, HOST: 4})) == "0-3"
    assert grace.mems(grace.run("no-gpu", {HOST: 4})) in ("0", "1")
    assert grace.mems(grace.run("no-pin", {MEMORY: 10})) == ""


def test_a_whole_gpu_counts_from_the_pods_first_start(grace):
    grace.start(whole_gpus="1")
    assert grace.mems(grace.run("a", {WHOLE: 1, HOST: 4})).split(",")[1:] == ["3"]


def test_memory_with_no_cpus_that_is_no_gpus_stays_out(grace):
    answer(grace, (None, None))
    grace.start()
    assert grace.mems(grace.run("a", LIMITS)) in ("0", "1")


def test_a_driver_too_old_to_name_the_node_gets_them_all(grace):
    answer(grace, (None, None))
    devices = grace.source.inventory.devices.items()
    named = {i: msgspec.structs.replace(device, name="NVIDIA GH200 480GB") for i, device in devices}
    grace.source.inventory = DeviceInventory(2, named)
    grace.start(whole_gpus="1")
    assert grace.mems(grace.run("a", LIMITS)) == "0,2-3"
    allow(grace, "0-1")
    grace.tick(4)
    assert "its cpuset forbids NUMA node 2,3" in grace.warnings()


def test_a_node_that_the_parent_forbids_is_left_out_with_a_warning_until_it_is_allowed(grace):
    allow(grace, "0-1")
    grace.start(whole_gpus="1")
    pod = grace.run("a", LIMITS)
    grace.tick(4)
    assert grace.mems(pod) == "0"
    assert "kubepods/burstable: its cpuset forbids NUMA node 2" in grace.warnings()

    allow(grace, "0-3")
    grace.tick(4)

    assert grace.mems(pod) == "0,2" and "CUDA" not in grace.warnings()


def test_a_node_whose_memory_the_driver_keeps_to_itself_is_left_out_quietly(grace):
    grace.numa((2, 0, "", [80, 80, 10, 80]))
    allow(grace, "0-1,3")
    grace.start(whole_gpus="1")
    pod = grace.run("a", LIMITS)
    grace.tick(4)
    assert grace.mems(pod) == "0" and "CUDA" not in grace.warnings()


@pytest.mark.parametrize("lose_checkpoint", [False, True])
@pytest.mark.parametrize("limits", [LIMITS, {WHOLE: 1, HOST: 4}])
def test_a_restart_narrows_no_pin_while_nvml_has_not_answered(grace, limits, lose_checkpoint):
    grace.start(whole_gpus="1")
    pod = grace.run("a", limits)
    pinned = grace.mems(pod)
    grace.stop()
    for file in grace.host.state.glob("checkpoint*") if lose_checkpoint else ():
        file.unlink()
    grace.source.inventory = DeviceInventory()

    grace.start()
    grace.tick(4)

    assert pod.uid in grace.state.of(SLICES)
    assert grace.mems(pod) == pinned and len(pinned.split(",")) == 2


def test_a_pin_that_is_made_anew_before_nvml_answers_has_every_gpus_node_until_then(grace):
    grace.start(whole_gpus="1")
    pod = grace.run("a", LIMITS)
    (grace.host.cgroup(pod.uid) / "cpuset.mems").write_text("\n")
    grace.source.inventory = DeviceInventory()
    grace.start()
    assert grace.mems(pod) == "0,2-3"

    answer(grace)
    grace.tick(4)

    assert grace.mems(pod) == "0,2"


def test_the_memory_managers_cpuset_is_left_alone_with_a_warning(grace):
    grace.start(whole_gpus="1")
    pod = grace.kubelet.admit("a", {"main": LIMITS})
    state = {"policyName": "Static", "entries": {pod.uid: {"main": [{"numaAffinity": [0]}]}}}
    (grace.host.root / "kubelet/memory_manager_state").write_text(json.dumps(state))

    grace.kubelet.start_containers(pod)
    grace.tick(4)

    assert grace.mems(pod) == ""
    assert f"pod {pod.uid}: the kubelet's Memory Manager keeps it from NUMA node 2" in grace.warnings()


def test_qrms_caller_is_told_of_the_gpus_node_where_that_is_allowed(rig):
    lay_out(rig)
    rig.standin.describe(gpu(0, numa=0, extra="memory_node=2"), gpu(1, numa=1, extra="memory_node=3"))
    caller = serve(rig, apis="device-plugin,qrm", gpu_backend="nvml", whole_gpus="0")
    sliced, whole = rig.run("sliced", {MEMORY: 10}), rig.run("whole", {WHOLE: 1})

    assert caller.admit(sliced.uid, 1, BOUND)[0] == "1,3"
    assert caller.admit("no-gpu", 1)[0] == "0"
    caller.admit(whole.uid, 1)
    eventually(lambda: caller.reconcile()[f"{whole.uid}/main"][0] == "0,2")
    assert sorted(row["numa_nodes"] for row in rig.node.status()["qrm"]) == [[0], [0], [1]]

    allow(rig, "0-2")
    eventually(lambda: caller.reconcile()[f"{sliced.uid}/main"][0] == "1")


def told_to_qrm(desk, uid):
    listing = replies.all_allocations(desk.state, desk.node.qrm_reconciler.forbidden)
    return granted(listing.pod_resources[uid].container_resources["main"])[0]


def test_qrms_set_is_not_narrowed_while_nvml_has_not_answered(grace):
    grace.start(whole_gpus="1")
    pod = grace.run("a", {MEMORY: 10})
    admit_at_desk(grace, pod.uid, BOUND, [0])
    grace.source.inventory = DeviceInventory()

    grace.start()

    assert told_to_qrm(grace, pod.uid) == "0,2-3"


def test_an_empty_shared_set_does_not_become_the_gpus_node_alone(grace):
    grace.start()
    pod = grace.run("a", {MEMORY: 10})
    admit_at_desk(grace, pod.uid)
    for node in (0, 1):
        admit_at_desk(grace, f"bound-{node}", BOUND, [node])
    assert told_to_qrm(grace, pod.uid) == ""


def test_pages_are_moved_neither_off_a_gpus_node_nor_onto_it(grace, monkeypatch, tasks):
    moves = []
    monkeypatch.setattr(qrm_memory, "migrate_pages", lambda _, *nodes: moves.append(nodes))
    grace.start()
    pod = grace.run("a", {MEMORY: 10})
    admit_at_desk(grace, pod.uid)
    admit_at_desk(grace, "other", EXCLUSIVE, [0])

    qrm_memory.QrmMemory(load_settings(grace.flags, {}), lambda: grace.state, Conditions()).start(tasks)

    assert eventually(lambda: moves)[0] == ({0}, {1})
