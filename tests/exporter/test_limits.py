"""The driver's cap, MPS and the watchdog."""

import json
import shutil
import subprocess
import sys

import pytest

from nearfit.model.limits import OverrunDetector
from nearfit.simulation.kubelet import NotStarted
from tests.support import standin, toolkit
from tests.support.node import COUNT, GIB, MEMORY, PERCENT, WHOLE, nearfit
from tests.support.waiting import eventually


def limits(rig):
    """Returns the limits in force, on which the metric and `nearfit status` must agree."""
    exported = {
        key[0]: key[1:]
        for key in rig.node.series("container_gpu_limit_info", "pod", "memory", "compute", "gpu")
    }
    shown = {g["pod"]: (g["limits"]["memory"], g["limits"]["compute"]) for g in rig.node.status()["grants"]}
    assert shown == {pod: found[:2] for pod, found in exported.items()}
    return shown


def start_logging_caps(rig, driver="615.10", **flags):
    rig.standin.driver = driver
    rig.standin.also()
    log = rig.host.root / "calls.log"
    rig.start({"NVML_STANDIN_LOG": str(log)}, **flags)
    return lambda: [line.split()[1:] for line in log.read_text().splitlines() if line.startswith("limit ")]


def test_the_driver_caps_each_container_and_its_pod_once(rig):
    caps = start_logging_caps(rig)
    pod = rig.kubelet.admit("a", {"x": {MEMORY: 10}, "y": {MEMORY: 20}})
    rig.kubelet.start_containers(pod)

    eventually(
        lambda: (
            set(rig.node.series("container_gpu_limit_info", "container", "memory"))
            == {("x", "driver"), ("y", "driver")}
        )
    )

    def cgroup(container):
        own = (rig.host.root / f"proc/{pod.pids[container]}/cgroup").read_text().strip()
        return own.replace("0::", str(rig.host.root / "cgroup"))

    expected = {cgroup("x"): 10, cgroup("y"): 20, str(rig.host.cgroup(pod.uid)): 30}
    assert sorted(caps()) == sorted(["0", "0", str(gib * GIB), path] for path, gib in expected.items())
    assert " driver " in nearfit("status", "--state-dir", rig.host.state).stdout


@pytest.mark.parametrize(
    ("driver", "line", "reason"),
    [
        ("580.65", "", "unsupported"),
        ("615.10", "fail call=nvmlDeviceSetMemoryLimits code=4", "error"),
        ("615.10", "fail call=nvmlDeviceGetMemoryLimits code=6", "error"),
    ],
)
def test_a_cap_that_was_not_read_back_is_not_reported(rig, driver, line, reason):
    rig.standin.base.append(line)
    start_logging_caps(rig, driver, whole_gpus="1")
    rig.run("a", {MEMORY: 10})
    rig.run("whole", {WHOLE: 1})

    eventually(lambda: ("memory_cap", reason) in rig.node.series("gpu_query_failing", "query", "reason"))
    eventually(lambda: limits(rig) == {"a": ("watchdog", "none"), "whole": ("device", "device")})
    eventually(
        lambda: any("refused a memory cap" in w for w in rig.node.status()["warnings"]) == (reason == "error")
    )


def enable_dmem(rig):
    root = rig.host.root / "cgroup"
    (root / "dmem.capacity").write_text(f"nvidia/0000:1b:00.0/vidmem {80 * GIB}\n")
    for directory in root.glob("*/**/"):
        (directory / "dmem.max").touch()


def test_with_dmem_a_pod_that_has_gone_leaves_no_reservation_behind(rig):
    pod = run_with_dmem_then_restart(rig)
    eventually(lambda: limits(rig) == {"a": ("driver", "none")})
    shutil.rmtree(rig.host.cgroup(pod.uid))
    assert sorted(rig.standin.caps().values()) == [(0, 10 * GIB)] * 2


def test_a_containers_refused_cap_is_not_mistaken_for_its_pods(rig):
    def take_dmem_from_the_container(pod):
        for file in rig.host.cgroup(pod.uid).glob("*/dmem.max"):
            file.unlink()

    run_with_dmem_then_restart(rig, take_dmem_from_the_container)
    eventually(rig.standin.caps)
    rig.node.kill()
    rig.start()
    eventually(lambda: "Add +dmem" in str(rig.node.status()["warnings"]))
    assert limits(rig) == {"a": ("watchdog", "none")}


def test_a_soft_limit_from_an_earlier_release_is_cleared(rig):
    def set_soft_limits(pod):
        cgroup = rig.host.cgroup(pod.uid)
        script = (
            "import os, sys, pynvml as n; n.nvmlInit(); gpu = n.nvmlDeviceGetHandleByIndex(0)\n"
            "for path in map(os.fsencode, sys.argv[1:]):\n"
            "    n.nvmlDeviceSetMemoryLimits_v1(gpu, n.c_nvmlSetMemoryLimits_v1_t(path, 10 << 30, 10 << 30))"
        )
        own = (rig.host.root / f"proc/{pod.pids['main']}/cgroup").read_text().strip()
        paths = [cgroup, cgroup / own.rpartition("/")[2]]
        subprocess.run([sys.executable, "-c", script, *paths], env=rig.standin.env, check=True)
        assert rig.standin.caps()[cgroup.parent][0] == 20 * GIB

    run_with_dmem_then_restart(rig, set_soft_limits)
    eventually(lambda: {soft for soft, _ in rig.standin.caps().values()} == {0})


def run_with_dmem_then_restart(rig, meanwhile=lambda pod: None):
    """The simulated cgroups get dmem's files only after they are made, so the first node sets no cap."""
    start_logging_caps(rig, "615.10 dmem=1", driver_limits="false")
    pod = rig.run("a", {MEMORY: 10})
    rig.node.kill()
    enable_dmem(rig)
    meanwhile(pod)
    rig.start(driver_limits="true")
    return pod


@pytest.mark.parametrize(
    ("driver", "line", "advice"),
    [
        ("615.10 dmem=1", "", "Add +dmem to cgroup.subtree_control"),
        ("615.10", "fail call=nvmlDeviceSetMemoryLimits code=2", "at /sys/fs/cgroup, and --cgroup-root is"),
    ],
)
def test_a_refused_cap_is_blamed_on_its_cause(rig, driver, line, advice):
    rig.standin.base.append(line)
    if "dmem" in driver:
        enable_dmem(rig)
    start_logging_caps(rig, driver)
    rig.run("a", {MEMORY: 10})
    eventually(lambda: any(advice in warning for warning in rig.node.status()["warnings"]))


@pytest.mark.parametrize(("driver", "nests"), [("615.10 dmem=1", True), ("615.10", False)])
def test_a_containers_cap_always_holds_and_the_pods_total_only_with_dmem(rig, tmp_path, driver, nests):
    client = standin.build_cuda(tmp_path)
    cgroup = rig.host.cgroup(run_with_dmem_then_restart(rig).uid)
    eventually(lambda: limits(rig) == {"a": ("driver", "none")})
    rig.standin.driver = driver
    rig.standin.also()
    [container] = set(rig.standin.caps()) - {cgroup}
    (uncapped := cgroup / "just-started").mkdir()

    def allocate_twice(inside):
        command = ["sh", "-c", 'echo $$ >cgroup.procs && exec "$0" alloc=8192 alloc=8192', client]
        env = rig.standin.env | {"LD_LIBRARY_PATH": str(tmp_path)}
        done = subprocess.run(command, cwd=inside, env=env, capture_output=True, text=True, check=False)
        return [int(line.split()[-1]) for line in done.stdout.splitlines()]

    assert allocate_twice(container) == allocate_twice(uncapped) == [0, 2]
    (container / "cgroup.procs").write_text("77\n")
    rig.standin.also("proc gpu=0 pid=77 mem=8G")
    assert allocate_twice(uncapped) == ([2, 2] if nests else [0, 2])


@pytest.mark.parametrize(("setting", "capped"), [("true", 2), ("false", 0)])
def test_the_drivers_cap_can_be_turned_off(desk, setting, capped):
    desk.start(driver_limits=setting)
    desk.run("a", {MEMORY: 10})
    desk.tick()
    assert sum(map(len, desk.source.wanted_caps.values())) == capped


def test_mps_is_reported_only_while_every_process_is_its_client(rig):
    pipes = rig.host.root / "mps"
    rig.start(mps_pipe_dir=pipes, mps_shm_dir=rig.host.root)
    pod = rig.kubelet.admit("a", {"main": {MEMORY: 20, PERCENT: 50, COUNT: 2}})
    with pytest.raises(NotStarted, match="waiting for MPS"):
        rig.kubelet.start_containers(pod)
    assert any("No MPS daemon" in warning for warning in eventually(lambda: rig.node.status()["warnings"]))
    pipes.mkdir()
    rig.node.kill()
    rig.start(mps_pipe_dir=pipes, mps_shm_dir=rig.host.root)
    with pytest.raises(NotStarted, match=r"waiting for MPS: .*/control is not there"):
        rig.kubelet.start_containers(pod)
    (pipes / "control").touch()
    rig.kubelet.start_containers(pod)

    env = pod.env["main"]
    assert (env["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"], env["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"]) == (
        "0=10240M,1=10240M",
        "25",
    )
    spec = json.loads(next(rig.host.cdi.glob("*pod-*")).read_text())
    mounts = spec["devices"][0]["containerEdits"]["mounts"]
    assert {m["containerPath"]: m["hostPath"] for m in mounts} == {
        env["CUDA_MPS_PIPE_DIRECTORY"]: str(pipes),
        "/dev/shm": str(rig.host.root),
        toolkit.LIBCUDA: toolkit.LIBCUDA,
    }
    clients = [f"proc gpu={index} pid={pod.pids['main']} mem=1G type=mps" for index in (0, 1)]
    rig.standin.also(*clients)
    eventually(lambda: limits(rig) == {"a": ("mps", "mps")})
    rig.standin.also(*clients, f"proc gpu=1 pid={rig.host.add_process(pod.uid, 'a', 'main', {})} mem=1G")
    eventually(lambda: limits(rig) == {"a": ("watchdog", "none")})

    (pipes / "control").unlink()
    with pytest.raises(NotStarted, match="waiting for MPS"):
        rig.kubelet.start_containers(pod)


def test_an_overrun_shows_and_ends_and_missing_data_is_neither(rig):
    rig.start(overrun_grace="500ms")
    pid = rig.run("a", {MEMORY: 10}).pids["main"]
    over = f"proc gpu=0 pid={pid} mem=11G"

    def overrun():
        return rig.node.series("container_gpu_memory_overrun", "pod")

    rig.standin.also(over)
    eventually(
        lambda: (
            overrun() == {"a": 1}
            and "uses 11264 MiB of GPU 0, and is allocated 10240" in rig.node.log.read_text()
        )
    )
    rig.standin.also(over, "proc gpu=0 pid=0")
    eventually(lambda: overrun() == {} and limits(rig) == {"a": ("none", "none")})
    rig.standin.also(f"proc gpu=0 pid={pid} mem=10G")
    eventually(lambda: overrun() == {"a": 0})


@pytest.mark.parametrize(
    ("samples", "first"),
    [
        (range(10), 3),
        ([0, 1, 2, None, 4, 5, 6, 7], 7),
        ([0, 0, 0, 0, 0, 0], None),
        ([0, 1, 60, 61, 62, 63], 63),
    ],
    ids=["steady", "a dip or no data", "one sample seen often", "a gap"],
)
def test_the_watchdog_needs_an_unbroken_excess(samples, first):
    watchdog = OverrunDetector(grace=3, longest_gap=5)
    fired = [at for at in samples if watchdog.overruns({} if at is None else {"a": at})]
    assert next(iter(fired), None) == first


def test_one_sample_is_never_an_overrun():
    watchdog = OverrunDetector(grace=0, longest_gap=5)
    assert [watchdog.overruns({"a": at}) for at in (0, 0, 1)] == [set(), set(), {"a"}]


def test_the_watchdog_is_not_claimed_without_a_reliable_reading(rig):
    rig.start(overrun_grace="0")
    pod = rig.run("a", {MEMORY: 10})
    pids = pod.pids["main"], rig.outsider("b")[1]
    for lines in (["proc gpu=0 pid=99999 mem=70G"], [f"proc gpu=0 pid={pid} mem=50G" for pid in pids]):
        eventually(lambda: limits(rig) == {"a": ("watchdog", "none")})
        rig.standin.also(*lines)
        eventually(lambda: limits(rig) == {"a": ("none", "none")})
        assert not rig.node.series("container_gpu_memory_overrun", "pod")
        rig.standin.also()


def test_a_container_whose_names_crowd_its_id_out_of_the_link_is_still_capped(rig):
    start_logging_caps(rig)
    pod = rig.kubelet.admit("p" * 170, {"c" * 60: {MEMORY: 10}})
    rig.kubelet.start_containers(pod)
    rig.standin.also(f"proc gpu=0 pid={pod.pids['c' * 60]} mem=3G")
    eventually(lambda: rig.node.series("container_gpu_memory_used_bytes", "container") == {"c" * 60: 3 * GIB})
    eventually(lambda: limits(rig) == {pod.name: ("driver", "none")})
