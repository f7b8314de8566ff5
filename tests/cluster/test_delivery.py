"""On each kind of node, a pod sees only its own GPU, and its CUDA process shows in its own series.

With LAB_TOOLKIT naming a directory of the NVIDIA container toolkit's binaries, these use the real toolkit.
"""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import toolkit
from tests.support.cluster import TOOLKIT_SPEC, container, kubectl, pod
from tests.support.node import MEMORY, WHOLE, nearfit
from tests.support.platforms import LIBRARIES, Imitation, Real, configure_containerd
from tests.support.standin import gpu, uuid
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(300)

# No GPU's minor number is its index. GPUs 0 and 1 are sliced, and 2 and 3 are whole.
MINORS = {uuid(0): 1, uuid(1): 3, uuid(2): 0, uuid(3): 2}
CONTROL = {"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"}
SPEC = Path("/var/run/cdi/nvidia.yaml")
MANAGEMENT_SPEC = Path("/var/run/cdi/management.nvidia.com-gpu.yaml")
SLICE, WHOLE_GPU = {MEMORY: 10}, {WHOLE: 1}
CLASS = {"runtimeClassName": "nvidia"}
CLIENT_BYTES = (1024 + 512) << 20


def load_driver(lab, minors, uvm_major):
    toolkit.make_device_nodes(minors.values(), uvm_major)
    lines = [gpu(index, extra=f"minor={minor}") for index, minor in enumerate(minors.values())]
    lab.standin.describe(f"devices uvm_major={uvm_major}", *lines)


@pytest.fixture
def lab(cluster):
    TOOLKIT_SPEC.unlink()
    SPEC.parent.mkdir(exist_ok=True)
    load_driver(cluster, MINORS, toolkit.UVM_MAJOR)
    yield cluster
    cluster.delete("--all")
    configure_containerd("")
    for path in (SPEC, MANAGEMENT_SPEC):
        path.unlink(missing_ok=True)


@pytest.fixture
def nvidia(lab):
    binaries = os.environ.get("LAB_TOOLKIT")
    return Real(lab.directory, lab.standin, binaries) if binaries else Imitation(lab.directory, lab.standin)


def start(lab, **flags):
    lab.start_node(whole_gpus="2,3", **flags)
    lab.wait_for_allocatable({MEMORY: 158, WHOLE: 2})


def cuda_pod(lab, name, limits, **spec):
    """The image has no C library, so the client brings its own. The driver must come from the node."""
    client = Path(lab.standin.env["LD_LIBRARY_PATH"]) / "cuda-client"
    needs = re.findall(r"(/\S+) \(", subprocess.check_output(["ldd", client], text=True))
    files = {path: path for path in needs} | {"/cuda-client": client, "/host-proc": "/proc"}
    files["/node"] = lab.standin.path.parent
    env = {
        "NVML_STANDIN_FILE": f"/node/{lab.standin.path.name}",
        "CUDA_STANDIN_PROC": "/host-proc",
        "LD_LIBRARY_PATH": "/usr/local/nvidia/lib64",
    }
    main = container(
        limits,
        command=["/cuda-client", "uuids", "nvml-uuids", "busy=1024"],
        env=[{"name": name, "value": value} for name, value in env.items()],
        volumeMounts=[{"name": f"v{n}", "mountPath": inside} for n, inside in enumerate(files)],
    )
    volumes = [{"name": f"v{n}", "hostPath": {"path": str(path)}} for n, path in enumerate(files.values())]
    annotations = {"nearfit.io/gpu-uuid": uuid(1)} if MEMORY in limits else {}
    return pod(name, main, annotations=annotations, volumes=volumes, **spec)


def assert_each_has_only_its_own_gpu(lab):
    """Returns each pod's NVIDIA_VISIBLE_DEVICES, with `own` in place of its UUID."""
    lab.wait_until_running(*lab.pods())
    granted = eventually(
        lambda: (
            (found := {g["pod"]: g["gpus"][0]["uuid"] for g in lab.node.status()["grants"]}).keys()
            == lab.pods().keys()
            and found
        )
    )
    variables = {}
    for name, own in granted.items():
        listed = kubectl("exec", name, "--", "sh", "-c", "find /dev -type c -path '*nvidia*'").split()
        assert set(listed) == {f"/dev/nvidia{MINORS[own]}", *CONTROL}, name
        output = eventually(lambda name=name: "holding" in (text := kubectl("logs", name)) and text)
        assert re.findall(r"GPU-[0-9a-f-]+", output) == [own, own], name
        env = lab.env(name)
        assert env["NEARFIT_GPU_UUIDS"] == own
        variables[name] = env["NVIDIA_VISIBLE_DEVICES"].replace(own, "own")
    expected = {(name, "main", own): CLIENT_BYTES for name, own in granted.items()}
    eventually(
        lambda: lab.node.series("container_gpu_memory_used_bytes", "pod", "container", "uuid") == expected
    )
    return variables


def run(lab, *, with_class=(), without=("slice", "whole")):
    containers = {"slice": SLICE, "whole": WHOLE_GPU}
    lab.create(
        *(cuda_pod(lab, name, containers[name]) for name in without),
        *(cuda_pod(lab, f"{name}-class", containers[name], **CLASS) for name in with_class),
    )
    return assert_each_has_only_its_own_gpu(lab)


def doctor(lab):
    flags = (f"--{key}={value}" for key, value in lab.flags.items())
    result = nearfit("doctor", *flags, env=os.environ | lab.standin.env | {"COLUMNS": "1000"})
    return next(" ".join(line.split()) for line in result.stdout.splitlines() if " toolkit " in line)


def test_the_gpu_operator(lab, nvidia):
    nvidia.generate_for_management(MANAGEMENT_SPEC, MINORS)
    nvidia.install_runtime(MINORS, operators=True)
    start(lab)
    variables = run(lab, with_class=["slice", "whole"])
    assert variables == {"slice": "own", "whole": "void", "slice-class": "void", "whole-class": "void"}
    assert doctor(lab) == f"ok toolkit Containers get every GPU through {MANAGEMENT_SPEC}."
    assert lab.node.status()["warnings"] == []


def test_a_spec_from_before_the_device_numbers_changed(lab, nvidia):
    before = dict(zip(MINORS, (3, 2, 1, 0), strict=True))
    load_driver(lab, before, 507)
    nvidia.generate(SPEC, before, 507)
    load_driver(lab, MINORS, toolkit.UVM_MAJOR)
    start(lab)
    assert run(lab) == {"slice": "own", "whole": "own"}
    [warning] = lab.node.status()["warnings"]
    assert warning.startswith(f"{SPEC} is stale") and "'/dev/nvidia-uvm' has changed" in warning
    assert doctor(lab).startswith(f"warning toolkit {SPEC} is stale")


@pytest.mark.parametrize("directory", [TOOLKIT_SPEC.parent, SPEC.parent], ids=["lower", "same"])
def test_a_restart_never_follows_a_stale_spec_of_nvidias_plugin(lab, nvidia, directory):
    nvidia.generate(SPEC, MINORS, toolkit.UVM_MAJOR)
    start(lab)
    run(lab, without=["whole"])
    swapped = dict(zip(MINORS, (0, 2, 1, 3), strict=True))
    stale = toolkit.spec(swapped, nvidia.files) | {"kind": "k8s.device-plugin.nvidia.com/gpu"}
    toolkit.write(path := directory / "left-behind.json", stale)
    try:
        eventually(lambda: str(path) in str(lab.node.status()["warnings"]))
        os.kill(pid := lab.processes()["whole", "main"], signal.SIGKILL)
        if directory == SPEC.parent:
            eventually(lambda: "unresolvable CDI devices" in " ".join(lab.events("Failed")), 60)
            path.unlink()
        eventually(lambda: lab.processes().get(("whole", "main"), pid) != pid, 60)
        assert_each_has_only_its_own_gpu(lab)
    finally:
        path.unlink(missing_ok=True)


def test_nvidias_runtime_as_the_default_first_alone_and_then_with_a_spec(lab, nvidia):
    nvidia.install_runtime(MINORS, default=True)
    start(lab)
    # The runtime itself overwrites the variable, once it has obeyed it.
    assert run(lab) == {"slice": "void", "whole": "void"}
    assert lab.node.status()["warnings"] == []

    lab.delete("--all")
    nvidia.generate(SPEC, MINORS, toolkit.UVM_MAJOR)
    eventually(lambda: SPEC.with_name("k8s.device-plugin.nvidia.com-gpu.json").stat().st_size > 1000)
    assert run(lab) == {"slice": "void", "whole": "void"}


def test_nvidias_runtime_as_a_class(lab, nvidia):
    nvidia.install_runtime(MINORS)
    start(lab)
    variables = run(lab, with_class=["slice", "whole"], without=[])
    assert variables == {"slice-class": "void", "whole-class": "void"}
    lab.create(cuda_pod(lab, "plain", SLICE), cuda_pod(lab, "plain-whole", WHOLE_GPU))
    assert "runtimeClassName" in lab.waiting_message("plain")
    assert "waiting-for-its-gpu" in lab.waiting_message("plain-whole")


def test_bottlerocket(lab, nvidia):
    nvidia.generate(TOOLKIT_SPEC, MINORS, toolkit.UVM_MAJOR)
    nvidia.install_runtime(MINORS, default=True, obeys=False)
    start(lab)
    assert run(lab) == {"slice": "own", "whole": "own"}


def test_gkes_driver_directory(lab, nvidia):
    (lib := lab.directory / "nvidia/lib64").mkdir(parents=True)
    for name, file in zip(LIBRARIES, nvidia.files.values(), strict=True):
        (lib / f"{name}.so.1").hardlink_to(file)
    start(lab, driver_dir=lib.parent)
    assert run(lab) == {"slice": "own", "whole": "own"}
    assert lab.node.status()["warnings"] == []


def test_where_nothing_delivers_pods_wait_until_the_toolkits_spec_is_written(lab, nvidia):
    start(lab)
    lab.create(cuda_pod(lab, "slice", SLICE), cuda_pod(lab, "whole", WHOLE_GPU))
    assert "nvidia-ctk cdi generate" in lab.waiting_message("slice")
    assert "waiting-for-its-gpu" in lab.waiting_message("whole")
    eventually(lambda: "has no NVIDIA runtime" in " ".join(lab.events("WaitingForGrant")))
    assert doctor(lab).startswith("fault toolkit Containers wait for their GPU")
    assert not lab.processes()

    nvidia.generate(SPEC, MINORS, toolkit.UVM_MAJOR)

    assert assert_each_has_only_its_own_gpu(lab) == {"slice": "own", "whole": "own"}
    assert lab.node.status()["warnings"] == []
