"""GPUs that break and mend, a driver that misbehaves, and what the probes say of it all."""

import os
import re
import signal
import time

import pytest

from nearfit.host.nvml.library import find_library
from nearfit.simulation.kubelet import NotStarted
from tests.support.node import MEMORY, PERCENT, WHOLE
from tests.support.rigs import gpus_of
from tests.support.standin import gpu, uuid
from tests.support.waiting import eventually


def health(rig):
    return list(rig.node.series("gpu_healthy", "gpu").values())


def add_pci_gpu(rig):
    device = rig.host.root / "sys/bus/pci/devices/0000:1b:00.0"
    device.mkdir(parents=True)
    (device / "vendor").write_text("0x10de\n")
    (device / "class").write_text("0x030200\n")


def test_an_xid_takes_one_gpu_and_its_slices_out_until_it_has_been_quiet(rig):
    rig.start(quiet_period="4s")
    doomed, sound = rig.run("doomed", {MEMORY: 50, PERCENT: 10}), rig.run("sound", {MEMORY: 50})

    rig.standin.also("xid gpu=0 code=74")

    eventually(lambda: [len(rig.kubelet.healthy(name)) for name in (MEMORY, PERCENT)] == [79, 100])
    healthy = set(rig.kubelet.healthy(MEMORY))
    assert healthy.isdisjoint(doomed.held["main"][MEMORY][0]) and healthy > set(sound.held["main"][MEMORY][0])
    assert gpus_of(rig.run("new", {MEMORY: 10})) == [1]
    with pytest.raises(NotStarted, match="its GPU 0 is unhealthy: it raised Xid 74"):
        rig.kubelet.start_containers(doomed)
    assert rig.node.is_ready()
    eventually(lambda: len(rig.kubelet.healthy(MEMORY)) == 158)
    rig.kubelet.start_containers(doomed)
    assert gpus_of(doomed) == [0]


@pytest.mark.parametrize(("ignored", "expected"), [({}, [1, 0]), ({"ignored_xids": "79,74"}, [0, 1])])
def test_application_xids_leave_a_gpu_healthy(rig, ignored, expected):
    rig.start(whole_gpus="all", **ignored)
    rig.standin.also(*(f"xid gpu=0 code={code}" for code in (13, 31, 43, 45, 68, 109)), "xid gpu=1 code=79")
    eventually(lambda: len(rig.node.series("gpu_xid_errors_total", "xid")) == 7 and health(rig) == expected)
    eventually(lambda: rig.kubelet.healthy(WHOLE) == [uuid(expected.index(1))])


@pytest.mark.parametrize(
    ("driver", "sickness"), [("550.90", "dbe=1"), ("580.65", "recovery=1"), ("580.65", "remap_failed=1")]
)
@pytest.mark.parametrize("command", ["start", "start_exporter"])
def test_errors_hold_a_gpu_out_until_it_is_reset(rig, command, driver, sickness):
    rig.standin.driver = driver
    rig.standin.describe(gpu(0, extra="sbe=9"), gpu(1, extra=sickness))
    getattr(rig, command)(quiet_period="100ms")
    eventually(lambda: health(rig) == [1, 0])
    # Twelve samples span that many quiet periods.
    rig.node.wait_for_more(12, "gpu_samples_total", "gpu")
    if command == "start":
        rig.node.reconciles(1)
    assert health(rig) == [1, 0]
    rig.standin.describe(gpu(0), gpu(1))
    eventually(lambda: health(rig) == [1, 1])


def test_a_gpu_that_fell_off_the_bus_returns_as_soon_as_it_is_back(rig):
    rig.start()
    rig.standin.also("xid gpu=1 code=79", "lost gpu=1")
    eventually(lambda: "is lost" in rig.node.status()["gpus"][1]["unavailable"])
    eventually(lambda: rig.node.series("gpu_xid_errors_total", "xid"))
    rig.node.reconciles(1)
    rig.standin.also()
    eventually(lambda: len(rig.kubelet.healthy(MEMORY)) == 158)


def test_an_xid_outlasts_a_restart_of_the_plugin_but_not_a_reboot(rig):
    rig.start()
    rig.standin.also("xid gpu=0 code=119")
    eventually(lambda: len(rig.kubelet.healthy(MEMORY)) == 79)
    rig.node.kill()
    rig.start()
    assert (health(rig), len(rig.kubelet.healthy(MEMORY))) == ([0, 1], 79)
    rig.node.kill()
    rig.host.new_boot()
    rig.start()
    assert (health(rig), len(rig.kubelet.healthy(MEMORY))) == ([1, 1], 158)


@pytest.mark.parametrize(
    "flood", [[gpu(0, extra="flood=13"), gpu(1)], [gpu(0), gpu(1), "fail call=nvmlEventSetWait code=999"]]
)
def test_a_flood_of_errors_stops_no_pod_and_fills_no_log(rig, tmp_path, flood):
    calls = tmp_path / "calls"
    rig.start({"NVML_STANDIN_LOG": str(calls)})
    began = time.monotonic()
    rig.standin.describe(*flood)
    rig.node.reconciles(2)

    assert gpus_of(rig.run("a", {MEMORY: 79})) == [0]
    assert health(rig) == [1, 1]
    assert 1 < calls.read_text().count("nvmlEventSetWait") < 2500 * (time.monotonic() - began)
    assert len(rig.node.log.read_text().splitlines()) < 12
    assert rig.node.kill(signal.SIGTERM) == 0


def test_one_gpus_flood_does_not_hide_anothers_xid(rig):
    rig.standin.describe(gpu(0, extra="flood=13"), gpu(1))
    rig.start()
    rig.standin.also("xid gpu=1 code=48")
    eventually(lambda: health(rig) == [1, 0])
    eventually(lambda: rig.node.series("gpu_xid_errors_total", "xid")["13"] > 1000)


@pytest.mark.parametrize("trouble", ["delay call=* ms=600000", "fail call=* code=9"])
@pytest.mark.parametrize("command", ["launch", "start_exporter"])
def test_gpus_without_a_driver_are_not_ready_and_sigterm_is_obeyed(rig, command, trouble):
    add_pci_gpu(rig)
    rig.standin.also(trouble)
    node = getattr(rig, command)()

    eventually(lambda: re.fullmatch("NVML (did not start|has not answered).*\n", node.probe("/readyz")))
    assert node.probe("/healthz") == "ok\n"
    assert node.kill(signal.SIGTERM) == 0


def test_sigterm_is_obeyed_at_any_moment_of_the_start(rig):
    for _ in range(8):
        rig.kubelet.plugins = {}
        node = rig.launch()
        assert rig.kubelet.wait_until(lambda: rig.kubelet.is_served(MEMORY))
        assert node.kill(signal.SIGTERM) == 0
        assert node.log.read_text().endswith("existing allocations are kept\n")


def test_it_is_not_ready_while_no_pod_could_be_placed(rig):
    node = rig.start()
    rig.kubelet.stop()
    eventually(lambda: f"no kubelet is watching {MEMORY}" in node.probe("/readyz"))
    assert node.series("kubelet_watchers", "resource")[MEMORY] == 0
    rig.kubelet.start()
    eventually(node.is_ready)

    moved = (rig.host.root / "cgroup/kubepods").rename(rig.host.root / "moved")
    eventually(lambda: "no kubepods cgroup" in node.probe("/readyz"))
    moved.rename(rig.host.root / "cgroup/kubepods")
    eventually(node.is_ready)

    rig.host.cdi.rename(rig.host.root / "specs")
    rig.host.cdi.touch()
    eventually(lambda: "check --cdi-dir" in node.probe("/readyz"))
    rig.host.cdi.unlink()

    (rig.host.state / ".checkpoint.json.tmp").mkdir()
    with pytest.raises(NotStarted, match="cannot write"):
        rig.run("a", {MEMORY: 1})
    eventually(lambda: "cannot write" in node.probe("/readyz"))
    assert node.probe("/healthz") == "ok\n"
    assert node.series("checkpoint_writes_total", "result")["error"] > 0
    (rig.host.state / ".checkpoint.json.tmp").rmdir()
    eventually(node.is_ready)


def test_a_waiting_instance_is_alive_and_not_ready(rig):
    old, new = rig.start(), rig.launch()
    eventually(lambda: "another nearfit holds" in new.probe("/readyz"))
    url = new.url()
    assert new.probe("/healthz") == "ok\n"
    old.kill(signal.SIGTERM)
    eventually(new.is_ready)
    assert f"serves metrics on {url[7:]}" in new.log.read_text()


def test_nvml_is_found_in_the_hosts_files_through_their_own_links(rig, tmp_path, standin_library):
    root = tmp_path / "host"
    for directory in ("usr/lib64", "etc/alternatives", "opt"):
        (root / directory).mkdir(parents=True)
    (root / "usr/lib64/libnvidia-ml.so.1").symlink_to("/etc/alternatives/ml")
    (root / "etc/alternatives/ml").symlink_to("../../../../opt/libnvidia-ml.so.580")
    (root / "libnvidia-ml.so.1").symlink_to("libnvidia-ml.so.1")
    assert find_library([root]) is None
    rig.start({"LD_LIBRARY_PATH": ""}, driver_roots=f"/no/such,{root}")

    (root / "opt/draft").write_bytes((standin_library / "libnvidia-ml.so.1").read_bytes())
    os.rename(root / "opt/draft", root / "opt/libnvidia-ml.so.580")

    eventually(lambda: len(rig.kubelet.healthy(MEMORY)) == 158)


def test_after_a_restart_no_gpu_is_offered_or_called_healthy_before_it_has_been_read(rig):
    rig.standin.describe(gpu(0), gpu(1, extra="remap_failed=1"))
    rig.start()
    pod = rig.run("a", {MEMORY: 50})
    rig.standin.also("lost gpu=0")
    eventually(lambda: health(rig) == [0, 0])
    rig.node.kill()
    rig.standin.also("fail call=* code=9")

    rig.start()

    assert health(rig) == [0, 0]
    with pytest.raises(NotStarted, match="is unhealthy"):
        rig.kubelet.start_containers(pod)
    rig.node.kill()
    rig.host.new_boot()
    rig.standin.also("delay call=nvmlDeviceGetRemappedRows gpu=1 ms=600000")
    rig.start()
    assert rig.node.series("gpu_available", "gpu") == {"0": 1, "1": 0}


def test_a_quiet_period_outlasts_a_restart_behind_a_graver_fault(rig):
    rig.standin.describe(gpu(0, extra="recovery=3"), gpu(1))
    rig.start()
    rig.standin.also("xid gpu=0 code=74")
    eventually(lambda: "incident" in rig.node.checkpoint()["gpus"][0])
    rig.node.kill()
    rig.standin.describe(gpu(0), gpu(1))
    assert rig.start().status()["gpus"][0]["unavailable"] == "it raised Xid 74"


@pytest.mark.parametrize("call", ["nvmlEventSetCreate", "nvmlDeviceRegisterEvents", "nvmlEventSetWait"])
def test_it_says_when_it_cannot_hear_xids_and_keeps_trying(rig, call):
    rig.standin.also(f"fail call={call} code=999")
    node = rig.start()
    eventually(lambda: "does not pass on the Xids of GPU 0,1" in " ".join(node.status()["warnings"]))
    rig.standin.also()
    eventually(lambda: not node.status()["warnings"])
    rig.standin.also("xid gpu=1 code=79")
    eventually(lambda: health(rig) == [1, 0])


def test_it_is_not_alive_while_its_books_are_stuck(rig, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import nearfit.node.manager.reconciler as p; p._STUCK_SECONDS = 3"
    )
    node = rig.start({"PYTHONPATH": str(tmp_path)})
    assert node.probe("/healthz") == "ok\n"
    os.mkfifo(rig.host.plugins / "kubelet_internal_checkpoint")
    eventually(lambda: "the node's state has not been reconciled" in node.probe("/healthz"))
