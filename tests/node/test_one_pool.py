"""By default an idle GPU serves whichever request comes first, and never both kinds at once."""

import asyncio
import json
import time

import pytest

from nearfit._proto.deviceplugin import api_pb2 as api
from nearfit.formats import annotation
from nearfit.model.allocation import WHOLE_GPUS
from nearfit.model.machine import Pool
from nearfit.node.frontends.deviceplugin.departures import LINGER_SECONDS, Departures
from nearfit.node.frontends.deviceplugin.device_lists import Item
from nearfit.node.frontends.deviceplugin.slices import Refused
from nearfit.node.manager import transaction
from nearfit.simulation.kubelet import Connection, NotStarted
from tests.support.node import COUNT, GIB, MEMORY, PERCENT, WHOLE
from tests.support.rigs import force_delete, gpus_of, is_held_back, listening
from tests.support.standin import gpu, uuid
from tests.support.waiting import eventually


def offered(rig):
    """The healthy IDs of whole GPUs, GiB and percent. No ID may be unhealthy."""
    plugins = rig.kubelet.plugins
    assert all(device.health == "Healthy" for plugin in plugins.values() for device in plugin.devices)
    return tuple(len(plugins[name].devices) for name in (WHOLE, MEMORY, PERCENT))


def allocate(rig, *indexes):
    request = api.AllocateRequest(container_requests=[{"devices_ids": map(uuid, indexes)}])
    return rig.kubelet.plugins[WHOLE].stub.Allocate(request, timeout=5).container_responses[0]


def admit_with_no_cgroup(desk, name, limits):
    pod = desk.kubelet.admit(name, {"main": limits})
    desk.host.remove_pod(pod.uid)
    return pod


def test_each_kind_leaves_the_others_lists_and_comes_back(desk):
    desk.start()
    assert offered(desk) == (2, 160, 200)

    sliced = desk.run("sliced", {MEMORY: 10})
    desk.tick()
    assert (desk.kubelet.healthy(WHOLE), offered(desk)) == ([uuid(1)], (1, 160, 200))

    whole = desk.run("whole", {WHOLE: 1})
    desk.tick()
    assert (gpus_of(sliced), gpus_of(whole), offered(desk)) == ([0], [1], (1, 80, 100))

    desk.kubelet.delete(sliced)
    desk.kubelet.delete(whole)
    desk.tick()
    assert offered(desk) == (2, 160, 200)
    assert gpus_of(desk.run("both", {WHOLE: 2})) == [0, 1]
    desk.start()
    assert offered(desk) == (2, 0, 0)


@pytest.mark.parametrize("first", [{WHOLE: 1}, {MEMORY: 1}], ids=["whole", "sliced"])
def test_a_gpu_is_idle_only_once_its_last_process_has_ended(desk, first):
    desk.gpus((80, 0))
    desk.start()
    force_delete(desk, old := desk.run("old", first))
    desk.tick()
    desk.kubelet.write_checkpoint()
    desk.tick(600)
    assert offered(desk) == ((1, 0, 0) if WHOLE in first else (0, 80, 100))
    desk.host.remove_pod(old.uid)
    desk.tick()
    assert offered(desk) == (1, 80, 100)


def test_held_ids_stay_listed_when_the_list_shrinks_below_them(desk):
    desk.start()
    low, high = desk.run("low", {MEMORY: 80}), desk.run("high", {MEMORY: 30})
    desk.kubelet.delete(low)
    desk.tick()
    desk.run("whole", {WHOLE: 1})
    desk.tick()
    assert offered(desk) == (1, 80, 100)
    assert set(high.held["main"][MEMORY][0]) <= set(desk.kubelet.healthy(MEMORY))


@pytest.mark.parametrize("has_cgroup", [True, False])
def test_an_admitted_slice_keeps_its_ids_and_waits_if_a_whole_pod_takes_its_room(desk, has_cgroup):
    desk.start()
    late = admit_with_no_cgroup(desk, "late", {MEMORY: 10})
    if has_cgroup:
        desk.host.add_pod(late.uid, late.name, None)
    whole = desk.run("whole", {WHOLE: 2})
    desk.tick()
    assert set(desk.kubelet.healthy(MEMORY)) == set(late.held["main"][MEMORY][0])
    with pytest.raises(Refused, match=r"waiting for room.*GPU 0,1 is held as nvidia.com/gpu"):
        desk.bring_back(late)
    desk.kubelet.delete(whole)
    desk.tick()
    desk.kubelet.start_containers(late)
    assert offered(desk) == (1, 160, 200)


@pytest.mark.parametrize("meanwhile", ["nothing", "an hour", "a restart"])
def test_a_gpu_given_whole_takes_no_slice_although_its_pod_has_no_cgroup_yet(desk, meanwhile):
    desk.gpus((80, 0))
    desk.start()
    sliced = desk.kubelet.admit("sliced", {"main": {MEMORY: 1}})
    whole = admit_with_no_cgroup(desk, "whole", {WHOLE: 1})
    if meanwhile == "an hour":
        desk.tick(3)
        desk.tick(3600)
    elif meanwhile == "a restart":
        desk.start()
    with pytest.raises(Refused, match=f"given GPU 0 whole to pod {whole.uid}"):
        desk.kubelet.start_containers(sliced)

    del desk.kubelet.pods[whole.uid]
    desk.kubelet.write_checkpoint()
    desk.tick(3)
    desk.tick(60)
    desk.kubelet.start_containers(sliced)
    assert gpus_of(sliced) == [0]


def test_a_gpu_given_whole_takes_no_slice_before_the_kubelet_has_written_that_down(desk):
    desk.start()
    allocate(desk, 0)
    assert gpus_of(desk.run("first", {MEMORY: 80})) == [1]
    # The kubelet has written its checkpoint since, and the pod is not in it: it was refused.
    desk.tick(3)
    assert gpus_of(desk.run("second", {MEMORY: 80})) == [0]


def test_a_gpu_given_whole_during_the_search_is_left_to_that_pod(desk, monkeypatch):
    desk.start()
    place = transaction.place

    def interrupted(state, request):
        monkeypatch.undo()
        outcome = place(state, request)
        assert list(outcome.loads) == [uuid(0)]
        assert not any("gate" in device.name for device in allocate(desk, 0).cdi_devices)
        return outcome

    monkeypatch.setattr(transaction, "place", interrupted)
    assert gpus_of(desk.run("sliced", {MEMORY: 1})) == [1]


def test_a_kubelet_with_an_old_list_is_advised_away_from_a_sliced_gpu(desk):
    desk.start()
    assert gpus_of(desk.run("sliced", {MEMORY: 1})) == [0]
    assert desk.kubelet.healthy(WHOLE) == [uuid(0), uuid(1)]
    assert gpus_of(desk.run("whole", {WHOLE: 1})) == [1]


def test_a_pod_that_is_given_a_sliced_gpu_waits_for_it_and_is_not_overtaken(desk, runtime):
    desk.gpus((80, 0))
    desk.start()
    sliced = desk.run("sliced", {MEMORY: 1})
    whole = desk.kubelet.admit("whole", {"main": {WHOLE: 1}})
    later = desk.kubelet.admit("later", {"main": {MEMORY: 1}})
    desk.tick(3)
    desk.tick(600)
    assert is_held_back(desk, whole) and desk.kubelet.healthy(WHOLE) == [uuid(0)]
    with pytest.raises(Refused, match="waiting for room"):
        desk.kubelet.start_containers(later)
    assert json.loads(annotation.encode(desk.state, 0))["whole"] == [[whole.uid, [uuid(0)]]]

    desk.kubelet.delete(sliced)
    desk.tick()
    assert not is_held_back(desk, whole)
    assert (list(desk.state.of(WHOLE_GPUS)), list(desk.state.waiting)) == ([whole.uid], [later.uid])


def test_without_cdi_that_pod_is_refused(desk):
    desk.start()
    desk.run("sliced", {MEMORY: 1})
    with pytest.raises(NotStarted, match="a pod with a slice still has processes"):
        allocate(desk, 0, 1)
    assert gpus_of(desk.run("next", {MEMORY: 80})) == [1]


def test_a_promise_outlasts_the_record_of_a_holder_from_before_a_reboot(desk, runtime):
    desk.gpus((80, 0))
    desk.start()
    desk.run("old", {WHOLE: 1})
    desk.tick()
    desk.reboot()
    desk.start()
    allocate(desk, 0)
    desk.tick(0.01)
    assert list(desk.state.promised) == [uuid(0)]


def test_a_spec_that_cannot_be_removed_does_not_end_the_process_when_a_gpu_is_given_whole(rig):
    node = rig.start()
    sliced = rig.run("sliced", {MEMORY: 1})
    [spec] = rig.host.cdi.glob("*pod-*")
    rig.kubelet.delete(sliced)
    stuck = spec.with_name(spec.name.replace(sliced.uid, "0" * 8))
    stuck.mkdir()
    whole = rig.run("whole", {WHOLE: 1})
    eventually(lambda: [found["pod"] for found in node.status()["grants"]] == [whole.name])
    eventually(lambda: stuck.name in " ".join(node.status()["warnings"]))
    assert node.probe("/healthz") == "ok\n"


def test_a_slice_does_not_restart_on_a_gpu_that_another_plugin_gave_whole(desk):
    desk.gpus((80, 0))
    desk.start()
    sliced = desk.run("sliced", {MEMORY: 1})
    desk.kubelet.plugins[WHOLE].stub.Allocate = lambda request, timeout: api.AllocateResponse(
        container_responses=[{}]
    )
    desk.run("whole", {WHOLE: 1})
    desk.tick()
    with pytest.raises(Refused, match="waiting for its GPU to be free"):
        desk.kubelet.start_containers(sliced)


def test_a_percent_alone_takes_its_memory_out_of_the_list(desk):
    desk.gpus((80, 0), (24, 1))
    desk.start()
    small, large = desk.run("a", {PERCENT: 60}), desk.run("b", {PERCENT: 75})
    mixed = desk.kubelet.admit("c", {"x": {PERCENT: 10}, "y": {MEMORY: 7}})
    desk.kubelet.start_containers(mixed)
    sizes = [
        int(env["NEARFIT_GPU_MEMORY_BYTES"]) // GIB for p in (small, large, mixed) for env in p.env.values()
    ]
    assert sizes == [14, 60, 2, 7]
    desk.start()
    assert offered(desk) == (0, 104 - 14 - 60 - 2, 200)
    desk.kubelet.delete(large)
    desk.tick()
    assert offered(desk) == (1, 104 - 14 - 2, 200)


def test_a_percent_alone_gives_no_gpu_to_a_runtime_that_ignores_cdi(desk):
    desk.start()
    pod = desk.kubelet.admit("a", {"main": {PERCENT: 50, COUNT: 2}})
    assert pod.held["main"][PERCENT][1].envs["NVIDIA_VISIBLE_DEVICES"] == "void"


def register(desk, ids):
    desk.kubelet.plugins[WHOLE] = Connection(
        None, None, None, [api.Device(ID=i, health="Healthy") for i in ids]
    )
    desk.kubelet.write_checkpoint()


@pytest.mark.parametrize("socket", ["nvidia-gpu.sock", "unknown.sock"])
@pytest.mark.parametrize(("ids", "gib"), [([uuid(0)], 80), ([f"{uuid(0)}::1"], 80), (["0"], 0)])
def test_it_leaves_the_name_to_another_plugin_also_after_a_restart(desk, socket, ids, gib):
    with listening(desk.host.plugins / socket):
        for _ in range(2):
            register(desk, ids)
            desk.start()
            assert WHOLE not in desk.kubelet.plugins
            assert len(desk.kubelet.healthy(MEMORY)) == gib
    published = annotation.decode(annotation.encode(desk.state, 0)).state
    assert [found.pool for found in published.machine.gpus] == [Pool.SLICES] * 2


def test_its_own_list_from_before_a_restart_is_no_other_plugins(desk):
    with listening(desk.host.plugins / "rdma.sock"):
        desk.start()
        desk.kubelet.write_checkpoint()
        desk.start()
        assert offered(desk) == (2, 160, 200)


def test_the_stored_formats_name_only_pools_that_the_last_release_knows(desk):
    desk.start()
    desk.run("whole", {WHOLE: 1})
    desk.tick()
    stored = json.loads((desk.host.state / "checkpoint.json").read_text())["gpus"]
    published = json.loads(annotation.encode(desk.state, 0))["machine"]["gpus"]
    assert [(found.get("pool", "slices"), found["auto"]) for found in stored + published] == [
        ("slices", True)
    ] * 4


def test_a_uuid_of_another_node_is_ignored_with_a_warning(rig):
    rig.start(whole_gpus=f"{uuid(1)},{uuid(77)}")
    assert rig.kubelet.healthy(WHOLE) == [uuid(1)]
    assert f"names '{uuid(77)}', which this node does not have" in rig.node.status()["warnings"][0]


def test_the_real_process_withdraws_at_once_and_reports_the_pool(rig):
    rig.start()
    rig.run("sliced", {PERCENT: 50})
    whole = rig.run("whole", {WHOLE: 1})
    assert gpus_of(whole) == [1]
    eventually(lambda: offered(rig) == (1, 79 - 39, 100))
    assert [found["pool"] for found in rig.node.status()["gpus"]] == ["slices", "whole"]
    eventually(lambda: set(rig.node.series("gpu_info", "gpu", "pool")) == {("0", "slices"), ("1", "whole")})


def test_an_id_is_listed_as_unhealthy_for_seconds_before_it_leaves(rig):
    """The real kubelet panics if an ID vanishes while a call for it is under way."""
    rig.start()
    stream = rig.kubelet.plugins[WHOLE].stub.ListAndWatch(api.Empty(), timeout=60)
    lists = ({device.ID: device.health for device in found.devices} for found in stream)
    assert next(lists) == {uuid(0): "Healthy", uuid(1): "Healthy"}
    before = time.monotonic()
    rig.run("sliced", {MEMORY: 1})
    assert next(lists) == {uuid(0): "Unhealthy", uuid(1): "Healthy"}
    assert next(lists) == {uuid(1): "Healthy"}
    assert time.monotonic() - before >= LINGER_SECONDS


def test_an_id_that_is_leaving_can_come_back_and_outlasts_a_frozen_process():
    departures, both = Departures(), {"a": Item(True, 0), "b": Item(True, 1)}
    one, leaving = {"a": both["a"]}, both | {"b": Item(False, 1)}
    assert departures.show(both, 0) == both
    assert [departures.show(one, 600) for _ in range(LINGER_SECONDS)] == [leaving] * LINGER_SECONDS
    assert departures.show(both, 0) == both and not departures.are_pending
    assert [departures.show(one, 0.5) for _ in range(2 * LINGER_SECONDS + 1)][-2:] == [leaving, one]


def test_a_first_slice_starts_only_after_its_gpu_has_been_withdrawn(desk):
    desk.start()
    pod = desk.kubelet.admit("a", {"main": {MEMORY: 1}})
    request = api.PreStartContainerRequest(devices_ids=pod.held["main"][MEMORY][0])
    desk.whole.watchers, desk.whole.sent = 1, desk.whole.device_list.items

    async def scenario():
        call = asyncio.create_task(desk.servicers[MEMORY].PreStartContainer(request, None))
        await asyncio.sleep(0)
        latest = await desk.manager.call(lambda: desk.plugin.server.device_lists[WHOLE])
        assert uuid(0) not in latest.items
        for _ in range(10):
            await asyncio.sleep(0)
        assert not call.done()
        desk.whole.sent = latest.items
        await call

    asyncio.run(scenario())


def bind(api_server, name, uid, limits, plan):
    metadata = {
        "uid": uid,
        "name": name,
        "annotations": {"nearfit.io/plan": json.dumps({"gpus": plan, "numa": {}})},
    }
    main = {"name": "main", "resources": {"limits": {key: str(n) for key, n in limits.items()}}}
    api_server.put("pods", name, {"metadata": metadata, "spec": {"containers": [main]}})


@pytest.mark.parametrize(
    ("limits", "plan", "own_plan", "chosen"),
    [
        ({MEMORY: 1}, {"main": [uuid(0)]}, {}, 1),
        ({MEMORY: 1}, {"main": [uuid(0)]}, {WHOLE: [uuid(3)]}, 3),
        ({MEMORY: 1}, {"main": [uuid(0), uuid(1), uuid(2)]}, {}, 1),
        ({}, {"main": [uuid(0)], WHOLE: [uuid(2)]}, {}, 0),
    ],
    ids=["a slice's plan", "its own plan", "a plan beyond the request", "a plan with no request"],
)
def test_the_advice_follows_the_schedulers_plans(rig, api_server, limits, plan, own_plan, chosen):
    rig.standin.describe(*map(gpu, range(4)))
    bind(api_server, "other", "a-1", limits, plan)
    bind(api_server, "whole", "a-2", {WHOLE: 1}, own_plan)
    rig.start(api_server.env, api_server="auto")
    assert gpus_of(rig.run("whole", {WHOLE: 1})) == [chosen]


def test_a_pod_that_the_api_server_shows_ended_gives_up_its_promise(rig, api_server):
    rig.standin.describe(gpu(0))
    rig.start()
    whole = admit_with_no_cgroup(rig, "whole", {WHOLE: 1})
    sliced = rig.kubelet.admit("sliced", {"main": {MEMORY: 1}})
    rig.node.kill()
    api_server.add_pod(whole.uid, "whole")
    api_server.add_pod(sliced.uid, "sliced")
    rig.start(api_server.env, api_server="auto")
    with pytest.raises(NotStarted, match="given GPU 0 whole"):
        rig.kubelet.start_containers(sliced)
    api_server.put("pods", "whole", api_server.objects["pods"]["whole"] | {"status": {"phase": "Failed"}})
    eventually(lambda: [found["pod"] for found in rig.node.status()["grants"]] == ["sliced"])
