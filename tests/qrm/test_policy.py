"""The policy over a real socket, on four nodes of 7 GiB in two sockets."""

import json

import grpc
import pytest

from nearfit._proto.qrm import api_pb2 as api
from tests.support.node import GIB
from tests.support.qrm import (
    BOUND,
    DEDICATED,
    ENHANCEMENT,
    EXCLUSIVE,
    LEVEL,
    RESIZING,
    TOTAL,
    lay_out,
    qos,
    request,
    serve,
    total,
)


@pytest.fixture
def caller(rig):
    return serve(rig)


def refused(message):
    return pytest.raises(grpc.RpcError, match=message)


def test_the_levels_sets_shrink_and_grow(caller):
    levels = {
        "web": {},
        "batch": qos("reclaimed"),
        "agent": qos("system"),
        "dns": qos("system", binding="true"),
    }
    for pod, annotations in levels.items():
        assert caller.admit(pod, 1, annotations)[0] == "0-3"

    def sets():
        found = caller.reconcile()
        return [found[f"{pod}/main"][0] for pod in levels]

    assert caller.admit("small", 0.5, BOUND, near=1) == ("1", 0.5)
    assert sets() == ["0,2-3", "0-3", "0-3", "0-3"]
    assert caller.admit("large", 15, EXCLUSIVE) == ("0,2-3", 21)
    assert sets() == ["", "0-3", "0-3", "1"]
    with refused("the NUMA nodes with no bound pod have 0"):
        caller.hints("late", 1)
    caller.remove("small")
    caller.admit("last", 1, EXCLUSIVE)
    assert sets() == ["", "0-3", "0-3", "0-3"]
    for pod in ("large", "last", "never seen"):
        caller.remove(pod)
    assert sets() == ["0-3"] * 4


def test_a_pod_is_charged_once_whatever_its_containers(rig, caller):
    pod = DEDICATED | total(5)
    assert caller.admit("a", 1, pod, container="init") is None
    assert caller.admit("a", 1, pod, container="logs") is None
    assert caller.admit("a", 4, pod, near=2) == ("2", 5)
    assert caller.admit("a", 1, pod, container="logs") == ("2", 0)
    for name, kind in (("debugger", api.EPHEMERAL), ("second", api.MAIN)):
        assert caller.admit("a", 1, pod, container=name, container_type=kind) == ("2", 0)
    assert [node["assigned_bytes"] for node in rig.node.status()["numa"]] == [0, 0, 5 * GIB, 0]


def test_replies_echo_the_request_and_only_what_is_kept(rig):
    caller = serve(
        rig,
        qrm_kept_annotations="team",
        qrm_kept_labels="app",
        qrm_enhancement_defaults="numa_exclusive=false",
    )
    annotations = {
        ENHANCEMENT: '{"numa_binding": "true", "n": 1}',
        "team": "x",
        "secret": "y",
        "numa_exclusive": "true",
    }
    identity = {"pod_role": "r", "pod_type": "t", "container_index": 3, "native_qos_class": "Burstable"}

    caller.allocate(
        "a", 1, annotations, [3], labels={"app": "z", LEVEL: "dedicated_cores", "other": "w"}, **identity
    )

    reply = caller.reply
    assert {key: getattr(reply, key) for key in identity} == identity
    assert reply.labels == {"app": "z", LEVEL: "shared_cores"}
    assert reply.annotations == {
        LEVEL: "shared_cores",
        "team": "x",
        "numa_binding": "true",
        "numa_exclusive": "false",
    }
    info = reply.allocation_result.resource_allocation["memory"]
    assert ([list(hint.nodes) for hint in info.resource_hints.hints], info.topology_assignments) == (
        [[3]],
        {3: GIB},
    )
    assert (
        caller.stub.PreStartContainer(api.PreStartContainerRequest(pod_uid="a"))
        == api.PreStartContainerResponse()
    )


@pytest.mark.parametrize(
    ("text", "gib"),
    [
        ('{"memory": "3Gi"}', 3),
        ('{"memory": 3221225472}', 3),
        ('{"memory": "3221225472000m"}', 3),
        ('{"cpu": "1"}', 2),
        ("{", 2),
        ('{"memory": "lots"}', 2),
        ('{"memory": "1Gi"}', 2),
    ],
)
def test_the_pods_total_or_else_the_containers_request(caller, text, gib):
    assert caller.admit("a", 2, BOUND | {TOTAL: text}) == ("0", gib)


def test_asking_again_gives_the_same_answer(caller):
    first = caller.hints("a", 10, EXCLUSIVE)
    assert caller.hints("a", 10, EXCLUSIVE) == first
    assert (
        caller.allocate("a", 10, EXCLUSIVE, [2, 3]) == caller.allocate("a", 10, EXCLUSIVE, []) == ("2-3", 14)
    )
    assert caller.hints("a", 10, EXCLUSIVE) == {(2, 3): True}


def test_allocate_checks_exclusivity_again(caller):
    assert (0,) in caller.hints("late", 1, EXCLUSIVE)
    caller.admit("first", 1, BOUND)
    with refused("on nodes of its own, and NUMA node 0 can give it 0"):
        caller.allocate("late", 1, EXCLUSIVE, [0])
    assert caller.allocate("late", 1, EXCLUSIVE, [0, 1]) == ("1", 7)
    with refused("NUMA node 1 can give it 0"):
        caller.allocate("intruder", 1, BOUND, [1])


def test_a_failed_reallocation_keeps_the_old_grant(caller):
    caller.admit("a", 3, BOUND)
    caller.allocate("b", 3, BOUND, [0])
    before = caller.reconcile()
    for annotations, hint in (
        (BOUND, [0]),
        (BOUND | RESIZING, [0]),
        (BOUND | RESIZING, [1]),
        (BOUND, []),
        ({}, []),
    ):
        with refused("nearfit: "):
            caller.allocate("a", 5, annotations, hint)
    assert caller.reconcile() == before
    assert caller.admit("a", 5, BOUND) == ("1", 5)


def test_resizing_in_place(caller):
    caller.admit("a", 3, BOUND, near=2)
    caller.admit("web", 3)
    assert [caller.admit("a", gib, BOUND | RESIZING) for gib in (7, 1)] == [("2", 7), ("2", 1)]
    assert [caller.admit("web", 2, marks)[1] for marks in ({}, RESIZING)] == [3, 2]
    for annotations, message in (
        (DEDICATED, "cannot be resized"),
        (qos("reclaimed"), "cannot be resized"),
        (BOUND, "has no allocation"),
    ):
        for ask in (caller.hints, caller.allocate):
            with refused(message):
                ask("b", 1, annotations | RESIZING, [0])


def test_in_pod_scope_the_containers_follow_the_pod_without_a_hint(rig, caller):
    assert caller.hints("a", 5, DEDICATED, container=None) == {(node,): True for node in range(4)}
    assert caller.allocate("a", 5, DEDICATED, [3], container=None) == ("3", 5)
    assert caller.allocate("a", 1, DEDICATED, [], container="logs") == ("3", 0)
    assert caller.allocate("a", 4, DEDICATED, []) == ("3", 5)
    assert caller.admit("a", 5, DEDICATED, container=None) == ("3", 5)
    assert caller.admit("web", 2, container=None) == ("0-2", 2)
    caller.admit("web", 1)

    assert caller.reconcile() == {"a/main": ("3", 5), "a/logs": ("3", 0), "web/main": ("0-2", 1)}
    assert rig.node.status()["numa"][3]["assigned_bytes"] == 5 * GIB


BAD = {
    "Write one of shared_cores": request("b", 1, {LEVEL: "gold\x1b"}),
    "is -1073741824.0. It must be a number of bytes": request("b", -1),
    "is nan": request("b", float("nan")),
    "is inf": request("b", float("inf"), container=None),
    "pod-aggregated-requests is -1073741824": request("b", 1, BOUND | total(-1), [0]),
    "names NUMA node 4, and there are 0,1,2,3": request("a", 1, BOUND, [0, 4]),
    "names NUMA node 18446744073709551615": request("b", 1, hint=[2**64 - 1]),
    "must have just one of memory": request("b", 1, resource_requests={"memory": 1, "cpu": 1}),
    "resource_requests has ''": request("b", 1, resource_requests={}),
    "must name its pod's UID": request("", 1),
    "limit of 253": request("b" * 254, 1),
    "limit of 16384": request("b", 1, {ENHANCEMENT: "[" * 20_000}),
    "container type 9": request("b", 1, container_type=9),
    'needs "numa_binding"': request("b", 1, qos("dedicated")),
}


def test_bad_input_gets_its_cause_and_changes_nothing(rig, caller):
    caller.admit("a", 1, BOUND)
    before = rig.node.checkpoint()
    for message, bad in BAD.items():
        is_pod = isinstance(bad, api.PodResourceRequest)
        for name in ("GetPodTopologyHints", "AllocateForPod") if is_pod else ("GetTopologyHints", "Allocate"):
            with pytest.raises(grpc.RpcError) as error:
                getattr(caller.stub, name)(bad)
            assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT
            assert message in error.value.details() and error.value.details().isprintable()
    assert rig.node.checkpoint() == before
    for broken in ("{", "[" * 9000, json.dumps({"numa_binding": "\ud800"})):
        assert caller.admit("c", 1, {ENHANCEMENT: broken}) == ("1-3", 1)


def test_a_failed_write_fails_the_call_and_only_calls_that_change_something(rig, caller):
    caller.admit("a", 1, BOUND)
    (obstacle := rig.host.state / ".checkpoint.json.tmp").mkdir()
    for change in (lambda: caller.admit("b", 1, BOUND), lambda: caller.remove("a")):
        with refused("cannot write"):
            change()
    assert caller.admit("a", 1, BOUND) == ("0", 1)
    caller.remove("unknown")
    assert caller.reconcile() == {"a/main": ("0", 1)}
    obstacle.rmdir()
    assert caller.admit("b", 1, BOUND) == ("0", 1)


def test_hugepages_and_nodes_without_cpus_or_memory_are_not_offered(rig):
    lay_out(rig, [8, 0, 8, 8], [0, 0, 1, 1])
    rig.numa((4, 80, "", [80] * 5))
    (pages := rig.host.root / "sys/devices/system/node/node0/hugepages/hugepages-1048576kB").mkdir(
        parents=True
    )
    (pages / "nr_hugepages").write_text("3\n")
    caller = serve(rig)
    assert caller.allocatable() == [4, 0, 7, 7]
    assert list(caller.hints("a", 5, BOUND)) == [(2,), (3,)]
    assert caller.admit("b", 1, qos("reclaimed")) == ("0,2-3", 0)


def test_nodes_that_do_not_divide_among_the_sockets_bind_nobody(rig):
    lay_out(rig, [8] * 3, [0, 0, 1])
    with refused("3 NUMA nodes do not divide evenly"):
        serve(rig).hints("a", 1, BOUND)
