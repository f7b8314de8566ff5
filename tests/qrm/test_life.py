"""Registration, crashes, and what happens between calls."""

import contextlib
import random
import signal
import threading
import time
from collections import Counter
from pathlib import Path

import grpc
import pytest

from nearfit._proto.qrm import api_pb2 as api
from nearfit.formats import checkpoint
from nearfit.model.allocation import QRM
from nearfit.model.errors import NearfitError
from nearfit.model.qrm import Entry, Knob, Level, Role
from nearfit.model.state import NodeState
from nearfit.node.frontends.qrm.reconciler import QrmReconciler
from nearfit.node.manager.pod_snapshot import PodSnapshot
from nearfit.node.manager.transaction import Transaction
from nearfit.placement.qrm.policy import allocate
from nearfit.placement.qrm.request import Request
from nearfit.placement.qrm.sets import entries_of
from tests.support.node import GIB
from tests.support.qrm import BOUND, EXCLUSIVE, RESIZING, SOCKET, Caller, qos, serve, total
from tests.support.values import with_qrm
from tests.support.waiting import eventually

OPTIONS = api.ResourcePluginOptions(with_topology_alignment=True, need_reconcile=True)


def test_a_watcher_finds_it_and_again_after_either_has_restarted(rig):
    caller = serve(rig)
    [(info, options)] = caller.registrations
    assert (info.type, info.name, info.endpoint, info.supported_versions, options) == (
        "ResourcePlugin",
        "memory",
        "",
        ["v1alpha1"],
        OPTIONS,
    )
    assert not rig.kubelet.plugins
    caller.admit("a", 1, BOUND)

    (caller.directory / SOCKET).unlink()
    eventually(lambda: "no QRM caller uses" in rig.node.probe("/readyz"))
    caller.discover("no handler registered for plugin type: ResourcePlugin")
    assert "A stock kubelet has no QRM" in rig.node.probe("/readyz")

    assert caller.discover().reconcile() == {"a/main": ("0", 1)} and rig.node.is_ready()
    assert rig.node.kill(signal.SIGTERM) == 0 and not list(caller.directory.iterdir())


@pytest.mark.parametrize("named", [True, False])
def test_it_registers_on_kubelet_sock_and_again_with_each_new_caller(rig, named):
    directory = rig.host.root / ("orm" if named else "kubelet/resource-plugins")
    rig.launch(apis="qrm", **{"qrm_socket_dir": directory} if named else {}).url()
    with contextlib.closing(Caller(directory)) as caller:
        for count in (1, 2, 3):
            caller.listen()
            eventually(lambda count=count: len(caller.registrations) == count and rig.node.is_ready())
            caller.admit(f"pod-{count}", 1)
        assert len(caller.reconcile()) == 3
    expected = api.RegisterRequest(
        version="v1alpha1", endpoint=SOCKET, resource_name="memory", options=OPTIONS
    )
    assert caller.registrations == [expected] * 3


def test_when_the_caller_falls_silent_it_is_not_ready_and_makes_a_new_socket(rig, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import nearfit.node.frontends.qrm.endpoint as e; e._SILENT_SECONDS = 2"
    )
    caller = serve(rig, {"PYTHONPATH": str(tmp_path)})
    first = (caller.directory / SOCKET).stat().st_ctime_ns
    for _ in range(6):
        time.sleep(0.5)
        assert caller.reconcile() == {} and rig.node.is_ready()
    eventually(lambda: not rig.node.is_ready() and (caller.directory / SOCKET).stat().st_ctime_ns != first)


def churn_once(caller, chance, told, doubtful):
    """A call that gets no answer may or may not have taken effect."""
    if len(told) > 5 or (told and chance.random() < 0.3):
        doubtful.add(pod := chance.choice(sorted(told)))
        del told[pod]
        caller.remove(pod)
    else:
        doubtful.add(pod := f"pod-{chance.getrandbits(32)}")
        annotations = chance.choice([BOUND, BOUND, EXCLUSIVE, {}, qos("reclaimed")])
        told[pod] = caller.admit(pod, chance.randint(1, 9), annotations), annotations
    doubtful.remove(pod)


def test_churn_and_kills_lose_no_grant_and_oversell_no_node(rig):
    chance, told, doubtful, bound_ever = random.Random(5), {}, set(), set()
    for _ in range(20):
        caller = serve(rig)
        for pod in doubtful:
            caller.remove(pod)
        doubtful.clear()
        now = caller.reconcile()
        bound = {
            pod: allocation
            for pod, (allocation, annotations) in told.items()
            if annotations in (BOUND, EXCLUSIVE)
        }
        assert now.keys() == {f"{pod}/main" for pod in told}
        assert {pod: now[f"{pod}/main"] for pod in bound} == bound
        booked = Counter()
        for pin in rig.node.status()["pins"]:
            booked.update(pin["numa"])
        assert (
            max(booked.values(), default=0) <= 7 * GIB
            and booked.total() == sum(gib for _, gib in bound.values()) * GIB
        )
        bound_ever |= bound.keys()

        (killer := threading.Timer(chance.uniform(0.02, 0.2), rig.node.kill)).start()
        while killer.is_alive():
            try:
                churn_once(caller, chance, told, doubtful)
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
                    assert error.code() == grpc.StatusCode.UNAVAILABLE
                    killer.join()
    assert len(bound_ever) > 15


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{")], ids=["missing", "cut"])
def test_a_damaged_checkpoint_loses_no_grant(rig, damage):
    serve(rig).admit("a", 10, EXCLUSIVE)
    rig.node.kill()
    damage(rig.host.state / "checkpoint.json")
    assert serve(rig).reconcile() == {"a/main": ("0-1", 14)}


def test_the_stored_sample_opens_whole():
    content = (Path(__file__).parents[1] / "fixtures/checkpoint-1-qrm.json").read_bytes()
    state = checkpoint.decode(content)
    knobs = {
        "high": Knob("1G", "memory", {"v2": "memory.high"}),
        "oom": Knob("500", oci_property="OomScoreAdj"),
    }
    assert entries_of(state, "web") == {
        "main": Entry("default", "web", Role.MAIN, Level.SHARED, quantity=GIB, follows_spec=True, knobs=knobs)
    }
    assert entries_of(state, "train")["main"] == Entry(
        "default", "train", Role.MAIN, Level.DEDICATED, True, True, 14 * GIB, {2: 7 * GIB, 10: 7 * GIB}
    )
    assert (len(state.imported), state.boot_id, state.machine.gpus[0].incident) == (
        64,
        "boot-1",
        "it raised Xid 48",
    )
    assert checkpoint.encode(state) == content


def test_one_write_for_each_change_and_none_otherwise(rig):
    caller = serve(rig)

    def writes():
        return rig.node.series("checkpoint_writes_total", "result")["ok"]

    before = writes()
    for _ in range(2):
        caller.admit("web", 1)
        caller.admit("a", 1, BOUND)
        caller.reconcile()
    caller.remove("a")
    caller.remove("a")
    rig.node.reconciles(2)
    assert writes() - before == 3


def test_a_pod_that_nobody_removed_ends_once_neither_source_knows_it(rig, api_server):
    caller = serve(rig, api_server.env, api_server="auto", qrm_residual_grace="1s")
    running, _ = rig.outsider("running")
    api_server.add_pod("starting", "starting")
    api_server.fail(503)
    for pod in (running, "starting", "residual"):
        caller.admit(pod, 1, BOUND)
    rig.node.reconciles(3)
    assert len(caller.reconcile()) == 3, "without the API server, nothing is known to have ended"

    api_server.fail(None)

    eventually(lambda: caller.reconcile().keys() == {f"{running}/main", "starting/main"})


def test_the_grace_of_a_pod_starts_again_with_each_allocate(rig):
    caller = serve(rig, qrm_residual_grace="3s")
    caller.admit("static", 1, BOUND)
    for _ in range(50):
        time.sleep(0.2)
        assert "static/main" in caller.reconcile()
        caller.admit("static", 1, BOUND)
    eventually(lambda: not caller.reconcile())


def test_no_pod_is_residual_while_it_may_come_back_from_a_reboot():
    entry = Entry("default", "a", Role.MAIN, Level.SHARED)
    state, left = with_qrm(NodeState(boot_id="old"), {"a": {"main": entry}}), []
    reconciler = QrmReconciler(10, {}, iter([0, 100, 200]).__next__)
    for in_grace in (True, True, False):
        reconciler.sync(transaction := Transaction(state), PodSnapshot({}, "new", in_grace, None))
        left.append(len(transaction.state.of(QRM)))
    assert left == [1, 1, 0]


def test_a_container_past_the_limit_is_refused():
    entry = Entry("default", "a", Role.MAIN, Level.RECLAIMED)
    state = with_qrm(NodeState(), {str(n): {"main": entry} for n in range(4095)})
    state = state.with_allocation(allocate(state, Request("a", "main", entry, 0)).allocation)
    with pytest.raises(NearfitError, match="4096 containers, which is the limit"):
        allocate(state, Request("b", "main", entry, 0))


def test_a_resize_that_turns_exclusive_needs_the_node_to_itself(rig):
    caller = serve(rig)
    for pod in "ab":
        caller.allocate(pod, 2, BOUND, [0])
    with pytest.raises(grpc.RpcError, match="on nodes of its own"):
        caller.allocate("a", 1, qos("shared", binding="true", exclusive="true") | RESIZING, [0])
    assert caller.admit("b", 5, BOUND | RESIZING) == ("0", 5)


def test_shared_pods_follow_their_specs_if_the_caller_cannot_tell_of_a_resize(rig, api_server):
    caller = serve(rig, api_server.env, api_server="auto")
    pods = {
        "up": ({}, 5),
        "down": ({}, 1),
        "bound-up": (BOUND, 5),
        "bound-down": (BOUND, 1),
        "told": (total(2), 1),
        "absurd": ({}, 5 << 30),
    }
    for pod, (annotations, gib) in pods.items():
        caller.admit(pod, 2, annotations)
        api_server.add_pod(pod, pod, requests={"memory": f"{gib}Gi"})
    eventually(lambda: [caller.reconcile()[f"{pod}/main"][1] for pod in pods] == [5, 1, 2, 1, 2, 2])
