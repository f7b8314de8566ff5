"""Placement counts the larger of what is allocated and what is used."""

import pytest

from nearfit.formats import annotation
from nearfit.model.allocation import SLICES
from nearfit.model.errors import NearfitError
from nearfit.placement.unallocated import MemoryUse
from tests.support.node import GIB, MEMORY
from tests.support.rigs import gpus_of
from tests.support.standin import uuid
from tests.support.waiting import eventually

MIB = 1 << 20


@pytest.mark.parametrize("user", ["a pod over its slice", "a pod with none", "the host", "no process"])
def test_a_pod_is_not_put_where_the_memory_is_already_in_use(rig, user):
    node = rig.start()
    small = rig.run("small", {MEMORY: 8})
    if user == "no process":
        rig.standin.base[0] += " used=70G"
        rig.standin.also()
    else:
        pids = {"a pod over its slice": small.pids["main"], "a pod with none": rig.outsider("other")[1]}
        (rig.host.root / "proc/7").mkdir()
        (rig.host.root / "proc/7/cgroup").write_text("0::/user.slice\n")
        rig.standin.also(f"proc gpu=0 pid={pids.get(user, 7)} mem=70G")
    eventually(lambda: "GPU 0 has more memory in use than is allocated" in str(node.status()["warnings"]))

    assert (gpus_of(small), gpus_of(rig.run("large", {MEMORY: 50}))) == ([0], [1])
    row = node.status()["gpus"][0]
    beyond = 62 if user in ("a pod over its slice", "no process") else 70
    assert (row["assigned_bytes"], row["unbooked_bytes"]) == (8 * GIB, beyond * GIB)
    assert node.series("gpu_memory_assigned_bytes", "gpu")["0"] == 8 * GIB


def test_a_waiter_is_told_of_the_use_and_placed_when_it_ends_with_no_write_meanwhile(desk):
    desk.gpus((80, 0))
    desk.start()
    small = desk.run("small", {MEMORY: 8})
    desk.used = {uuid(0): MemoryUse(70 * GIB, {small.uid: 70 * GIB})}
    large = desk.kubelet.admit("large", {"main": {MEMORY: 50}})
    with pytest.raises(NearfitError, match=r"waiting for room.*best has 10 \(GPU 0 has 62 GiB in use beyond"):
        desk.kubelet.start_containers(large)
    written = (desk.host.state / "checkpoint.json").stat().st_mtime_ns

    desk.used = {uuid(0): MemoryUse(60 * GIB, {small.uid: 60 * GIB})}
    desk.tick()
    assert (desk.host.state / "checkpoint.json").stat().st_mtime_ns == written
    assert annotation.decode(annotation.encode(desk.state, 0)).state.load(uuid(0)).memory == 60 * GIB

    desk.used = {uuid(0): MemoryUse(30 * GIB, {small.uid: 30 * GIB})}
    desk.tick()
    assert large.uid in desk.state.of(SLICES)


def test_one_pods_idle_slice_does_not_cover_anothers_overrun(desk):
    desk.gpus((80, 0))
    desk.start()
    desk.run("idle", {MEMORY: 40})
    greedy = desk.run("greedy", {MEMORY: 10})
    desk.used = {uuid(0): MemoryUse(30 * GIB, {greedy.uid: 30 * GIB})}
    desk.tick()
    assert desk.state.load(uuid(0)).memory == 70 * GIB


def test_neither_a_display_server_nor_a_reading_of_an_ended_pod_costs_any_room(desk):
    desk.gpus((80, 0))
    desk.start()
    desk.kubelet.delete(ended := desk.run("ended", {MEMORY: 70}))
    desk.used = {uuid(0): MemoryUse(70 * GIB + 40 * MIB, {ended.uid: 70 * GIB, None: 30 * MIB})}
    desk.run("all of it", {MEMORY: 80})
    desk.tick()
    assert desk.warnings() == ""


@pytest.mark.parametrize(("used", "lost"), [(500 * MIB, 0), (700 * MIB, GIB)])
def test_use_that_fits_beyond_the_last_whole_gib_costs_no_room(desk, used, lost):
    desk.gpus((80, 0))
    desk.start()
    desk.used = {uuid(0): MemoryUse(used, {None: used}, free=80 * GIB + 600 * MIB - used)}
    desk.tick()
    assert desk.state.load(uuid(0)).memory == lost
