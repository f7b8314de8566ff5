import errno
import json
import shutil
from pathlib import Path

import pytest
import yaml
from cgroupspy.controllers import Controller

from nearfit.host.cgroup_names import owner_of
from nearfit.host.cgroups import Cgroups
from nearfit.model.errors import NearfitError
from nearfit.model.units import parse_id_list

UID = "11111111-2222-4333-8444-555555555555"
SLICE = UID.replace("-", "_")
ID, OTHER = "a" * 64, "b" * 64
CASES = Path(__file__).parents[3] / "shared/reference/cases/cgroup-lines.json"
LAYOUTS = [
    f"kubepods/pod{UID}",
    f"kubepods/besteffort/pod{UID}",
    f"custom/kubepods/burstable/pod{UID}",
    f"kubepods.slice/kubepods-pod{SLICE}.slice",
    f"kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{SLICE}.slice",
    "kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-besteffort.slice/"
    f"kubelet-kubepods-besteffort-pod{SLICE}.slice",
]


def make(root, below, v1):
    pod = root / ("cpuset" if v1 else "") / below
    (pod / ID).mkdir(parents=True)
    for directory in (pod, pod / ID):
        (directory / "cpuset.mems").write_text("0-1\n" if v1 else "\n")
    if not v1:
        (root / "cgroup.controllers").write_text("cpuset\n")
    return pod


@pytest.fixture
def v1_writes(monkeypatch):
    """Refuses what the kernel refuses on v1, which is a child with a node that its parent lacks.

    It returns the writes that it has checked. A test must compare them, so that it fails if the product
    starts to write the files in a way that this fixture does not see.
    """
    write, accepted = Controller.set_property, []

    def checked(self, filename, value):
        here, nodes = Path(self.node.full_path.decode()), parse_id_list(value)
        if any(parse_id_list(child.read_text()) - nodes for child in here.glob("*/cpuset.mems")):
            raise OSError(errno.EBUSY, "Device or resource busy")
        above = here.parent / "cpuset.mems"
        if above.exists() and nodes - parse_id_list(above.read_text()):
            raise OSError(errno.EACCES, "Permission denied")
        write(self, filename, value)
        accepted.append((here, nodes))

    monkeypatch.setattr(Controller, "set_property", checked)
    return accepted


@pytest.mark.parametrize("below", LAYOUTS)
def test_v2_is_pinned_on_the_pod_alone(tmp_path, below):
    pod = make(tmp_path, below, v1=False)
    cgroup = Cgroups(tmp_path).pods()[UID]

    assert [cgroup.pin({0, 8}), cgroup.pin({0, 8})] == [True, False]
    assert [(d / "cpuset.mems").read_text().strip() for d in (pod, pod / ID)] == ["0,8", ""]


@pytest.mark.parametrize("below", LAYOUTS)
def test_v1_is_narrowed_and_moved_in_an_order_that_the_kernel_accepts(tmp_path, below, v1_writes):
    pod = make(tmp_path, below, v1=True)
    cgroup = Cgroups(tmp_path).pods()[UID]

    for node in (1, 0):
        cgroup.pin({node})
        assert [(d / "cpuset.mems").read_text() for d in (pod, pod / ID)] == [str(node)] * 2

    narrowed = [(pod / ID, {1}), (pod, {1})]
    moved = [(pod, {0, 1}), (pod / ID, {0, 1}), (pod / ID, {0}), (pod, {0})]
    assert v1_writes == narrowed + moved


@pytest.mark.parametrize(
    ("file", "text", "limit"),
    [
        ("memory.max", "1073741824", 1 << 30),
        ("memory.max", "max", None),
        ("memory.limit_in_bytes", "1073741824", 1 << 30),
        ("memory.limit_in_bytes", "9223372036854771712", None),
    ],
)
def test_each_versions_memory_limit_is_read(tmp_path, file, text, limit):
    make(tmp_path, LAYOUTS[0], v1 := file != "memory.max")
    directory = tmp_path / ("memory" if v1 else "") / LAYOUTS[0]
    directory.mkdir(parents=True, exist_ok=True)
    (directory / file).write_text(f"{text}\n")
    assert Cgroups(tmp_path).pods()[UID].memory_limit() == limit


@pytest.mark.parametrize(("text", "forbidden"), [("0-1,8\n", {2}), ("\n", {0, 2, 8})])
@pytest.mark.parametrize("file", ["cpuset.effective_mems", "cpuset.mems.effective"])
def test_nodes_outside_the_effective_set_are_forbidden_even_if_it_is_empty(tmp_path, file, text, forbidden):
    (make(tmp_path, LAYOUTS[0], v1=file == "cpuset.effective_mems") / file).write_text(text)
    assert Cgroups(tmp_path).pods()[UID].forbidden({0, 2, 8}) == forbidden


def test_a_process_in_another_pid_namespace_keeps_its_cgroup_from_being_empty(tmp_path):
    (make(tmp_path, LAYOUTS[0], v1=False) / ID / "cgroup.procs").write_text("0\n")
    cgroup = Cgroups(tmp_path).pods()[UID]
    assert (cgroup.pids(), cgroup.is_empty(), cgroup.running()) == ([], False, [ID])


@pytest.mark.parametrize("v1", [True, False])
def test_a_removed_cgroup_reads_as_empty_and_cannot_be_pinned(tmp_path, v1):
    pod = make(tmp_path, LAYOUTS[0], v1)
    cgroup = Cgroups(tmp_path).pods()[UID]
    shutil.rmtree(pod)

    assert (cgroup.mems(), cgroup.pids(), cgroup.pages(), cgroup.memory_limit()) == (set(), [], {}, None)
    with pytest.raises(NearfitError, match="No such file or directory"):
        cgroup.pin({0})


def test_a_knob_whose_file_is_missing_does_not_create_it(tmp_path):
    make(tmp_path, LAYOUTS[0], v1=False)
    with pytest.raises(FileNotFoundError):
        Cgroups(tmp_path).pods()[UID].write("memory", "memory.high", "1")


def test_a_pin_that_did_not_take_effect_is_an_error(tmp_path):
    (make(tmp_path, LAYOUTS[0], v1=False) / "cpuset.mems.effective").write_text("0\n")
    with pytest.raises(NearfitError, match="did not take the pin to NUMA node 1"):
        Cgroups(tmp_path).pods()[UID].pin({1})


def test_a_wrong_root_is_an_error_and_not_an_empty_node(tmp_path):
    make(tmp_path, f"system.slice/docker-{OTHER}.scope/{LAYOUTS[0]}", v1=False)
    with pytest.raises(NearfitError, match="no kubepods cgroup"):
        Cgroups(tmp_path).pods()


@pytest.mark.parametrize("below", LAYOUTS)
@pytest.mark.parametrize(
    "leaf", [ID, f"cri-containerd-{ID}.scope", f"crio-{ID}.scope/container", f"crio-{ID}"]
)
def test_a_process_resolves_in_every_layout(below, leaf):
    assert owner_of(f"3:rdma:/\n2:cpuset:/{below}/{leaf}\n0::/\n") == (UID, ID)


def test_a_workload_cannot_pass_for_another_pod_by_nesting():
    nested = f"0::/kubepods/pod{UID}/{ID}/kubepods/pod{'9' * 32}/{OTHER}\n"
    assert owner_of(nested) == (UID, ID)


def test_each_kind_of_process_resolves_to_its_pod_and_container():
    text = (Path(__file__).parents[1] / "fixtures/proc-cgroup.yaml").read_text()
    samples = yaml.safe_load(text.format(uid=UID, slice=SLICE, id=ID, other=OTHER))
    found = {about: list(owner_of("\n".join(sample["lines"]) + "\n")) for about, sample in samples.items()}
    assert found == {about: sample["owner"] for about, sample in samples.items()}


@pytest.mark.skipif(not CASES.exists(), reason="the public cgroup samples are not beside the checkout")
def test_public_samples_resolve():
    cases = json.loads(CASES.read_text())
    assert {c["about"]: tuple(owner_of(c["proc_cgroup"])) for c in cases} == {
        c["about"]: (c["pod_uid"], c["container_id"]) for c in cases
    }
