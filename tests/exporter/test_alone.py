"""`nearfit exporter` beside another plugin."""

import re
import signal
from itertools import pairwise
from pathlib import Path

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from nearfit.exporter.dcgm import SERIES
from tests.support.node import GIB
from tests.support.pod_resources import PodResourcesServer
from tests.support.standin import gpu, uuid
from tests.support.waiting import eventually


@pytest.fixture
def kubelet(rig):
    server = PodResourcesServer(rig.host.root / "kubelet")
    yield server
    server.close()


def test_it_learns_whole_gpus_and_replicas_and_shows_each_pods_own_use(rig, kubelet):
    rig.standin.describe(gpu(0), gpu(1), gpu(2, extra="minor=7"), gpu(3))
    pids = {name: rig.outsider(name)[1] for name in ("a", "b", "c", "whole", "gke", "hami", "stray")}
    kubelet.allocatable = [f"{uuid(0)}::{n}" for n in range(4)]
    for n, name in enumerate("abc"):
        kubelet.assign(name, f"{uuid(0)}::{n}", resource="nvidia.com/gpu.shared")
    kubelet.assign("whole", uuid(1), uuid(1))
    kubelet.assign("gke", "nvidia7")
    kubelet.assign("hami", f"{uuid(1)}-4")
    kubelet.assign("stray", "0000:3b:00.2", resource="nvidia.com/hostdev")
    load = {"a": (0, 50), "b": (0, 21), "hami": (3, 5), "stray": (3, 5)}
    rig.standin.also(*(f"proc gpu={g} pid={pids[name]} mem=1G sm={sm}" for name, (g, sm) in load.items()))
    series = rig.start_exporter().series

    busy = {"a": 0.5, "b": 0.21, "c": 0, "whole": 0, "gke": 0, "hami": 0.05, "stray": 0.05}
    eventually(lambda: series("container_gpu_utilization_ratio", "pod") == busy)
    assert series("gpu_utilization_ratio", "gpu")["0"] == 0.71
    assert series("container_gpu_granted", "pod") == {
        "a": 1,
        "b": 1,
        "c": 1,
        "whole": 1,
        "gke": 1,
        "stray": 0,
    }
    assert series("container_gpu_memory_limit_bytes", "pod", "gpu") == {
        ("whole", "1"): 80 * GIB,
        ("gke", "2"): 80 * GIB,
    }
    assert series("gpu_compute_assigned_ratio", "gpu") == {"0": 0.75, "1": 1, "2": 1}
    assert series("container_gpu_compute_assigned_ratio", "pod")["a"] == 0.25
    assert set(series("source_up", "source").values()) == {1}
    assert not series("numa_memory_assigned_bytes", "numa")


def test_it_writes_nothing_but_its_socket_and_runs_without_even_that(rig, kubelet):
    rig.outsider("a")
    rig.numa((0, 8, "0", [10]))

    def files():
        return {path: path.lstat().st_mtime_ns for path in rig.host.root.rglob("*") if path.suffix != ".log"}

    before = files()
    node = rig.start_exporter(state_dir="/dev/null/state")
    eventually(lambda: node.series("gpu_power_watts", "gpu"))
    assert node.is_ready() and node.kill(signal.SIGTERM) == 0
    assert files() == before


def test_a_reply_over_grpcs_default_limit_is_read(rig, kubelet):
    rig.outsider("a")
    kubelet.assign("crowd", *(f"{n:0100}" for n in range(45_000)), resource="example.com/unit")
    kubelet.assign("a", uuid(0))
    rig.start_exporter()
    eventually(lambda: rig.node.series("container_gpu_granted", "pod") == {"a": 1})


def test_when_the_kubelet_refuses_use_is_still_shown_and_its_rate_limit_is_respected(rig, kubelet):
    kubelet.refusal = grpc.StatusCode.RESOURCE_EXHAUSTED
    kubelet.assign("a", uuid(0))
    rig.standin.also(f"proc gpu=0 pid={rig.outsider('a')[1]} mem=1G")
    series = rig.start_exporter().series

    eventually(lambda: series("container_gpu_memory_used_bytes", "pod") == {"a": GIB})
    assert series("source_up", "source")["pod_resources"] == 0
    assert not series("container_gpu_granted", "pod") and not series("gpu_memory_assigned_bytes", "gpu")
    kubelet.refusal = None
    eventually(lambda: rig.outsider("churn") and len(kubelet.calls) >= 3)
    assert series("container_gpu_granted", "pod") == {"a": 1}
    assert min(later - earlier for earlier, later in pairwise(kubelet.calls)) >= 2


def test_a_pod_recreated_under_the_same_name_gets_the_allocation(rig, kubelet):
    uids = [rig.outsider("web-0")[0] for _ in range(4)]
    for uid in uids[:2] + uids[3:]:
        rig.host.remove_pod(uid)
    kubelet.assign("web-0", uuid(0))
    rig.start_exporter()
    eventually(lambda: rig.node.series("container_gpu_granted", "pod_uid") == {uids[2]: 1})


def test_a_finished_pod_that_the_kubelet_still_lists_holds_no_gpu(rig, kubelet):
    for name, index in (("done", 0), ("done-too", 1)):
        rig.host.remove_pod(rig.outsider(name)[0])
        kubelet.assign(name, uuid(index))
    running, _ = rig.outsider("running")
    kubelet.assign("running", uuid(0))
    series = rig.start_exporter(dcgm_names="true").series

    eventually(lambda: series("container_gpu_granted", "pod") == {"running": 1})
    eventually(lambda: re.search(r'DCGM_FI_DEV_GPU_TEMP{.*pod="running"', rig.node.get("/metrics")))
    assert series("gpu_compute_assigned_ratio", "gpu") == {"0": 1, "1": 0}
    assert "done" not in rig.node.get("/metrics")
    rig.host.remove_pod(running)
    eventually(lambda: series("gpu_compute_assigned_ratio", "gpu") == {"0": 0, "1": 0})


def test_without_cgroups_every_pod_that_the_kubelet_lists_counts(rig, kubelet):
    rig.outsider("a")
    kubelet.assign("a", uuid(0))
    series = rig.start_exporter(cgroup_root=rig.host.root / "sys").series
    eventually(lambda: series("container_gpu_granted", "pod") == {"a": 1})
    assert series("source_up", "source")["cgroups"] == 0


def test_dcgms_names_units_and_labels(rig, kubelet):
    rig.standin.describe(gpu(0, extra='name="NVIDIA H100" minor=3 temp=61 watts=412'), gpu(1, extra="cc=8.0"))
    kubelet.assign("train", uuid(0))
    for n, name in enumerate("ab"):
        rig.outsider(name)
        kubelet.assign(name, f"{uuid(1)}::{n}")
    work = f"proc gpu=0 pid={rig.outsider('train')[1]} mem=2G sm=57 memutil=20 enc=7"
    rig.standin.also(work)
    node = rig.start_exporter({"NODE_NAME": "node-1"}, dcgm_names="true")

    def values(index):
        lines = [line for line in node.get("/metrics").splitlines() if line.startswith("DCGM_FI_")]
        families = text_string_to_metric_families("\n".join(lines))
        found = [s for family in families for s in family.samples if s.labels["gpu"] == str(index)]
        label_sets = sorted(map(dict, {frozenset(s.labels.items()) for s in found}), key=len)
        return {s.name.removeprefix("DCGM_FI_"): s.value for s in found}, label_sets

    eventually(lambda: values(0)[0].keys() == SERIES.keys())
    rig.standin.also(work, "xid gpu=0 code=79")
    eventually(lambda: values(0)[0]["DEV_XID_ERRORS"] == 79)
    found, label_sets = values(0)
    labels, xid_labels = label_sets
    assert xid_labels == labels | {"err_code": "79", "err_msg": "GPU has fallen off the bus"}
    assert labels == {
        "gpu": "0",
        "UUID": uuid(0),
        "pci_bus_id": "00000000:1B:00.0",
        "device": "nvidia3",
        "modelName": "NVIDIA H100",
        "Hostname": "node-1",
        "hostname": "node-1",
        "DCGM_FI_DRIVER_VERSION": "580.65.06",
        "namespace": "default",
        "pod": "train",
        "container": "main",
    }
    expected = {"DEV_SM_CLOCK": 1980, "DEV_GPU_TEMP": 61, "DEV_POWER_USAGE": 412, "DEV_GPU_UTIL": 57}
    expected |= {"DEV_FB_USED": 2048, "DEV_FB_RESERVED": 512, "DEV_FB_FREE": 79360, "DEV_ENC_UTIL": 7}
    expected |= {"PROF_PIPE_TENSOR_ACTIVE": 0.285, "PROF_DRAM_ACTIVE": 0.2, "PROF_PCIE_TX_BYTES": 57 << 20}
    assert found.items() >= expected.items()
    shared, label_sets = values(1)
    labels, xid_labels = label_sets
    assert "pod" not in labels and xid_labels == labels | {"err_code": "0", "err_msg": "No Error"}
    assert shared.keys() == {name for name in SERIES if not name.startswith("PROF")}


def test_the_manual_lists_every_dcgm_series():
    manual = (Path(__file__).parents[2] / "docs/exporter.md").read_text()
    assert set(re.findall(r"`((?:DEV|PROF)_\w+)`", manual)) == set(SERIES)


def test_without_logs_a_busy_pod_is_not_shown_as_idle_under_its_name(rig, kubelet):
    uid, pid = rig.outsider("a")
    kubelet.assign("a", uuid(0))
    rig.standin.also(f"proc gpu=0 pid={pid} mem=30G sm=90")
    series = rig.start_exporter(log_root="/no/such").series
    eventually(lambda: series("container_gpu_memory_used_bytes", "pod", "pod_uid") == {("", uid): 30 * GIB})
    assert series("source_up", "source")["logs"] == 0


def test_an_undecodable_name_and_a_mig_gpus_hidden_size_affect_only_their_own_series(rig, kubelet):
    rig.standin.describe(gpu(0, extra="mig=1"), gpu(1, extra="name=ODD"))
    rig.standin.also(
        "fail call=nvmlDeviceGetMemoryInfo gpu=0 code=4",
        "fail call=nvmlDeviceGetUtilizationRates gpu=0 code=3",
    )
    rig.standin.path.write_bytes(rig.standin.path.read_bytes().replace(b"ODD", b"\xf8\x95"))
    series = rig.start_exporter().series
    eventually(lambda: len(series("gpu_power_watts", "gpu")) == 2)
    assert series("gpu_healthy", "uuid") == {uuid(0): 1, uuid(1): 1}
    assert series("gpu_memory_used_bytes", "gpu") == {"1": 0}
