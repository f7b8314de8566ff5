"""Xids by their class, and GPUs that are held until they have been reset."""

import os
import shutil
import signal

import psutil
import pytest

from nearfit.config.node import load_settings
from nearfit.host.gpus import Reading, Xid
from nearfit.host.inventory import Inventory
from nearfit.model.state import NodeState
from tests.support.node import MEMORY, nearfit
from tests.support.standin import gpu, uuid
from tests.support.waiting import eventually

NEED_A_RESET = [46, 62, 64, 79, 95, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158]
HARMLESS = [8, 11, 13, 31, 32, 43, 45, 63, 68, 69, 92, 94, 109, 121, 137]
DAY = 86400


def raise_xid(desk, code, index=0):
    xid = Xid(uuid(index), code)
    desk.source.xids = {**desk.source.xids, xid: desk.source.xids.get(xid, 0) + 1}
    desk.tick()


def restart(desk, **flags):
    """The driver does not repeat an Xid for a later process."""
    desk.source.xids = {}
    desk.start(**flags)


def faults(desk):
    return [gpu.fault.partition(", and")[0] for gpu in desk.state.machine.gpus]


def load_module(host):
    """The old directory is kept, since this file system might reuse its inode and sysfs does not."""
    module = host.root / "sys/module/nvidia"
    if module.exists():
        module.rename(host.root / f"unloaded-{module.stat().st_ino}")
    module.mkdir(parents=True)


def clear_hold(host, name):
    return nearfit("clear-hold", name, env=os.environ | {"NEARFIT_STATE_DIR": str(host.state)})


def health(rig):
    return list(rig.node.series("gpu_healthy", "gpu").values())


@pytest.mark.parametrize("code", NEED_A_RESET)
def test_neither_time_nor_a_restart_ends_the_hold_for_a_reset(desk, code):
    load_module(desk.host)
    desk.start()
    raise_xid(desk, code)
    desk.tick(DAY)
    assert faults(desk) == [f"it raised Xid {code}", ""]
    restart(desk)
    desk.tick(DAY)
    assert faults(desk) == [f"it raised Xid {code}", ""]
    assert len(desk.kubelet.healthy(MEMORY)) == 80


def test_one_tenants_bug_does_not_stop_its_neighbours_restart(desk):
    desk.start()
    neighbour = desk.run("neighbour", {MEMORY: 10})
    for code in HARMLESS:
        raise_xid(desk, code)
        assert faults(desk) == ["", ""]
    desk.kubelet.start_containers(neighbour)


@pytest.mark.parametrize(
    ("ignored", "code", "at_once", "next_day"),
    [
        ("catalog,109", 74, True, False),
        ("catalog,109", 999, True, False),
        ("catalog", 109, True, True),
        ("catalog,119", 119, False, False),
        ("Catalog, 119", 63, False, False),
        ("all", 119, False, False),
        ("none", 13, True, False),
        ("none", 119, True, True),
        ("119", 63, True, False),
    ],
)
def test_ignored_xids_wins_and_a_list_replaces_the_default(desk, ignored, code, at_once, next_day):
    desk.start(ignored_xids=ignored)
    raise_xid(desk, code)
    assert bool(faults(desk)[0]) == at_once
    desk.tick(DAY)
    assert bool(faults(desk)[0]) == next_day


def test_ignoring_an_xid_lifts_a_hold_that_only_it_caused(desk):
    desk.start()
    for code, index in ((119, 0), (119, 1), (95, 1)):
        raise_xid(desk, code, index)
    assert faults(desk) == ["it raised Xid 119", "it raised Xid 95,119"]
    restart(desk, ignored_xids="catalog,119")
    assert faults(desk) == ["", "it raised Xid 95"]


@pytest.mark.parametrize("while_down", [False, True])
@pytest.mark.parametrize("remedy", [load_module, lambda host: host.new_boot()], ids=["reload", "reboot"])
def test_a_driver_reload_or_a_reboot_ends_the_hold(desk, remedy, while_down):
    load_module(desk.host)
    desk.start()
    raise_xid(desk, 119)
    remedy(desk.host)
    restart(desk) if while_down else desk.tick()
    assert faults(desk) == ["", ""]
    raise_xid(desk, 119)
    restart(desk)
    assert faults(desk) == ["it raised Xid 119", ""]


def test_a_module_that_cannot_be_seen_is_no_reload(desk):
    load_module(desk.host)
    desk.start()
    raise_xid(desk, 119)
    shutil.rmtree(desk.host.root / "sys/module")
    restart(desk)
    assert faults(desk) == ["it raised Xid 119", ""]


@pytest.mark.parametrize(("code", "fault"), [(79, ""), (119, "it raised Xid 119")])
def test_a_return_from_being_lost_ends_only_the_hold_for_falling_off_the_bus(desk, code, fault):
    desk.start()
    raise_xid(desk, code)
    desk.source.readings = {uuid(0): Reading(uuid(0), desk.now, fault="it is lost", lost=True)}
    desk.manager.reconcile()
    desk.tick()
    assert faults(desk)[0] == fault


def test_the_hold_outlasts_a_lost_checkpoint_and_the_loss_of_its_own_directory(desk):
    desk.start()
    raise_xid(desk, 119)
    shutil.rmtree(desk.host.state / "holds")
    desk.tick()
    (desk.host.state / "checkpoint.json").unlink()
    (desk.host.state / f"holds/{uuid(1)}.json").write_bytes(b'{"xids":[1')
    restart(desk)
    assert faults(desk) == ["it raised Xid 119", ""]


def test_a_hold_that_cannot_be_saved_still_holds_and_is_saved_later(desk):
    desk.start()
    (desk.host.state / "holds").touch()
    raise_xid(desk, 119)
    desk.tick(DAY)
    assert faults(desk)[0] and f"The hold on {uuid(0)} cannot be saved: File exists" in desk.warnings()
    (desk.host.state / "holds").unlink()
    desk.tick()
    assert "cannot be saved" not in desk.warnings()
    restart(desk)
    assert faults(desk) == ["it raised Xid 119", ""]


def test_a_read_only_inventory_sees_the_holds_and_changes_none(desk):
    desk.start()
    raise_xid(desk, 119)
    files = {file: file.read_bytes() for file in (desk.host.state / "holds").iterdir()}
    desk.source.xids = {Xid(uuid(1), 95): 1}
    onlooker = Inventory(load_settings(desk.flags, {}), desk.source, lambda: desk.now, read_only=True)
    assert all(gpu.fault for gpu in onlooker.machine(NodeState()).gpus)
    desk.host.new_boot()
    assert not any(gpu.fault for gpu in onlooker.machine(NodeState()).gpus)
    assert files == {file: file.read_bytes() for file in (desk.host.state / "holds").iterdir()}


def test_doctor_names_a_hold_and_changes_none(rig):
    rig.start()
    rig.standin.also("xid gpu=0 code=119")
    eventually(lambda: health(rig) == [0, 1])
    rig.node.kill()

    def doctor():
        flags = (f"--{key}={value}" for key, value in rig.flags.items())
        return " ".join(nearfit("doctor", *flags, env=os.environ | rig.standin.env).stdout.split())

    assert "GPU 0 is unhealthy: it raised Xid 119" in doctor()
    rig.host.new_boot()
    assert "Version 580.65.06, with 2 GPUs." in (said := doctor()) and "Xid 119" not in said
    assert (rig.host.state / f"holds/{uuid(0)}.json").exists()


@pytest.mark.parametrize("command", ["start", "start_exporter"])
def test_the_command_ends_a_hold_that_outlasted_nvmls_restart_and_ours(rig, command):
    load_module(rig.host)
    start = getattr(rig, command)
    start(quiet_period="100ms")
    eventually(lambda: all(rig.node.series("gpu_samples_total", "gpu").values()))
    rig.standin.also("xid gpu=0 code=119", "xid gpu=1 code=95")
    eventually(lambda: health(rig) == [0, 0])
    [probe] = psutil.Process(rig.node.child.pid).children()
    probe.send_signal(signal.SIGKILL)
    eventually(lambda: rig.node.series("nvml_starts_total") == {(): 2})
    samples = rig.node.series("gpu_samples_total", "gpu")["0"]
    eventually(lambda: rig.node.series("gpu_samples_total", "gpu")["0"] > samples + 15)
    assert health(rig) == [0, 0]
    rig.node.kill()
    start()
    assert health(rig) == [0, 0]

    assert f"Cleared the hold on {uuid(1)} for Xid 95." in clear_hold(rig.host, 1).stdout
    eventually(lambda: health(rig) == [0, 1])
    rig.node.kill()
    by_index = clear_hold(rig.host, 0)
    assert by_index.returncode == 1 and f"Name a held GPU by its UUID: {uuid(0)}." in by_index.stderr
    assert clear_hold(rig.host, uuid(0).lower()).returncode == 0
    start()
    eventually(lambda: health(rig) == [1, 1])


def test_another_driver_version_is_a_reload(rig):
    rig.start()
    rig.standin.also("xid gpu=0 code=119")
    eventually(lambda: health(rig) == [0, 1])
    rig.node.kill()
    rig.standin.driver = "580.82.07"
    rig.standin.also()
    rig.start()
    eventually(lambda: len(rig.kubelet.healthy(MEMORY)) == 158)


def test_the_command_says_why_it_has_nothing_to_clear(rig):
    def refusal(name):
        result = clear_hold(rig.host, name)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
        return result.stderr

    assert "no node or exporter is running" in refusal(0)
    rig.standin.describe(gpu(0), gpu(1, extra="recovery=1"))
    rig.start()
    eventually(lambda: health(rig) == [1, 0])
    assert "GPU 0 has no hold to clear. It is healthy." in refusal(0)
    assert "It is unhealthy, because the driver asks for its reset" in refusal(uuid(1))
    assert "there is no GPU '../checkpoint'. Give an index or a UUID. This node has: 0, 1." in refusal(
        "../checkpoint"
    )


def test_an_instance_that_waited_for_the_lock_sees_the_holds_made_meanwhile(desk):
    desk.start()
    standby = Inventory(load_settings(desk.flags, {}), desk.source, lambda: desk.now)
    raise_xid(desk, 119)
    desk.source.xids = {}
    assert "it raised Xid 119" in standby.machine(NodeState()).gpus[0].fault
