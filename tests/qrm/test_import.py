"""Taking over from Katalyst. The samples' checksums were made by go-spew, over each release's own structs."""

import json
import socket
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nearfit.config.node import load_settings
from nearfit.formats import checkpoint
from nearfit.model.allocation import QRM
from nearfit.model.errors import NearfitError
from nearfit.model.state import NodeState
from nearfit.node.frontends.qrm.katalyst import take_over
from nearfit.node.manager.transaction import Transaction
from tests.support.mutation import mutate
from tests.support.node import nearfit
from tests.support.qrm import BOUND, SOCKET, Caller, serve
from tests.support.waiting import eventually

IMPORTED = {
    "train/main": ("2,10", 14),
    "train/logs": ("2,10", 0),
    "web/main": ("0", 1),
    "batch/main": ("0,2,10", 0),
}


def sample(release="0.5.13"):
    return (Path(__file__).parents[1] / f"fixtures/katalyst-{release}.json").read_bytes()


@pytest.fixture
def state(rig, tmp_path):
    rig.numa(*((node, 8, str(node), [10] * 3) for node in (0, 2, 10)))
    path = tmp_path / "memory_plugin_state"
    path.write_bytes(sample())
    rig.flags["katalyst-state"] = str(path)
    return path


@pytest.mark.parametrize("release", ["0.5.13", "0.5.16", "0.5.34"])
def test_each_layout_is_imported_once_and_never_written(rig, state, release):
    state.write_bytes(sample(release))
    before = state.stat().st_ctime_ns, state.parent.stat().st_ctime_ns

    caller = serve(rig)

    assert caller.reconcile() == IMPORTED
    assert caller.listing()["web/main"].resource_allocation["oom"].allocation_result == "500"
    assert list(caller.hints("new", 1, BOUND)) == [(0,)]
    caller.remove("train")
    rig.node.kill()
    assert serve(rig).reconcile().keys() == {"web/main", "batch/main"}
    assert (state.stat().st_ctime_ns, state.parent.stat().st_ctime_ns) == before


@pytest.mark.parametrize(
    ("old", "new", "message", "skippable"),
    [
        (b'"pod_name":"web"', b'"pod_name":"wet"', "its checksum does not match", True),
        (b'"dynamic"', b'"static"', "its policy is 'static'", True),
        (b'"checksum"', b'"checks', "is not Katalyst's memory state", False),
    ],
)
def test_a_damaged_file_stops_the_start_unless_it_is_trusted(rig, state, old, new, message, skippable):
    state.write_bytes(content := sample().replace(old, new))
    node = rig.launch(apis="qrm")
    assert node.child.wait(60) == 1
    assert message in node.log.read_text() and "--katalyst-state=none" in node.log.read_text()
    assert message in " ".join(
        nearfit("doctor", *(f"--{k}={v}" for k, v in rig.flags.items())).stdout.split()
    )

    if skippable:
        assert serve(rig, skip_memory_state_corruption="true").reconcile() == IMPORTED
    else:
        assert rig.launch(skip_memory_state_corruption="true").child.wait(60) == 1
    assert state.read_bytes() == content


def test_of_a_pods_charged_containers_the_largest_keeps_its_charge(rig, state):
    content = json.loads(sample())
    train = content["pod_resource_entries"]["memory"]["train"]
    small = train["main"] | {"numa_allocation_result": "0", "topology_aware_allocations": {"0": 1}}
    train |= {"a": small, "debugger": small | {"container_type": "EPHEMERAL"}}
    state.write_text(json.dumps(content, sort_keys=True))
    found = serve(rig, skip_memory_state_corruption="true").reconcile()
    assert [found[f"train/{name}"] for name in ("main", "a")] == [("2,10", 14), ("2,10", 0)]
    assert found["train/debugger"][0] == "2,10"


def test_beside_kubelet_sock_it_also_waits_for_katalysts_plugin(rig):
    (watched := rig.host.root / "kubelet/plugins_registry").mkdir()
    with socket.socket(socket.AF_UNIX) as theirs:
        theirs.bind(str(watched / "qrm_memory_plugin_dynamic.sock"))
        theirs.listen()
        node = rig.launch(apis="qrm", qrm_socket_dir=watched.with_name("resource-plugins"))
        eventually(lambda: "Katalyst's own memory plugin is running" in node.probe("/readyz"))


def test_it_waits_for_katalysts_plugin_to_stop_and_takes_its_last_word(rig, state):
    caller = Caller(rig.host.root / "kubelet/plugins_registry")
    caller.directory.mkdir()
    state.write_text("{")
    with socket.socket(socket.AF_UNIX) as theirs:
        theirs.bind(str(caller.directory / "qrm_memory_plugin_dynamic.sock"))
        theirs.listen()
        node = rig.launch(apis="qrm")
        eventually(lambda: "Katalyst's own memory plugin is running" in node.probe("/readyz"))
        assert not (caller.directory / SOCKET).exists()
        state.write_bytes(sample())

    assert caller.discover().reconcile() == IMPORTED


def test_after_a_spell_back_on_katalyst_both_sides_pods_are_kept(rig, state):
    caller = serve(rig, katalyst_state="none")
    caller.allocate("ours", 3, BOUND, [0])
    caller.allocate("train", 1, BOUND, [0])
    rig.node.kill()
    assert serve(rig, katalyst_state=state).reconcile() == IMPORTED | {
        "ours/main": ("0", 3),
        "web/main": ("", 1),
    }


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_any_nonsense_is_imported_or_refused_and_what_is_imported_can_be_stored(tmp_path, data):
    (path := tmp_path / "state").write_bytes(mutate(data, json.loads(sample("0.5.34"))))
    try:
        take_over(
            transaction := Transaction(NodeState()),
            load_settings({"katalyst-state": str(path), "skip-memory-state-corruption": "true"}, {}),
        )
    except NearfitError as error:
        assert str(error).isprintable()
    else:
        state = transaction.state
        assert checkpoint.decode(checkpoint.encode(state)).of(QRM) == state.of(QRM)
