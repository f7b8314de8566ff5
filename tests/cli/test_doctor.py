"""Each test breaks one thing on a healthy node. tests/cluster runs doctor with a real runtime and kubelet."""

import json
import os
import shutil
import socket
import subprocess

import pytest

from tests.support import toolkit
from tests.support.node import nearfit
from tests.support.runtime import Runtime
from tests.support.standin import gpu, uuid


class DoctorRig(Runtime):
    """The rig, with a container runtime and a toolkit."""

    def __init__(self, rig):
        super().__init__(rig.host)
        self.rig, self.root, self.spec = rig, rig.host.root, rig.toolkit
        (self.root / "cgroup/kubepods/cpuset.mems").touch()
        rig.host.cdi.mkdir()
        rig.prepare({})

    def run(self, *args, **options):
        flags = (f"--{key}={value}" for key, value in self.rig.flags.items())
        return nearfit(
            "doctor", *flags, *args, env=os.environ | self.rig.standin.env | {"COLUMNS": "80"}, **options
        )

    def findings(self, *args, **options):
        result = self.run("-o", "json", *args, **options)
        assert not result.stderr
        report = json.loads(result.stdout)
        found = [check for check in report["checks"] if check["result"] in ("fault", "warning")]
        assert all(check["fix"] for check in found)
        assert result.returncode == any(check["result"] == "fault" for check in found) != report["ok"]
        return "\n".join("{result} {check}: {message} {fix}".format(**check) for check in found)


@pytest.fixture
def doctor(rig):
    doctor = DoctorRig(rig)
    yield doctor
    doctor.stop()


def test_a_healthy_node_passes_with_or_without_the_plugin_and_nothing_is_written(doctor):
    before = set(doctor.root.rglob("*"))
    result = doctor.run()
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "0 faults, 0 warnings.")
    assert max(map(len, result.stdout.splitlines())) <= 80
    assert set(doctor.root.rglob("*")) == before
    doctor.rig.start()
    assert doctor.findings() == ""


def with_a_stale_spec_of_nvidias_plugin(p):
    p.rig.flags["whole-gpus"] = "0"
    stale = toolkit.spec({uuid(0): 1, uuid(1): 0}) | {"kind": "k8s.device-plugin.nvidia.com/gpu"}
    toolkit.write(p.spec.with_name("plugin.json"), stale)


def with_only_a_runtime(p, default):
    p.spec.unlink()
    p.with_nvidias_runtime(default, "gpus")


def with_an_old_runtime_on_systemd(p):
    p.driver = None
    p.handlers["runtimes"]["runc"] = {"options": {"SystemdCgroup": True}}


CASES = {
    "fault driver: NVML did not start": lambda p: p.rig.standin.also("fail call=* code=9"),
    "fault driver: GPU 1 cannot be read": lambda p: p.rig.standin.also("lost gpu=1"),
    "fault driver: GPU 0 is unhealthy: the driver asks": lambda p: p.rig.standin.describe(
        gpu(0, extra="recovery=1")
    ),
    "warning driver: GPU 0 is in MIG mode": lambda p: p.rig.standin.describe(gpu(0, extra="mig=1")),
    "fault toolkit: Containers wait for their GPU. No NVIDIA toolkit CDI spec covers GPU 0,1": lambda p: (
        p.spec.unlink()
    ),
    "fault toolkit: Containers wait": lambda p: p.on_host(toolkit.LIBCUDA).unlink(),
    "fault toolkit: /": with_a_stale_spec_of_nvidias_plugin,
    "warning toolkit: No NVIDIA toolkit CDI spec": lambda p: with_only_a_runtime(p, "runc"),
    "warning toolkit: /": lambda p: toolkit.write(p.spec, toolkit.spec({uuid(0): 1, uuid(1): 0})),
    "fault cdi: CDI is off in containerd 2.1.4": lambda p: p.config.update(enableCDI=False),
    "fault cdi: containerd 1.6.20 ignores CDI": lambda p: setattr(p, "version", "1.6.20~ds1"),
    "fault cdi: containerd 2.1.4 reads specs in /etc/cdi, and not": lambda p: p.config.update(
        cdiSpecDirs=["/etc/cdi"]
    ),
    "warning cdi: docker 2.1.4 is not known": lambda p: setattr(p, "name", "docker"),
    "fault cgroup-mount: no kubepods cgroup": lambda p: shutil.rmtree(p.root / "cgroup/kubepods"),
    "fault cgroup-mount: /": lambda p: (p.root / "cgroup/kubepods/cpuset.mems").unlink(),
    "fault cgroup-driver: The kubelet uses cgroupfs and": with_an_old_runtime_on_systemd,
    "fault cgroup-driver: The kubelet uses systemd and": lambda p: (p.root / "cgroup/kubepods").rename(
        p.root / "cgroup/kubepods.slice"
    ),
    "warning memory-manager: The kubelet's Memory Manager pins": lambda p: (
        p.root / "kubelet/memory_manager_state"
    ).write_text('{"policyName": "Static"}'),
    "warning numa: The NUMA node of GPU 1 is unknown": lambda p: p.rig.standin.describe(
        gpu(0), gpu(1, numa=None)
    ),
    "warning numa: The NUMA node of GPU 1 has no host memory": lambda p: p.rig.numa((1, 0, "4-7", [21, 10])),
    "warning logs: ": lambda p: shutil.rmtree(p.root / "log"),
    "fault directories: ": lambda p: p.rig.host.state.touch(),
    "fault settings: --whole-gpus names '7'": lambda p: p.rig.flags.update({"whole-gpus": "7"}),
}


@pytest.mark.parametrize("expected", CASES)
def test_one_fault_is_one_finding_with_its_fix(doctor, expected):
    CASES[expected](doctor)
    [finding] = doctor.findings().splitlines()
    assert finding.startswith(expected)


def test_nvidias_runtime_as_the_default_needs_no_spec(doctor):
    with_only_a_runtime(doctor, "gpus")
    assert doctor.findings() == ""
    assert "--toolkit-cdi requires one" in doctor.findings("--toolkit-cdi=required")


def test_a_check_that_could_not_run_does_not_pass(doctor):
    doctor.stop()
    doctor.rig.kubelet.stop()
    found = doctor.findings()
    assert (
        "warning cdi: The runtime was not checked" in found
        and "warning cgroup-driver: The runtime was not checked" in found
    )
    assert "fault kubelet: No kubelet answers" in found


def test_a_conflicting_plugin_is_named(doctor):
    with socket.socket(socket.AF_UNIX) as conflict:
        conflict.bind(str(doctor.rig.host.plugins / "nvidia-gpu.sock"))
        conflict.listen()
        assert "fault rival-plugin: Another GPU plugin, on 'nvidia-gpu.sock'" in doctor.findings()


def test_its_own_pid_namespace_is_a_fault(doctor):
    unshare = ["unshare", "--map-root-user", "--pid", "--fork"]
    if subprocess.run([*unshare, "true"], check=False).returncode:
        pytest.skip("this user may not make namespaces")
    assert doctor.findings(through=unshare).startswith(
        "fault pid-namespace: The kubelet's process is not visible"
    )
