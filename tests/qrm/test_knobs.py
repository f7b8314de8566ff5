"""Extra control knobs, and the file that describes them."""

import json

import grpc
import pytest

from nearfit.config.knobs import read_knobs
from nearfit.model.errors import NearfitError
from tests.support.qrm import BOUND, lay_out, qos, serve
from tests.support.waiting import eventually

KNOBS = {
    "high": {
        "pod_explicitly_annotation_key": "example.com/high",
        "qos_level_to_default_value": {"reclaimed_cores": "1G"},
        "control_knob_info": {
            "control_knob_value": "max",
            "cgroup_subsys_name": "memory",
            "cgroup_version_to_iface_name": {"v2": "memory.high"},
        },
    },
    "oom": {"control_knob_info": {"control_knob_value": "500", "oci_property_name": "OomScoreAdj"}},
}


def test_knobs_come_from_the_annotation_the_level_or_the_file_and_then_stay(rig, tmp_path):
    lay_out(rig, [8], [0])
    files = {}
    for name in ("own", "level", "default", "earlier"):
        uid, pid = rig.outsider(name)
        own = (rig.host.root / f"proc/{pid}/cgroup").read_text().strip().removeprefix("0::/")
        files[uid] = rig.host.root / "cgroup" / own / "memory.high"
        files[uid].touch()
    own, level, default, earlier = files
    serve(rig).admit(earlier, 1)
    rig.node.kill()
    (tmp_path / "knobs.json").write_text(json.dumps(KNOBS))
    caller = serve(rig, qrm_knobs=tmp_path / "knobs.json")

    caller.admit(own, 1, qos("reclaimed") | {"example.com/high": "2G"})
    caller.admit(own, 1, qos("reclaimed") | {"example.com/high": "3G"})
    caller.admit(level, 1, qos("reclaimed"))
    caller.admit(default, 1)

    eventually(lambda: [path.read_text() for path in files.values()] == ["2G", "1G", "max", "max"])
    extra = caller.listing()[f"{own}/main"].resource_allocation
    assert (set(extra), extra["oom"].oci_property_name, extra["oom"].allocation_result) == (
        {"memory", "oom"},
        "OomScoreAdj",
        "500",
    )
    with pytest.raises(grpc.RpcError, match="Write one line"):
        caller.admit("bad", 1, {"example.com/high": "1\n2"})
    files[own].unlink()
    eventually(lambda: "cannot be set to '2G'" in " ".join(rig.node.status()["warnings"]))


def test_on_cgroup_v1_unbound_containers_can_be_set_to_migrate(rig):
    files = {}
    for name in ("bound", "unbound"):
        uid, pid = rig.outsider(name)
        own = (rig.host.root / f"proc/{pid}/cgroup").read_text().strip().removeprefix("0::/")
        files[uid] = rig.host.root / "v1/cpuset" / own / "cpuset.memory_migrate"
        files[uid].parent.mkdir(parents=True)
        files[uid].write_text("0")
    caller = serve(rig, cgroup_root=rig.host.root / "v1", qrm_memory_migrate="true")

    for uid, annotations in zip(files, (BOUND, {}), strict=True):
        caller.admit(uid, 1, annotations)

    eventually(lambda: [path.read_text() for path in files.values()] == ["0", "1"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"high"', '"memory"', "has the name of the NUMA set"),
        ('"oom"', '"high"', "the key 'high' is repeated"),
        ("OomScoreAdj", "Oom", "unknown oci_property_name"),
        ("memory.high", "../../memory.high", "names no file of a controller"),
        ("memory.high", "cgroup.procs", "names no file of a controller"),
        ('"OomScoreAdj"', '""', "sets nothing"),
        ("reclaimed_cores", "reclaimed", "Invalid enum value 'reclaimed'"),
        ('"500"', "500", "Expected `str`, got `int`"),
        ("qos_level_to", "level_to", "unknown field"),
        ("{", "", "is not a file of knobs"),
    ],
)
def test_a_wrong_file_of_knobs_is_refused_with_the_cause(tmp_path, old, new, message):
    (path := tmp_path / "knobs.json").write_text(json.dumps(KNOBS).replace(old, new, 1))
    with pytest.raises(NearfitError, match=message):
        read_knobs(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_of_knobs_reads_the_same_as_windows_saves_it(tmp_path, encoding):
    (plain := tmp_path / "plain").write_text(json.dumps(KNOBS))
    (other := tmp_path / "other").write_text(json.dumps(KNOBS, indent="\t"), encoding, newline="\r\n")
    assert read_knobs(other) == read_knobs(plain)
