"""A whole GPU has one holder at a time, and a held ID stays listed."""

import asyncio
import builtins
import os
import shutil

import pytest

from nearfit._proto.deviceplugin import api_pb2 as api
from nearfit.model.allocation import WHOLE_GPUS
from nearfit.placement.unallocated import MemoryUse
from nearfit.simulation.kubelet import NotStarted
from tests.support.node import GIB, HOST, MEMORY, WHOLE
from tests.support.rigs import force_delete, gpus_of, is_held_back
from tests.support.standin import uuid


def holders(desk):
    return set(desk.state.of(WHOLE_GPUS))


def prefer(desk, *indexes):
    request = api.PreferredAllocationRequest()
    request.container_requests.add(available_deviceIDs=map(uuid, indexes), allocation_size=1)
    return list(
        asyncio.run(desk.whole.GetPreferredAllocation(request, None)).container_responses[0].deviceIDs
    )


@pytest.fixture
def lingering(desk, runtime):
    desk.start(whole_gpus="0")
    pod = desk.run("old", {WHOLE: 1})
    desk.tick()
    force_delete(desk, pod)
    return pod


@pytest.mark.parametrize("ask", [{WHOLE: 1}, {WHOLE: 1, HOST: 1}], ids=["alone", "with host memory"])
@pytest.mark.parametrize("meanwhile", ["nothing", "a restart"])
def test_a_newcomer_waits_until_a_force_deleted_pod_has_ended(desk, lingering, ask, meanwhile):
    new = desk.kubelet.admit("new", {"main": ask})
    desk.tick(60) if meanwhile == "nothing" else desk.start()
    assert is_held_back(desk, new)
    assert f"pod {lingering.uid} still has processes on GPU 0" in desk.state.all_waiting[new.uid]
    assert holders(desk) == {lingering.uid}

    desk.host.remove_pod(lingering.uid)
    desk.tick()

    assert not is_held_back(desk, new)
    assert (gpus_of(new), holders(desk), desk.state.all_waiting) == ([0], {new.uid}, {})


def test_a_gate_stays_open_while_we_are_down_comes_back_if_deleted_and_goes_with_its_pod(desk, lingering):
    new = desk.kubelet.admit("new", {"main": {WHOLE: 1}}, init={"fetch": {WHOLE: 1}})
    desk.host.remove_pod(lingering.uid)
    desk.tick()
    desk.stop()
    assert not is_held_back(desk, new)

    shutil.rmtree(desk.host.cdi)
    desk.start()
    assert not is_held_back(desk, new)

    desk.kubelet.delete(new)
    desk.tick()
    assert not list(desk.host.cdi.glob("nearfit-gate-*"))


def test_a_gate_opens_only_once_the_checkpoint_has_its_holder(desk, lingering):
    new = desk.kubelet.admit("new", {"main": {WHOLE: 1}})
    desk.host.remove_pod(lingering.uid)
    (obstacle := desk.host.state / ".checkpoint.json.tmp").mkdir()
    desk.tick(3)
    assert is_held_back(desk, new)
    obstacle.rmdir()
    desk.tick()
    assert not is_held_back(desk, new)


def test_of_two_newcomers_only_the_one_that_the_kubelet_still_has_gets_the_gpu(desk, lingering):
    second = desk.kubelet.admit("second", {"main": {WHOLE: 1}})
    desk.tick()
    force_delete(desk, second)
    third = desk.kubelet.admit("third", {"main": {WHOLE: 1}})
    desk.host.remove_pod(lingering.uid)
    desk.tick()
    assert (is_held_back(desk, second), is_held_back(desk, third)) == (True, False)


def test_a_pod_that_follows_one_that_has_just_ended_does_not_wait(desk, lingering):
    desk.host.remove_pod(lingering.uid)
    assert not is_held_back(desk, desk.kubelet.admit("new", {"main": {WHOLE: 1}}, init={"a": {WHOLE: 1}}))


def test_a_holder_that_the_node_has_not_seen_yet_is_waited_for(desk, runtime):
    desk.start(whole_gpus="0")
    force_delete(desk, desk.run("old", {WHOLE: 1}))
    desk.now += 30
    assert is_held_back(desk, desk.kubelet.admit("new", {"main": {WHOLE: 1}}))


def test_without_cdi_the_newcomer_is_refused(desk, runtime):
    runtime.config["enableCDI"] = False
    runtime.with_nvidias_runtime("nvidia")
    desk.start(whole_gpus="0")
    old = desk.run("old", {WHOLE: 1})
    desk.tick()
    force_delete(desk, old)
    with pytest.raises(NotStarted, match=f"pod {old.uid} still has processes"):
        desk.kubelet.admit("new", {"main": {WHOLE: 1}})
    desk.host.remove_pod(old.uid)
    assert gpus_of(desk.run("next", {WHOLE: 1})) == [0]


def test_allocate_opens_nothing_but_cgroups(desk, lingering, monkeypatch):
    opened = []
    for module, name in ((builtins, "open"), (os, "open"), (os, "stat"), (os, "listdir")):
        real = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda path, *a, _f=real, **k: opened.append(path) or _f(path, *a, **k)
        )
    request = api.AllocateRequest(container_requests=[{"devices_ids": [uuid(0)]}])
    reply = desk.kubelet.plugins[WHOLE].stub.Allocate(request, timeout=1).container_responses[0]
    monkeypatch.undo()
    ours = [path for path in map(os.fsdecode, opened) if path.startswith(str(desk.host.root))]
    assert ours and all(path.startswith(str(desk.host.root / "cgroup")) for path in ours)
    assert len(reply.cdi_devices) == 2


def test_a_gpu_that_nobody_uses_is_preferred(desk, runtime):
    desk.gpus((80, 0), (80, 0), (80, 0))
    desk.start(whole_gpus="all")
    force_delete(desk, old := desk.run("old", {WHOLE: 1}))
    desk.used = {uuid(1): MemoryUse(5 * GIB, {None: 5 * GIB})}
    desk.tick()
    assert (gpus_of(old), prefer(desk, 0, 1, 2), prefer(desk, 0, 1)) == ([0], [uuid(2)], [uuid(1)])


@pytest.mark.parametrize("checkpoint", ["kept", "lost"])
def test_a_held_id_stays_listed_after_its_gpu_leaves_the_pool_until_its_pod_ends(desk, checkpoint):
    desk.start(whole_gpus="all")
    pod = desk.run("a", {WHOLE: 1})
    desk.tick()
    if checkpoint == "lost":
        (desk.host.state / "checkpoint.json").unlink()

    desk.start(whole_gpus="none")
    desk.kubelet.write_checkpoint()
    desk.tick()

    assert (desk.kubelet.healthy(WHOLE), len(desk.kubelet.healthy(MEMORY))) == ([uuid(0)], 80)
    assert not is_held_back(desk, pod)
    force_delete(desk, pod)
    with pytest.raises(NotStarted, match="out of use"):
        desk.kubelet.admit("b", {"main": {WHOLE: 1}})
    desk.host.remove_pod(pod.uid)
    desk.tick()
    assert (desk.kubelet.healthy(WHOLE), len(desk.kubelet.healthy(MEMORY))) == ([], 160)
