"""Reboots, lost checkpoints and changed settings."""

import shutil

import pytest

from nearfit.host.gpus import Device, DeviceInventory
from nearfit.model.allocation import SLICES, WHOLE_GPUS
from nearfit.model.errors import NearfitError
from nearfit.node.frontends.deviceplugin.slices import Refused
from tests.support.node import COUNT, GIB, HOST, MEMORY, PERCENT, WHOLE
from tests.support.rigs import gpus_of
from tests.support.standin import uuid

DAMAGE = {
    "cut": lambda content: content[: len(content) // 2],
    "flipped": lambda content: content.replace(b'"percent":25', b'"percent":24'),
    "empty": lambda content: b"",
    "zeroed": lambda content: bytes(len(content)),
}


def lose_everything(desk):
    desk.stop()
    (desk.host.state / "checkpoint.json").write_text("?")
    shutil.rmtree(desk.host.cdi)


@pytest.mark.parametrize("damage", [*DAMAGE, "missing", "stale"])
def test_a_lost_checkpoint_is_rebuilt_exactly(desk, damage):
    desk.start()
    path = desk.host.state / "checkpoint.json"
    stale = path.read_bytes()
    desk.run("a", {MEMORY: 38, PERCENT: 50, COUNT: 2, HOST: 33})
    desk.run("memory", {HOST: 5})
    desk.kubelet.start_containers(desk.kubelet.admit("b", {"x": {MEMORY: 20}}, {"init": {MEMORY: 30}}))
    before, content = desk.state, path.read_bytes()
    if damage == "missing":
        path.unlink()
    else:
        path.write_bytes(stale if damage == "stale" else DAMAGE[damage](content))

    desk.start()

    assert desk.state == before
    if damage in DAMAGE:
        [aside] = desk.host.state.glob("checkpoint.json.damaged-*")
        assert aside.read_bytes() == DAMAGE[damage](content)
        assert f"kept as {aside.name}" in desk.warnings()


def test_the_specs_alone_are_enough_to_rebuild_from(desk):
    desk.start()
    pod = desk.run("a", {MEMORY: 70, HOST: 8})
    (desk.host.state / "checkpoint.json").unlink()
    (desk.host.plugins / "kubelet_internal_checkpoint").write_text("?")

    desk.start()

    assert (desk.state.load(uuid(0)).memory, desk.state.numa_assigned[0]) == (70 * GIB, 8 * GIB)
    desk.kubelet.write_checkpoint()
    desk.kubelet.start_containers(pod)
    assert gpus_of(pod) == [0]


def test_with_every_record_lost_no_gpu_looks_free_until_the_pod_ends(desk):
    desk.start()
    running = desk.run("running", {MEMORY: 70})
    admitted = desk.kubelet.admit("admitted", {"main": {MEMORY: 70}})
    lose_everything(desk)

    for _ in range(2):
        desk.start()
        assert all(running.uid in gpu.cordoned for gpu in desk.state.machine.gpus)
        assert len(desk.kubelet.healthy(MEMORY)) == 140
        with pytest.raises(Refused, match=f"what pod {running.uid} holds was lost"):
            desk.kubelet.start_containers(admitted)

    desk.kubelet.delete(running)
    desk.kubelet.start_containers(admitted)


def test_with_every_record_lost_a_pod_that_restarts_is_placed_anew(desk):
    desk.start()
    pod = desk.run("a", {MEMORY: 70})
    lose_everything(desk)
    desk.start()

    desk.kubelet.start_containers(pod)

    assert (list(desk.state.of(SLICES)), desk.state.unaccounted) == ([pod.uid], frozenset())


def test_after_a_reboot_pods_get_their_old_places_in_any_order(desk):
    desk.start()
    # Packed afresh in the reverse order, 30 and 30 would share a GPU and strand a 50.
    pods = [desk.run(f"p{i}", {MEMORY: gib, HOST: 4}) for i, gib in enumerate([50, 50, 30, 30])]
    places, ids = [(gpus_of(pod), desk.mems(pod)) for pod in pods], desk.kubelet.healthy(MEMORY)
    desk.reboot()

    desk.start()
    desk.tick(200)

    assert desk.kubelet.healthy(MEMORY) == ids
    for pod in reversed(pods):
        desk.bring_back(pod)
    assert [(gpus_of(pod), desk.mems(pod)) for pod in pods] == places
    desk.kubelet.delete(pods[0])
    desk.tick()
    assert len(desk.state.of(SLICES)) == 3


def test_after_a_reboot_grants_end_with_the_kubelets_record_or_the_grace(desk):
    desk.start(whole_gpus="1")
    failed, absent = desk.run("failed", {MEMORY: 10}), desk.run("absent", {MEMORY: 10})
    desk.run("whole", {WHOLE: 1})
    desk.tick()
    desk.reboot()
    desk.start()

    del desk.kubelet.pods[failed.uid]
    desk.kubelet.write_checkpoint()
    desk.tick(299)
    assert (list(desk.state.of(SLICES)), len(desk.state.of(WHOLE_GPUS))) == ([absent.uid], 1)
    desk.tick(2)
    assert (desk.state.of(SLICES), desk.state.of(WHOLE_GPUS)) == ({}, {})


def test_after_a_reboot_held_ids_are_healthy_before_the_driver_is_up(desk):
    desk.start(whole_gpus="1")
    pod = desk.run("a", {MEMORY: 10})
    desk.run("whole", {WHOLE: 1})
    desk.tick()
    inventory = without_driver(desk)
    desk.reboot()

    desk.start()

    assert sorted(desk.kubelet.healthy(MEMORY)) == sorted(pod.held["main"][MEMORY][0])
    assert desk.kubelet.healthy(WHOLE) == [uuid(1)]
    desk.source.inventory = inventory
    desk.tick()
    assert len(desk.kubelet.healthy(MEMORY)) == 80


def test_a_pod_whose_gpu_did_not_survive_the_reboot_is_placed_anew(desk):
    desk.start()
    desk.run("a", {MEMORY: 50})
    pod = desk.run("b", {MEMORY: 31})
    desk.reboot()
    desk.gpus((96, 0))

    desk.start()
    desk.bring_back(pod)

    assert gpus_of(pod) == [0]


def test_totals_come_from_the_machine_and_a_shrunken_node_admits_nothing(desk):
    desk.start()
    pod = desk.run("a", {MEMORY: 10, HOST: 64})
    desk.reboot()
    desk.numa((0, 64.99, "0-3", [10, 21]))

    desk.start()
    desk.bring_back(pod)

    assert desk.state.machine.node[0].total < 65 * GIB
    assert (desk.mems(pod), desk.mems(desk.run("b", {MEMORY: 10, HOST: 1}))) == ("0", "1")
    assert "NUMA node 0 has 64 GiB allocated but now offers 63.9" in desk.warnings()
    assert set(pod.held["main"][HOST][0]) <= set(desk.kubelet.healthy(HOST))


def test_a_gpu_moved_between_pools_is_offered_only_once_it_is_empty(desk):
    desk.start(whole_gpus="1")
    sliced, whole = desk.run("sliced", {MEMORY: 10}), desk.run("whole", {WHOLE: 1})

    desk.start(whole_gpus="0")

    assert (desk.kubelet.healthy(WHOLE), len(desk.kubelet.healthy(MEMORY))) == ([uuid(1)], 10)
    desk.kubelet.start_containers(sliced)
    for pod in (sliced, whole):
        desk.kubelet.delete(pod)
    desk.tick()
    assert (desk.kubelet.healthy(WHOLE), len(desk.kubelet.healthy(MEMORY))) == ([uuid(0)], 80)


def without_driver(desk):
    inventory, desk.source.inventory = (
        desk.source.inventory,
        DeviceInventory(error="NVML did not start: Driver Not Loaded"),
    )
    return inventory


@pytest.mark.parametrize("survives", [True, False])
def test_after_a_reboot_a_container_waits_for_the_driver(desk, survives):
    desk.start()
    desk.run("a", {MEMORY: 50})
    pod = desk.run("b", {MEMORY: 40})
    waiter = desk.kubelet.admit("waiter", {"main": {MEMORY: 60}})
    without_driver(desk)
    desk.reboot()
    desk.start()

    assert set(waiter.held["main"][MEMORY][0]) <= set(desk.kubelet.healthy(MEMORY))
    with pytest.raises(NearfitError, match="waiting for NVML to report the pod's GPUs"):
        desk.bring_back(pod)
    desk.gpus(*([(96, 0), (80, 1)] if survives else [(96, 0)]))
    desk.tick()
    desk.kubelet.start_containers(pod)
    assert gpus_of(pod) == [1 if survives else 0]


def test_while_the_driver_is_away_what_was_known_of_a_gpu_holds(desk):
    desk.numa((0, 129, "0-3", [10]))
    desk.source.inventory = DeviceInventory(1, {0: Device(0, uuid(0), "Unified", None)})
    desk.start(unified_gpu_memory="96Gi")
    pod = desk.run("a", {MEMORY: 96})
    spec = next(desk.host.cdi.glob("*pod-*")).read_bytes()
    without_driver(desk)

    desk.start()
    desk.kubelet.start_containers(pod)

    assert len(desk.kubelet.healthy(HOST)) == 32
    assert next(desk.host.cdi.glob("*pod-*")).read_bytes() == spec


def test_a_slice_can_be_made_to_wait_for_the_toolkits_spec(desk):
    desk.toolkit.unlink()
    desk.start(toolkit_cdi="required")
    desk.run("memory", {HOST: 1})
    with pytest.raises(NearfitError, match="No NVIDIA toolkit CDI spec covers GPU 0"):
        desk.run("a", {MEMORY: 10})


@pytest.mark.parametrize("missing", ["log/containers", "log"])
def test_without_logs_a_running_pod_stays_suspect_and_one_that_never_ran_clears_itself(desk, missing):
    desk.start()
    running = desk.run("running", {MEMORY: 70})
    waiter = desk.kubelet.admit("waiter", {"x": {MEMORY: 20}, "y": {MEMORY: 20}})
    lose_everything(desk)
    shutil.rmtree(desk.host.root / missing)
    desk.start()

    with pytest.raises(Refused):
        desk.kubelet.start_containers(waiter)

    assert desk.state.unaccounted == {running.uid}
