"""The pin under the systemd cgroup driver."""

import subprocess
import sys

import pytest

from nearfit.host import systemd as client
from nearfit.host.cgroups import Cgroups
from nearfit.model.allocation import QRM
from nearfit.node.enforcers import systemd_pins
from nearfit.node.enforcers.qrm_pins import BoundPodPins
from tests.support.node import HOST, MEMORY
from tests.support.qrm import BOUND, admit_at_desk
from tests.support.systemd import Systemd

LIMITS = {MEMORY: 50, HOST: 4}


@pytest.fixture
def systemd(desk):
    top = desk.host.root / "cgroup/kubepods.slice"
    top.mkdir()
    desk.host.cgroup = lambda uid: top / f"kubepods-pod{uid.replace('-', '_')}.slice"
    server = Systemd(desk.host)
    yield server
    server.close()


def mems_after_reapplying(desk, systemd, pod):
    systemd.reapply(desk.host.cgroup(pod.uid))
    return desk.mems(pod)


def test_the_pin_survives_when_systemd_reapplies_the_slice(desk, systemd):
    desk.numa((0, 65, "0-3", [10, 21]), (9, 65, "4-7", [21, 10]))
    desk.gpus((80, 0), (80, 9))
    desk.start()

    pods = [desk.run(name, LIMITS) for name in "ab"]

    assert sorted(mems_after_reapplying(desk, systemd, pod) for pod in pods) == ["0", "9"]
    assert "systemd" not in desk.warnings()


def test_systemd_is_called_again_only_for_a_pin_that_has_changed(desk, systemd):
    desk.start()
    pod = desk.run("a", LIMITS)
    desk.run("unpinned", {MEMORY: 1})
    pinned = desk.mems(pod)
    desk.tick(4)
    assert systemd.connections == 1

    systemd.allowed[desk.host.cgroup(pod.uid).name] = [0, 1]
    assert mems_after_reapplying(desk, systemd, pod) == "0,1"
    desk.tick(4)

    assert (mems_after_reapplying(desk, systemd, pod), systemd.connections) == (pinned, 2)


def test_a_pin_that_an_earlier_release_only_wrote_is_set_in_systemd(desk, systemd):
    desk.start()
    pod = desk.run("a", LIMITS)
    pinned = desk.mems(pod)
    systemd.allowed.clear()

    desk.start()

    assert mems_after_reapplying(desk, systemd, pod) == pinned != ""


def test_nothing_is_left_in_systemd_for_a_slice_that_has_just_ended(desk, systemd):
    systemd.transient = False
    (made_up := desk.host.cgroup("ended")).mkdir()
    client.set_allowed_memory_nodes(desk.host.root / "proc/1/root", made_up, {0}, 20)
    assert (systemd.connections, systemd.allowed, made_up.exists()) == (1, {}, False)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("absent", "No such file or directory"),
        ("silent", "it is slow or does not answer"),
        ("chatty", "it is slow or does not answer"),
        ("hangs-up", "it closed the connection"),
        ("refuses", "it refused the connection"),
        ("too-old", "Cannot set property AllowedMemoryNodes"),
    ],
)
def test_a_pod_starts_on_the_direct_write_while_systemd_fails(desk, systemd, monkeypatch, fault, cause):
    monkeypatch.setattr(systemd_pins, "_PERIOD_SECONDS", 0)
    desk.start()
    with monkeypatch.context() as broken:
        systemd.fault = fault
        if fault == "absent":
            broken.setattr(client, "SOCKET", "nothing")
        if fault in ("silent", "chatty"):
            broken.setattr(systemd_pins, "_WAIT_SECONDS", 0.2)
        pod = desk.run("a", LIMITS)
    pinned = desk.mems(pod)
    assert pinned in ("0", "1") and cause in desk.warnings()

    systemd.fault = None
    desk.tick(4)

    assert mems_after_reapplying(desk, systemd, pod) == pinned
    assert "systemd" not in desk.warnings()


def test_a_stuck_systemd_is_waited_for_once_and_not_for_each_pod(desk, systemd, monkeypatch):
    monkeypatch.setattr(systemd_pins, "_WAIT_SECONDS", 0.5)
    monkeypatch.setattr(systemd_pins, "_PERIOD_SECONDS", 600)
    systemd.fault = "silent"
    desk.start()

    pods = [desk.run(name, {HOST: 1}) for name in "abc"]
    desk.tick(4)

    assert all(map(desk.mems, pods)) and systemd.connections == 1
    assert desk.warnings().count("Pins cannot be set in systemd") == 1


def test_a_slow_systemd_is_not_waited_for_pod_after_pod(desk, systemd, monkeypatch):
    monkeypatch.setattr(systemd_pins, "_WAIT_SECONDS", 0.5)
    monkeypatch.setattr(systemd_pins, "_PERIOD_SECONDS", 600)
    systemd.fault = "slow"
    desk.start()

    pods = [desk.run(name, {HOST: 1}) for name in "abcde"]

    assert all(map(desk.mems, pods)) and systemd.connections <= 2


def bound_pod_pins(desk):
    pins = BoundPodPins(desk.host.root / "proc/1/root", Cgroups(desk.host.root / "cgroup"))
    return lambda: list(pins.apply(desk.state))


def test_a_pod_is_pinned_in_systemd_for_as_long_as_qrm_has_bound_it(desk, systemd):
    desk.start()
    apply = bound_pod_pins(desk)
    bound, shared = (desk.run(name, {MEMORY: 1}) for name in "ab")
    admit_at_desk(desk, bound.uid, BOUND, [1])
    admit_at_desk(desk, shared.uid)
    systemd.fault = "hangs-up"
    assert "closed the connection" in apply()[0]
    systemd.fault = None

    assert apply() == []
    assert [mems_after_reapplying(desk, systemd, pod) for pod in (bound, shared)] == ["1", ""]
    assert (apply(), systemd.connections) == ([], 2)

    desk.manager.update(lambda transaction: transaction.release(QRM, [bound.uid]))
    apply()
    assert mems_after_reapplying(desk, systemd, bound) == "0,1"
    assert (apply(), systemd.connections) == ([], 3)


def test_the_device_plugins_pin_stays_when_qrm_removes_the_pod(desk, systemd):
    desk.start()
    apply = bound_pod_pins(desk)
    pod = desk.run("a", LIMITS)
    pinned = desk.mems(pod)
    admit_at_desk(desk, pod.uid, BOUND, [int(pinned)])
    apply()

    desk.manager.update(lambda transaction: transaction.release(QRM, [pod.uid]))
    apply()

    assert mems_after_reapplying(desk, systemd, pod) == pinned


def test_under_cgroupfs_systemd_is_left_alone(desk):
    server = Systemd(desk.host)
    desk.start()
    assert desk.mems(desk.run("a", LIMITS)) and server.connections == 0
    server.close()


def test_the_d_bus_library_is_not_imported_at_start():
    script = "import sys, nearfit.cli.node; sys.exit('jeepney' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
