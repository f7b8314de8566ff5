"""Both APIs at once: two NUMA nodes of 64 GiB, with a GPU on each."""

import grpc
import pytest

from nearfit.simulation.kubelet import NotStarted
from tests.support.node import COUNT, GIB, HOST, MEMORY, WHOLE, nearfit
from tests.support.qrm import BOUND, DEDICATED, EXCLUSIVE, lay_out, serve
from tests.support.rigs import gpus_of
from tests.support.waiting import eventually


@pytest.fixture
def both(rig):
    lay_out(rig, [65, 65], [0, 1])
    return lambda env=None, **flags: serve(rig, env, apis="device-plugin,qrm", gpu_backend="nvml", **flags)


def assigned(rig):
    return [node["assigned_bytes"] / GIB for node in rig.node.status()["numa"]]


def test_memory_granted_through_one_api_is_gone_from_the_other(rig, both):
    caller = both()
    rig.run("sliced", {MEMORY: 10, HOST: 40})
    assert caller.allocatable() == [24, 64]
    assert list(caller.hints("a", 30, BOUND)) == [(1,)]
    assert list(caller.hints("a", 1, EXCLUSIVE)) == [(1,), (0, 1)]
    with pytest.raises(grpc.RpcError, match="NUMA node 0 can give it 24"):
        caller.allocate("a", 30, BOUND, [0])

    caller.admit("a", 50, BOUND)

    eventually(lambda: len(rig.kubelet.healthy(HOST)) == 128 - 50)
    waiter = rig.kubelet.admit("waiter", {"main": {HOST: 30}})
    with pytest.raises(NotStarted, match="the best has 24"):
        rig.kubelet.start_containers(waiter)
    caller.remove("a")
    eventually(lambda: assigned(rig) == [40, 30] and len(rig.kubelet.healthy(HOST)) == 128)


@pytest.mark.parametrize(
    ("through_qrm", "charged"), [((DEDICATED, 60), 60), ((DEDICATED, 10), 40), ((EXCLUSIVE, 1), 64)]
)
def test_a_pod_on_both_is_charged_once_and_gets_the_gpu_on_its_node(rig, both, through_qrm, charged):
    caller = both()
    pod = rig.kubelet.admit("a", {"main": {MEMORY: 10, HOST: 40}})
    caller.admit(pod.uid, through_qrm[1], through_qrm[0], near=1)

    rig.kubelet.start_containers(pod)

    assert (gpus_of(pod), assigned(rig)) == ([1], [0, charged])
    assert rig.mems(pod) == "", "the caller sets it"
    rig.node.kill()
    caller = both()
    assert rig.node.series("pod_numa_memory_assigned_bytes", "pod", "numa") == {("a", "1"): charged * GIB}
    caller.remove(pod.uid)
    assert assigned(rig) == [0, 40]


def test_a_bound_pod_waits_for_a_gpu_on_its_node(rig, both):
    caller = both()
    rig.run("first", {MEMORY: 70})
    pod = rig.kubelet.admit("a", {"main": {MEMORY: 20}})
    caller.admit(pod.uid, 1, BOUND, near=0)
    with pytest.raises(NotStarted, match="QRM pinned it to NUMA node 0, where no GPU has room"):
        rig.kubelet.start_containers(pod)


def test_with_an_api_server_it_is_offered_only_nodes_where_its_slice_fits(rig, both, api_server):
    caller = both(api_server.env, api_server="auto")
    first = rig.kubelet.admit("first", {"main": {MEMORY: 70}})
    api_server.add_pod(first.uid, "first")
    rig.kubelet.start_containers(first)
    for name, gib in (("small", 9), ("large", 20), ("huge", 100)):
        api_server.add_pod(name, name, limits={MEMORY: str(gib)})
    assert [list(caller.hints(name, 1, BOUND)) for name in ("small", "large", "huge")] == [
        [(0,), (1,)],
        [(1,)],
        [(0,), (1,)],
    ]
    caller.admit("large", 1, BOUND)
    eventually(
        lambda: api_server.events("large") == [("MemoryBound", "Allocated 1 GiB on NUMA node 1 through QRM")]
    )


def test_a_caller_that_asks_after_the_start_is_led_to_the_gpu_and_the_pin(rig, both):
    caller = both()
    rig.run("first", {MEMORY: 70})
    sliced, pinned, unbound = (
        rig.run(name, {MEMORY: 20} | more) for name, more in (("a", {}), ("b", {HOST: 5}), ("c", {HOST: 5}))
    )
    assert caller.admit(unbound.uid, 5) == ("1", 5)
    with pytest.raises(grpc.RpcError, match="NUMA node 0 can give it 0"):
        caller.allocate(pinned.uid, 5, BOUND, [0])
    assert [caller.admit(pod.uid, 5, BOUND) for pod in (sliced, pinned)] == [("1", 5)] * 2
    assert assigned(rig) == [0, 15]


def test_a_pod_pinned_to_two_nodes_is_not_bound_to_one(rig, both):
    caller = both()
    pod = rig.run("wide", {MEMORY: 20, COUNT: 2, HOST: 40})
    assert assigned(rig) == [20, 20]
    for call, *args in [
        (caller.hints, BOUND),
        (caller.allocate, BOUND, [0]),
        (caller.allocate, EXCLUSIVE, [0]),
    ]:
        with pytest.raises(grpc.RpcError, match="can be bound only to all of them"):
            call(pod.uid, 5, *args)
    caller.allocate("other", 1, BOUND, [1])
    with pytest.raises(grpc.RpcError, match="can be bound only to all of them"):
        caller.allocate(pod.uid, 5, EXCLUSIVE, [0, 1])
    caller.remove("other")
    assert caller.admit(pod.uid, 5, EXCLUSIVE) == ("0-1", 128)


def test_a_node_that_an_exclusive_pod_will_not_get_does_not_make_a_hint_near(rig, both):
    caller = both()
    pod = rig.run("a", {MEMORY: 10})
    caller.allocate("other", 1, BOUND, gpus_of(pod))
    assert caller.hints(pod.uid, 1, EXCLUSIVE) == {(1 - gpus_of(pod)[0],): True, (0, 1): False}


def test_whole_gpus_align_through_hints(rig, both):
    caller = both(whole_gpus="all")
    [device] = [found for found in rig.kubelet.plugins[WHOLE].devices if found.ID.startswith("GPU-00000001")]
    assert caller.admit("a", 8, DEDICATED, near=device.topology.nodes[0].ID) == ("1", 8)


def test_status_and_metrics_show_the_grants(rig, both):
    caller = both()
    caller.admit("a", 8, EXCLUSIVE, pod_name='train"[red]')
    caller.admit("b", 2)

    for _ in ("running", "from the checkpoint"):
        status = rig.node.status()
        assert status["pins"] == [
            {"pod_uid": "a", "namespace": "default", "pod": 'train"[red]', "numa": {"0": 64 * GIB}}
        ]
        rows = [
            (r["pod_uid"], r["qos_level"], r["numa_exclusive"], r["numa_nodes"], r["quantity_bytes"])
            for r in status["qrm"]
        ]
        assert rows == [
            ("a", "dedicated_cores", True, [0], 64 * GIB),
            ("b", "shared_cores", False, [1], 2 * GIB),
        ]
        assert 'default/train"[red] main dedicated exclusive 0 64' in " ".join(
            nearfit("status", "--state-dir", rig.host.state).stdout.split()
        )
        if status["live"]:
            assert rig.node.series("container_qrm_memory_bytes", "pod", "numa_nodes") == {
                ('train"[red]', "0"): 64 * GIB,
                ("b", "1"): 2 * GIB,
            }
            assert rig.node.series("numa_memory_free_bytes", "numa") == {"0": 0, "1": 64 * GIB}
            assert (
                rig.node.series("kubelet_calls_total", "resource", "method", "code")[
                    "memory", "Allocate", "OK"
                ]
                == 2
            )
        rig.node.kill()


def test_with_qrm_turned_off_its_grants_still_count(rig, both):
    both().admit("a", 1, EXCLUSIVE)
    rig.node.kill()
    rig.start(apis="device-plugin")
    assert gpus_of(rig.run("b", {MEMORY: 10, HOST: 1})) == [1]
