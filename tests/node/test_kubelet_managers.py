"""The state files of the kubelet's CPU and Memory Managers, as each version writes them."""

import json

import pytest

from nearfit.kubelet.manager_state import KubeletManagerState
from nearfit.model.errors import NearfitError

BLOCKS = {node: [{"numaAffinity": [node], "type": "memory", "size": 1 << 30}] for node in (0, 1)}
MEMORY = {
    "policyName": "Static",
    "entries": {"plain": {"main": BLOCKS[0]}},
    "podEntries": {"pod-level": {"memoryBlocks": BLOCKS[1]}, "empty": {}},
}
CPUS = {
    "policyName": "static",
    "entries": {"plain": {"main": "2-3"}},
    "podEntries": {"pod-level": {"cpuSet": "4,6"}, "empty": {}},
}
FORMS = {
    "at the top": lambda state: state,
    "in data, beside an older copy": lambda state: state | {"podEntries": None, "data": json.dumps(state)},
    "in data alone": lambda state: {"data": json.dumps(state), "dataChecksum": 1},
}


@pytest.mark.parametrize("form", FORMS)
def test_containers_and_pod_level_entries_are_read(tmp_path, form):
    (tmp_path / "memory_manager_state").write_text(json.dumps(FORMS[form](MEMORY)))
    (tmp_path / "cpu_manager_state").write_text(json.dumps(FORMS[form](CPUS)))
    managers, pods = KubeletManagerState(tmp_path), ("plain", "pod-level", "empty", "other")

    assert managers.pins_memory()
    assert [managers.pinned_nodes(pod) for pod in pods] == [{0}, {1}, set(), set()]
    assert [managers.exclusive_cpus(pod) for pod in pods] == [{2, 3}, {4, 6}, set(), set()]


@pytest.mark.parametrize("state", [{"data": '{"policyName": "Sta'}, {"data": 4}, {"state": MEMORY}])
def test_an_unknown_shape_names_the_file_and_the_supported_versions(tmp_path, state):
    (tmp_path / "memory_manager_state").write_text(json.dumps(state))
    with pytest.raises(
        NearfitError, match=r"memory_manager_state is not in the shape that Kubernetes 1\.31 to"
    ):
        KubeletManagerState(tmp_path).pinned_nodes("plain")
