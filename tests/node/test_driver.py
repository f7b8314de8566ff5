"""A driver that is too old, or that lacks some of the GPUs on the PCI bus."""

import json
import os
import re

import pytest

from nearfit.config.node import load_settings
from nearfit.host.gpus import Device, DeviceInventory, GpuSource
from nearfit.host.inventory import Inventory
from nearfit.host.nvml.source import NvmlGpus
from nearfit.model.drivers import driver_problem, garbles_processes
from nearfit.model.machine import MissingGpus
from nearfit.model.state import NodeState
from nearfit.runtime.tasks import TaskRunner
from tests.support.node import GIB, MEMORY, nearfit
from tests.support.standin import gpu, uuid
from tests.support.waiting import eventually

VGA = {"class": "0x030000"}
SECOND = "0000:1c:00.0"


def plug(sys_root, address, driver="nvidia", **files):
    device = sys_root / "bus/pci/devices" / address
    device.mkdir(parents=True)
    for name, text in ({"vendor": "0x10de", "class": "0x030200", "device": "0x2330"} | files).items():
        (device / name).write_text(f"{text}\n")
    if driver:
        (device / "driver").symlink_to(f"../../../bus/pci/drivers/{driver}")


def plug_gpus(rig, count):
    for index in range(count):
        plug(rig.host.root / "sys", f"0000:{0x1B + index:02x}:00.0")


def missing(sys_root, inventory, **flags):
    source = GpuSource(1)
    source.inventory = inventory
    settings = load_settings({"sys-root": str(sys_root), "state-dir": str(sys_root), **flags}, {})
    return Inventory(settings, source).machine(NodeState()).missing


def inventory_of(count, bus_id="00000000:1B:00.0", **more):
    return DeviceInventory(count, {0: Device(0, uuid(0), "Test", GIB, bus_id=bus_id)}, **more)


def driver_findings(rig, *args):
    rig.prepare({})
    flags = (f"--{key}={value}" for key, value in rig.flags.items())
    result = nearfit("doctor", "-o", "json", *flags, *args, env=os.environ | rig.standin.env)
    checks = json.loads(result.stdout)["checks"]
    return [(c["result"], c["message"]) for c in checks if c["check"] == "driver" and c["result"] != "ok"]


@pytest.mark.parametrize(
    ("other", "count"),
    [
        pytest.param({}, 1, id="bound to nvidia"),
        pytest.param(VGA | {"device": "0x128b"}, 1, id="a display card that is bound to nvidia"),
        pytest.param({"driver": None, "device": "0x20b0"}, 1, id="its probe failed"),
        pytest.param({"driver": None} | VGA, 1, id="a display card like the one that works"),
        pytest.param({"driver": None, "device": "0x128b"} | VGA, 0, id="an unsupported display card"),
        pytest.param({"driver": "vfio-pci"}, 0, id="passed through"),
        pytest.param({"driver": "nouveau"}, 0, id="another driver"),
        pytest.param({"physfn": ""}, 0, id="a virtual function"),
        pytest.param({"driver": None, "class": "0x068000"}, 0, id="an NVSwitch"),
        pytest.param({"driver": None, "class": "0x040300"}, 0, id="audio"),
        pytest.param({"driver": None, "vendor": "0x1a03"}, 0, id="another vendor"),
    ],
)
def test_only_a_gpu_that_the_driver_should_have_is_missing(tmp_path, other, count):
    plug(tmp_path, "0000:1b:00.0")
    plug(tmp_path, SECOND, **other)
    assert missing(tmp_path, inventory_of(1)) == MissingGpus(count, (SECOND,) * count)


def test_a_gpu_that_is_accounted_for_in_another_way_is_not_missing(tmp_path):
    plug(tmp_path, "0000:1b:00.0")
    plug(tmp_path, SECOND)
    assert missing(tmp_path, DeviceInventory()) is missing(tmp_path, inventory_of(2)) is None
    assert missing(tmp_path, inventory_of(1), **{"gpu-backend": "simulated"}) is None
    assert missing(tmp_path, inventory_of(2, unreadable={1: "it is lost"})).count == 0
    assert missing(tmp_path, inventory_of(1, bus_id="")).count == 1
    assert missing(tmp_path, DeviceInventory(0)).count == 2
    plug(tmp_path, "10000:01:00.0")
    assert missing(
        tmp_path, inventory_of(2, "00010000:01:00.0", unreadable={1: "it is lost"})
    ).describe() == (f"1 GPU on the PCI bus is missing from the driver, among 0000:1b:00.0, {SECOND}.")


def test_missing_gpus_show_everywhere_and_the_others_are_offered(rig):
    plug_gpus(rig, 8)
    rig.standin.describe(*map(gpu, range(6)))
    text = "2 GPUs on the PCI bus are missing from the driver, at 0000:21:00.0, 0000:22:00.0."
    assert driver_findings(rig) == driver_findings(rig, "--exporter") == [("fault", text)]

    exporter = rig.start_exporter().ready()
    eventually(lambda: exporter.series("gpus_missing") == {(): 2})
    assert text in " ".join(nearfit("top", "--once", "--state-dir", rig.host.state).stdout.split())

    node = rig.start(whole_gpus="7")
    eventually(lambda: len(rig.kubelet.healthy(MEMORY)) == 6 * 79)
    assert any(warning.startswith(text) for warning in node.status()["warnings"])
    assert node.series("gpus_missing") == {(): 2}


@pytest.mark.parametrize("command", ["launch", "start_exporter"])
@pytest.mark.parametrize(("driver", "count"), [(None, 1), ("vfio-pci", 0)])
def test_without_nvml_the_only_gpu_is_missing_unless_it_is_passed_through(rig, command, driver, count):
    plug(rig.host.root / "sys", SECOND, driver)
    rig.standin.also("fail call=* code=9")
    getattr(rig, command)()
    assert eventually(lambda: rig.node.series("gpus_missing")) == {(): count}
    eventually(lambda: rig.node.is_ready() == (not count))


def test_a_gpu_that_the_driver_excludes_on_purpose_is_not_missing(rig, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import pynvml as n\n"
        "n.nvmlGetExcludedDeviceCount = lambda: 1\n"
        "pci = n.nvmlPciInfo_t(busId=b'00000000:1D:00.0')\n"
        "n.nvmlGetExcludedDeviceInfoByIndex = lambda index: n.c_nvmlExcludedDeviceInfo_t(pci=pci)\n"
    )
    plug_gpus(rig, 3)
    node = rig.start_exporter({"PYTHONPATH": str(tmp_path)})
    assert eventually(lambda: node.series("gpus_missing")) == {(): 0}


def test_a_missing_gpu_is_found_when_it_comes_back(rig, monkeypatch):
    plug_gpus(rig, 3)
    for name, value in rig.standin.env.items():
        monkeypatch.setenv(name, value)
    source = NvmlGpus(0.05, timeout=3)
    inventory = Inventory(load_settings(rig.flags, {}), source)
    source.start(tasks := TaskRunner())
    try:
        eventually(lambda: inventory.machine(NodeState()).missing == MissingGpus(1, ("0000:1d:00.0",)))
        rig.standin.describe(*map(gpu, range(3)))
        eventually(lambda: inventory.machine(NodeState()).missing == MissingGpus(0, ()), 60)
    finally:
        tasks.stop()


@pytest.mark.parametrize(
    ("version", "supported", "garbled"),
    [
        ("470.256.02", False, False),
        ("530.41.03", False, False),
        ("535.43.02", False, True),
        ("535.98", False, True),
        ("535.104.05", True, False),
        ("550.54", True, False),
        ("simulated", True, False),
        ("", True, False),
    ],
)
def test_driver_versions_compare_as_numbers(version, supported, garbled):
    assert (not driver_problem(version), garbles_processes(version)) == (supported, garbled)


@pytest.mark.parametrize(("version", "result"), [("535.54.03", "fault"), ("525.147.05", "warning")])
def test_doctor_and_status_name_a_driver_that_is_too_old(rig, version, result):
    rig.standin.driver = version
    rig.standin.also()
    [(found, message)] = driver_findings(rig)
    assert found == result and message.startswith(f"Driver {version} ")
    node = rig.start()
    eventually(lambda: f"{message} Upgrade the driver to 535.104.05 or newer." in node.status()["warnings"])


def test_dcgms_xid_series_has_the_code_and_its_name(rig):
    node = rig.start_exporter(dcgm_names="true")

    def series():
        return node.series("DCGM_FI_DEV_XID_ERRORS", "gpu", "err_code", "err_msg")

    eventually(lambda: series() == {("0", "0", "No Error"): 0, ("1", "0", "No Error"): 0})
    for code, name in {
        79: "GPU has fallen off the bus",
        75: "CE6: Unknown Error",
        500: "Unknown Error",
    }.items():
        rig.standin.also(f"xid gpu=1 code={code}")
        expected = {("0", "0", "No Error"): 0, ("1", str(code), name): code}
        eventually(lambda expected=expected: series() == expected)
    assert set(re.findall(r"^(\w+){.*err_code", node.get("/metrics"), re.MULTILINE)) == {
        "DCGM_FI_DEV_XID_ERRORS"
    }
