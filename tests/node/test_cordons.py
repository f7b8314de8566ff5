"""Cordoning one GPU by the node's annotation."""

import json
import socket

import pytest

from nearfit.exporter.allocations import from_state
from nearfit.model.cordons import LONGEST_ANNOTATION, names_gpu, parse_cordons, unmatched_warning
from nearfit.model.machine import CORDONED, Gpu, Machine
from nearfit.model.names import BOOKS, CORDONED_GPUS
from nearfit.model.pod_names import Names
from nearfit.model.state import NodeState
from tests.support.api_server import NODE
from tests.support.node import GIB, MEMORY, WHOLE, nearfit
from tests.support.rigs import gpus_of
from tests.support.standin import gpu, uuid
from tests.support.waiting import eventually

GPUS = [Gpu(uuid(index), index, GIB, GIB) for index in range(12)]


@pytest.fixture
def api(rig, api_server):
    def run(name, limits):
        pod = rig.kubelet.admit(name, {"main": limits})
        api_server.add_pod(pod.uid, name)
        rig.kubelet.start_containers(pod)
        return pod

    api_server.start_node = lambda **flags: rig.start(api_server.env, api_server="auto", **flags)
    api_server.cordon = lambda text: api_server.label(api_server.labels, {CORDONED_GPUS: text})
    api_server.run = run
    return api_server


def unavailable(node):
    return [row["unavailable"] for row in node.status()["gpus"]]


def withheld(node):
    return [row["withheld"] for row in node.checkpoint()["gpus"]]


@pytest.mark.parametrize(
    ("annotation", "indexes"),
    [
        ("", []),
        (" , \n", []),
        ("1", [1]),
        ("10", [10]),
        ("00,03", [0, 3]),
        ("2, 0,\r\n5\t2,", [0, 2, 5]),
        (f"{uuid(10).upper()} {uuid(11).lower()}", [10, 11]),
    ],
)
def test_ordinary_spellings_name_the_same_gpus(annotation, indexes):
    entries = parse_cordons(annotation)
    assert [found.index for found in GPUS if any(names_gpu(entry, found) for entry in entries)] == indexes
    assert unmatched_warning(entries, GPUS) == ""


@pytest.mark.parametrize(
    "entry", ["12", "-1", "-0", "0-3", "all", "*", "1.0", "\u0661", "GPU-", uuid(1)[:-1]]
)
def test_an_entry_that_is_no_index_or_uuid_names_nothing(entry):
    assert not any(names_gpu(entry, found) for found in GPUS)
    assert repr(entry) in unmatched_warning(parse_cordons(f"0,{entry}"), GPUS)


def test_the_warning_is_short_and_printable_whatever_the_entries():
    entries = parse_cordons(" ".join(["\x1b[2J", "x" * 2000, *map(str, range(100, 500))]))
    warning = unmatched_warning(entries, GPUS)
    assert warning.isprintable() and len(warning) < 400 and "and 399 more" in warning


def test_the_exporter_knows_who_holds_a_gpu_that_is_only_cordoned():
    reasons = [[CORDONED], ["another plugin"], [CORDONED, "another plugin"]]
    gpus = [Gpu(uuid(n), n, GIB, GIB).with_cordons(found) for n, found in enumerate(reasons)]
    assert [found.unavailable for found in gpus] == [CORDONED, "another plugin", CORDONED]
    assert from_state(NodeState(Machine(tuple(gpus))), Names({}, {})).unknown_gpus == {uuid(1), uuid(2)}


def test_a_cordoned_gpu_keeps_its_pods_and_takes_no_new_one(rig, api):
    node = api.start_node()
    old = api.run("old", {MEMORY: 10})
    assert gpus_of(old) == [0]

    api.cordon("0")

    eventually(lambda: len(rig.kubelet.healthy(MEMORY)) == 79 + 10)
    assert set(old.held["main"][MEMORY][0]) <= set(rig.kubelet.healthy(MEMORY))
    assert unavailable(node) == ["cordoned", ""] and node.status()["warnings"] == []
    assert "cordoned" in nearfit("status", "--state-dir", node.state).stdout.splitlines()[1]
    eventually(lambda: json.loads(api.annotations[BOOKS])["machine"]["gpus"][0]["unavailable"] == "cordoned")
    rig.kubelet.start_containers(old)
    assert (gpus_of(old), gpus_of(api.run("new", {MEMORY: 10}))) == ([0], [1])

    api.cordon(None)

    eventually(lambda: len(rig.kubelet.healthy(MEMORY)) == 158)
    eventually(lambda: [reason for reason, _ in api.events(NODE)] == ["GpuCordoned", "GpuUncordoned"])
    assert node.series("api_requests_total", "request", "code")["list nodes", "200"] == 1


def test_a_whole_gpu_is_cordoned_when_nearfit_writes_nothing_to_the_node(rig, api):
    node = api.start_node(whole_gpus="all", node_labels="false", publish_books="false", node_status="false")
    [held] = gpus_of(api.run("holder", {WHOLE: 1}))

    api.cordon(f"{uuid(0).lower()},{uuid(1)}")

    eventually(lambda: rig.kubelet.healthy(WHOLE) == [uuid(held)])
    assert unavailable(node) == ["cordoned"] * 2
    assert {word for word, _ in api.writes} <= {"events"}


def test_an_entry_that_names_no_gpu_warns_once_and_the_others_count(api):
    api.cordon("7, 1 \x1b[2J")
    node = api.start_node()

    [warning] = eventually(lambda: node.status()["warnings"])
    node.reconciles(2)

    assert "'7', '\\x1b[2J'" in warning and unavailable(node) == ["", "cordoned"]
    assert [text for reason, text in api.events(NODE) if reason == "InvalidCordon"] == [warning]
    api.cordon("1")
    eventually(lambda: node.status()["warnings"] == [])


def test_an_annotation_over_the_limit_changes_no_cordon(api):
    api.cordon("1".ljust(LONGEST_ANNOTATION))
    node = api.start_node()
    eventually(lambda: unavailable(node) == ["", "cordoned"])

    api.cordon("0".ljust(LONGEST_ANNOTATION + 1))

    eventually(lambda: any("the limit is 4096" in text for text in node.status()["warnings"]))
    assert unavailable(node) == ["", "cordoned"]


def test_a_cordon_outlasts_restarts_without_the_api_server_whatever_else_withholds_the_gpu(rig, api):
    api.cordon("1")
    node = api.start_node()
    eventually(lambda: withheld(node) == ["", "cordoned"])
    node.kill()
    api.fail(503)
    api.cordon("0")

    rig.standin.also("delay call=* ms=600000")
    node = rig.launch(api.env)
    silent = "NVML has not answered for it"
    eventually(lambda: withheld(node) == [silent, f"cordoned, and {silent}"], 60)
    node.kill()
    rig.standin.also()
    with socket.socket(socket.AF_UNIX) as rival:
        rival.bind(str(rig.host.plugins / "nvidia-gpu.sock"))
        rival.listen(128)
        node = rig.launch(api.env)
        eventually(lambda: "another GPU plugin" in withheld(node)[0])
        node.kill()
    node = rig.launch(api.env)
    eventually(lambda: withheld(node) == ["", "cordoned"])
    eventually(lambda: any("cordons stay as they are" in text for text in node.status()["warnings"]))

    api.fail(None)

    eventually(lambda: unavailable(node) == ["cordoned", ""])


def test_in_one_pool_a_cordon_and_a_first_slice_lower_the_counts_of_both_kinds(rig, api):
    rig.standin.describe(gpu(0), gpu(1), gpu(2))
    api.set_node_status(allocatable={MEMORY: "237", WHOLE: "3"})
    api.start_node()

    api.cordon("0")
    eventually(lambda: api.node_status["allocatable"] == {MEMORY: "158", WHOLE: "2"})
    api.run("a", {MEMORY: 50})
    api.run("b", {MEMORY: 50})

    eventually(lambda: api.node_status["allocatable"] == {MEMORY: "158", WHOLE: "0"})
