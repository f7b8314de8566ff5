"""Scrapes of the real process."""

import re
from pathlib import Path

from tests.support.node import GIB, HOST, MEMORY, PERCENT
from tests.support.waiting import eventually

from nearfit.exporter.metrics import FAMILIES


def used(rig):
    return rig.node.series("container_gpu_memory_used_bytes", "pod", "container")


def test_containers_that_share_a_gpu_each_show_their_own_use(rig):
    rig.start()
    a, b = rig.run("a", {MEMORY: 19, PERCENT: 25, HOST: 32}), rig.run("b", {MEMORY: 10})
    rig.run("idle", {MEMORY: 5})
    worker = rig.host.add_process(a.uid, "a", "main", {})
    rig.standin.also(
        f"proc gpu=0 pid={a.pids['main']} mem=4G sm=20 type=both",
        f"proc gpu=0 pid={worker} mem=2G sm=10",
        f"proc gpu=0 pid={b.pids['main']} mem=1G sm=41",
    )

    eventually(lambda: used(rig) == {("a", "main"): 6 * GIB, ("b", "main"): GIB, ("idle", "main"): 0})
    series = rig.node.series
    eventually(lambda: series("container_gpu_utilization_ratio", "pod") == {"a": 0.3, "b": 0.41, "idle": 0})
    assert series("gpu_utilization_ratio", "gpu") == {"0": 0.71, "1": 0}
    assert series("gpu_memory_used_bytes", "gpu") == {"0": 7 * GIB, "1": 0}
    assert series("gpu_memory_assigned_bytes", "gpu") == {"0": 34 * GIB, "1": 0}
    assert series("container_gpu_compute_assigned_ratio", "pod")["a"] == 0.25
    assert series("numa_memory_free_bytes", "numa") == {"0": 32 * GIB, "1": 64 * GIB}
    assert series("pod_numa_memory_assigned_bytes", "namespace", "pod_uid", "numa") == {
        ("default", a.uid, "0"): 32 * GIB
    }
    rig.standin.also()
    rig.kubelet.delete(a)
    eventually(lambda: a.uid not in rig.node.get("/metrics"))


def test_use_outside_any_grant_or_pod_is_shown(rig):
    rig.start()
    uid, container_id = "11111111-2222-4333-8444-555555555555", "c" * 64
    for pid, path in {
        7: f"/kubepods/pod{uid}/{container_id}",
        8: "/user.slice",
        9: f"/docker/{'d' * 64}",
    }.items():
        (rig.host.root / f"proc/{pid}").mkdir()
        (rig.host.root / f"proc/{pid}/cgroup").write_text(f"0::{path}\n")
    rig.standin.also(*(f"proc gpu=1 pid={pid} mem=1G" for pid in (7, 8, 9, 10)))

    expected = {(uid, "c" * 12): GIB, ("", ""): 2 * GIB}
    eventually(lambda: rig.node.series("container_gpu_memory_used_bytes", "pod_uid", "container") == expected)
    assert rig.node.series("gpu_processes_unresolved", "gpu") == {"0": 0, "1": 1}


def test_unknown_values_have_no_series(rig):
    rig.start()
    pod = rig.run("a", {MEMORY: 10})
    pid = pod.pids["main"]
    eventually(lambda: used(rig))
    for lines in (
        [f"proc gpu=0 pid={pid} mem=na"],
        ["fail call=nvmlDeviceGetComputeRunningProcesses code=999"],
        ["proc gpu=0 pid=99999 mem=1G"],
        [f"proc gpu=0 pid={pid} mem=1G", "delay call=* gpu=0 ms=600000"],
    ):
        rig.standin.also(*lines)
        eventually(lambda: not used(rig))
        assert rig.node.series("container_gpu_memory_limit_bytes", "pod") == {"a": 10 * GIB}
        rig.standin.also()
        eventually(lambda: used(rig))


def test_names_stay_text(rig):
    rig.start()
    name = 'a"} 1\n[red]\\\x1b[2J'
    rig.run(name, {MEMORY: 10})
    assert rig.node.series("container_gpu_memory_limit_bytes", "pod") == {name: 10 * GIB}


def test_the_manual_lists_every_metric():
    manual = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    assert set(re.findall(r"^\| `nearfit_(\w+)` \|", manual, re.MULTILINE)) == set(FAMILIES)
