"""Placing and releasing, with real files under a set clock."""

import json
import shutil

import pytest

from nearfit.host import files
from nearfit.model.allocation import SLICES
from nearfit.model.errors import NearfitError
from nearfit.node.frontends.deviceplugin.servicers import UnknownDevices
from nearfit.node.frontends.deviceplugin.slices import Refused
from tests.support.node import COUNT, GIB, HOST, MEMORY, PERCENT, WHOLE
from tests.support.rigs import gpus_of
from tests.support.standin import uuid
from tests.support.waiting import eventually


def refused(desk, name, limits, match):
    pod = desk.kubelet.admit(name, {"main": limits})
    with pytest.raises(Refused, match=match):
        desk.kubelet.start_containers(pod)
    return pod


def test_the_container_is_told_its_grant_and_the_pod_is_pinned(desk):
    desk.start()
    pod = desk.run("a", {MEMORY: 38, PERCENT: 50, COUNT: 2, HOST: 32})
    assert pod.env["main"] == {
        "NVIDIA_VISIBLE_DEVICES": f"{uuid(0)},{uuid(1)}",
        "NVIDIA_CTK_LIBCUDA_DIR": "/usr/lib",
        "NEARFIT_GPU_UUIDS": f"{uuid(0)},{uuid(1)}",
        "NEARFIT_GPU_MEMORY_BYTES": str(19 * GIB),
        "NEARFIT_GPU_PERCENT": "25",
        "NEARFIT_NUMA_NODES": "0,1",
        "NEARFIT_NUMA_MEMORY_BYTES": f"{16 * GIB},{16 * GIB}",
    }
    assert desk.mems(pod) == "0-1"


@pytest.mark.parametrize("sizes", [(10, 20), (20, 10), (50, 50)])
def test_pods_that_arrive_together_are_never_mixed_up(desk, sizes):
    desk.start()
    pods = [desk.kubelet.admit(f"p{i}", {}, {"init": {MEMORY: gib}}) for i, gib in enumerate(sizes)]
    for pod in reversed(pods):
        desk.kubelet.start_containers(pod)
    for pod, gib in zip(pods, sizes, strict=True):
        [held] = desk.state.of(SLICES)[pod.uid].devices
        assert pod.env["init"]["NEARFIT_GPU_MEMORY_BYTES"] == str(held.memory) == str(gib * GIB)
        assert (pod.env["init"]["NVIDIA_VISIBLE_DEVICES"],) == held.gpus


def test_containers_that_share_ids_count_as_their_maximum(desk):
    desk.start()
    pod = desk.kubelet.admit("a", {"x": {MEMORY: 30}, "y": {MEMORY: 30}}, {"init": {MEMORY: 70}})
    desk.kubelet.start_containers(pod)
    assert [desk.state.load(uuid(i)).memory for i in (0, 1)] == [70 * GIB, 0]


def test_a_refusal_leaves_nothing_behind(desk):
    desk.start()
    pod = desk.kubelet.admit("a", {name: {MEMORY: 50, HOST: 1} for name in "xyz"})
    with pytest.raises(Refused, match="can never fit"):
        desk.kubelet.start_containers(pod)
    assert (desk.state.of(SLICES), desk.mems(pod), list(desk.host.cdi.glob("*pod-*"))) == ({}, "", [])
    desk.kubelet.delete(pod)
    desk.tick()
    assert not desk.state.waiting


@pytest.mark.parametrize("restart", [False, True])
def test_freed_room_goes_to_the_oldest_waiter_whoever_asks_first(desk, restart):
    desk.gpus((80, 0), (80, 0), (80, 0), (80, 0))
    desk.start()
    running = [desk.run(f"r{i}", {MEMORY: 45}) for i in range(4)]
    older = refused(desk, "older", {MEMORY: 70}, "the best has 35")
    newer = refused(desk, "newer", {MEMORY: 40}, "the best has 35")
    if restart:
        desk.start()

    desk.kubelet.delete(running[2])

    with pytest.raises(Refused):
        desk.kubelet.start_containers(newer)
    desk.kubelet.start_containers(older)
    assert gpus_of(older) == gpus_of(running[2])


def test_a_waiter_that_can_never_fit_holds_up_nobody(desk):
    desk.start()
    refused(desk, "huge", {MEMORY: 90}, "can never fit on this node")
    assert gpus_of(desk.run("small", {MEMORY: 10})) == [0]


def test_the_ids_of_an_ended_pod_do_not_lead_to_it(desk):
    desk.start()
    pod = desk.run("a", {MEMORY: 10})
    desk.kubelet.delete(pod)
    with pytest.raises(UnknownDevices, match="no live pod holds"):
        desk.plugin.prepare(MEMORY, frozenset(pod.held["main"][MEMORY][0]))


def test_two_pods_given_the_same_ids_each_get_their_own_grant(desk):
    desk.start()
    first = desk.kubelet.admit("first", {"main": {MEMORY: 50}})
    forgotten = desk.kubelet.pods.pop(first.uid)
    second = desk.kubelet.admit("second", {"main": {MEMORY: 50}})
    desk.kubelet.pods[first.uid] = forgotten
    desk.kubelet.write_checkpoint()

    for pod in (first, second):
        desk.kubelet.start_containers(pod)

    assert sorted(gpus_of(first) + gpus_of(second)) == [0, 1]


def test_a_grant_outlives_the_kubelets_record_until_the_processes_end(desk):
    desk.start()
    pod = desk.run("forced", {MEMORY: 10})
    del desk.kubelet.pods[pod.uid]
    desk.kubelet.write_checkpoint()

    desk.tick()
    assert pod.uid in desk.state.of(SLICES)

    for procs in desk.host.cgroup(pod.uid).glob("*/cgroup.procs"):
        procs.write_text("")
    desk.tick()
    assert (desk.state.of(SLICES), list(desk.host.cdi.glob("*pod-*"))) == ({}, [])


def test_nothing_is_released_while_the_cgroups_cannot_be_seen(desk):
    desk.start()
    pod = desk.run("a", {MEMORY: 10})
    shutil.rmtree(desk.host.root / "cgroup/kubepods")
    desk.tick()
    assert pod.uid in desk.state.of(SLICES)
    assert "Point --cgroup-root" in desk.warnings()


@pytest.mark.parametrize(
    "content", ["{", '{"Data": {"Entries": []}}', '{"Data": {"PodDeviceEntries": [{}]}}']
)
def test_an_unknown_kubelet_checkpoint_is_a_clear_error_and_releases_nothing(desk, content):
    desk.start()
    pod = desk.run("a", {MEMORY: 10})
    (desk.host.plugins / "kubelet_internal_checkpoint").write_text(content)
    with pytest.raises(NearfitError, match=r"not in the shape that Kubernetes 1\.31 to 1\.\d+ writes"):
        desk.kubelet.start_containers(pod)
    desk.tick()
    assert pod.uid in desk.state.of(SLICES)


def test_the_reconciler_puts_back_the_pin_the_spec_and_the_checkpoint(desk):
    desk.start()
    pod = desk.run("a", {MEMORY: 10, HOST: 4})
    files = [*desk.host.cdi.iterdir(), desk.host.state / "checkpoint.json"]
    contents = [path.read_bytes() for path in files]
    for path in files:
        path.unlink()
    desk.tick(5)
    (desk.host.cgroup(pod.uid) / "cpuset.mems").write_text("0-1\n")

    desk.tick(5)

    assert [path.read_bytes() for path in files] == contents
    assert desk.mems(pod) == "0"


def test_a_container_does_not_start_unless_its_pin_holds(desk):
    desk.start()
    pod = desk.kubelet.admit("a", {"main": {MEMORY: 10, HOST: 4}})
    (desk.host.cgroup(pod.uid) / "cpuset.mems.effective").write_text("1\n")
    with pytest.raises(NearfitError, match="did not take the pin"):
        desk.kubelet.start_containers(pod)
    desk.tick(5)
    assert not list(desk.host.cdi.glob("*pod-*"))
    assert "did not take the pin" in desk.warnings()


@pytest.mark.parametrize(("limit", "warning"), [("max", "no memory limit"), (5 * GIB, "limit of 5120 MiB")])
def test_a_memory_limit_above_the_grant_is_warned_of(desk, limit, warning):
    desk.start()
    pod = desk.run("a", {HOST: 4})
    assert desk.warnings() == ""
    (desk.host.cgroup(pod.uid) / "memory.max").write_text(f"{limit}\n")
    desk.tick(5)
    assert warning in desk.warnings()
    desk.kubelet.delete(pod)
    desk.tick()
    assert desk.warnings() == ""


def test_a_pod_that_the_memory_manager_pinned_gets_a_gpu_there_and_no_write(desk):
    desk.start()
    pod = desk.kubelet.admit("a", {"main": {MEMORY: 10, HOST: 4}})
    entries = {pod.uid: {"main": [{"numaAffinity": [1], "type": "memory", "size": 4 * GIB}]}}
    state = {"policyName": "Static", "machineState": {}, "entries": entries, "checksum": 1}
    (desk.host.root / "kubelet/memory_manager_state").write_text(json.dumps(state))

    desk.kubelet.start_containers(pod)
    desk.tick(5)

    assert (gpus_of(pod), desk.state.of(SLICES)[pod.uid].numa, desk.mems(pod)) == ([1], {1: 4 * GIB}, "")


def test_a_gpu_near_the_pods_exclusive_cpus_is_preferred(desk):
    desk.start()
    pod = desk.kubelet.admit("a", {"main": {MEMORY: 10}})
    state = {"policyName": "static", "defaultCpuSet": "0-5", "entries": {pod.uid: {"main": "6-7"}}}
    (desk.host.root / "kubelet/cpu_manager_state").write_text(json.dumps(state))
    desk.kubelet.start_containers(pod)
    assert gpus_of(pod) == [1]


def test_host_memory_follows_a_whole_gpu(desk):
    desk.start(whole_gpus="1")
    pod = desk.run("a", {WHOLE: 1, HOST: 8})
    assert desk.mems(pod) == "1"
    assert (gpus_of(pod), pod.env["main"]["NVIDIA_VISIBLE_DEVICES"]) == ([1], uuid(1))


TOOLKIT = """
cdiVersion: 0.7.0
kind: nvidia.com/gpu
devices:
- {name: all, containerEdits: {deviceNodes: [{path: /dev/nvidia0}, {path: /dev/nvidia1}]}}
- {name: "0", containerEdits: {deviceNodes: [{path: /dev/nvidia1}], additionalGids: [44]}}
- {name: "1", containerEdits: {deviceNodes: [{path: /dev/nvidia0}], additionalGids: [44]}}
containerEdits:
  env: [NVIDIA_VISIBLE_DEVICES=void, NVIDIA_CTK_LIBCUDA_DIR=/usr/lib]
  deviceNodes: [{path: /dev/nvidiactl}]
  mounts: [{hostPath: /usr/lib/libcuda.so.1, containerPath: /usr/lib/libcuda.so.1, options: [bind]}]
"""


def test_the_spec_carries_the_toolkits_edits_for_its_own_gpu_alone(desk):
    desk.host.cdi.mkdir()
    (desk.host.cdi / "nvidia.yaml").write_text(TOOLKIT)
    (desk.host.cdi / "broken.json").write_text("{")
    desk.start()

    pod = desk.run("a", {MEMORY: 10})

    spec = json.loads((desk.host.cdi / f"nearfit-pod-{pod.uid}.json").read_text())
    edits = spec["devices"][0]["containerEdits"]
    assert (spec["cdiVersion"], edits["additionalGids"]) == ("0.7.0", [44])
    assert edits["deviceNodes"] == [{"path": "/dev/nvidiactl"}, {"path": "/dev/nvidia0"}]
    assert (gpus_of(pod), pod.env["main"]["NVIDIA_CTK_LIBCUDA_DIR"]) == ([0], "/usr/lib")
    assert "broken.json is not a readable CDI spec" in desk.warnings()


def test_with_a_gpu_lost_the_healthy_ids_are_those_that_can_be_used(desk):
    desk.start()
    ended = desk.run("ended", {MEMORY: 60})
    filler = desk.run("filler", {MEMORY: 20})
    arriving = desk.kubelet.admit("arriving", {"main": {MEMORY: 10}})
    desk.host.remove_pod(arriving.uid)
    desk.tick()
    desk.kubelet.delete(ended)

    desk.faults[1] = "lost"
    desk.tick()

    healthy = set(desk.kubelet.healthy(MEMORY))
    shares = [len(healthy.intersection(pod.held["main"][MEMORY][0])) for pod in (filler, arriving, ended)]
    assert (len(healthy), shares) == (80, [20, 10, 0])


def test_on_a_full_node_every_pin_is_put_back_within_13_seconds(desk):
    desk.start()
    pods = [desk.run(f"pod-{number}", {HOST: 1}) for number in range(100)]
    desk.tick(3)
    pods += [desk.run(f"late-{number}", {HOST: 1}) for number in range(10)]
    for pod in pods:
        (desk.host.cgroup(pod.uid) / "cpuset.mems").write_text("0-1\n")
    for _ in range(13):
        desk.tick()
    assert {desk.mems(pod) for pod in pods} == {"0", "1"}


def test_a_failed_handover_is_no_longer_warned_of_once_the_container_starts(desk):
    desk.start()
    pod = desk.kubelet.admit("a", {"main": {MEMORY: 10}})
    (obstacle := desk.host.cdi / f".nearfit-pod-{pod.uid}.json.tmp").mkdir(parents=True)
    with pytest.raises(NearfitError, match="cannot write"):
        desk.kubelet.start_containers(pod)
    desk.tick(3)
    assert "cannot write" in desk.warnings()
    obstacle.rmdir()
    desk.kubelet.start_containers(pod)
    desk.tick(3)
    assert desk.warnings() == ""


def test_a_directory_that_was_long_still_is_listed_again_when_it_changes(tmp_path):
    listing = files.Listing(tmp_path)
    eventually(lambda: listing.names() is listing.names())
    for name in "abc":
        (tmp_path / name).touch()
        assert name in listing.names()
