"""Another GPU plugin on the same node."""

import asyncio
from types import SimpleNamespace

import grpc
import pytest

from nearfit._proto.deviceplugin import api_pb2 as api
from nearfit.node.frontends.deviceplugin import departures
from nearfit.node.frontends.deviceplugin.device_lists import DeviceList
from nearfit.simulation.kubelet import Connection, Pod
from tests.support.node import HOST, MEMORY, WHOLE
from tests.support.rigs import gpus_of, listening
from tests.support.standin import uuid
from tests.support.waiting import eventually


def test_beside_nvidias_plugin_it_names_it_sells_no_gpu_and_still_exports(rig):
    with listening(rig.host.plugins / "nvidia-gpu.sock"):
        rig.start(whole_gpus="1")

        assert WHOLE not in rig.kubelet.plugins
        assert (rig.kubelet.healthy(MEMORY), len(rig.kubelet.healthy(HOST))) == ([], 128)
        assert "another GPU plugin, on 'nvidia-gpu.sock'" in rig.node.status()["warnings"][0]
        eventually(lambda: len(rig.node.series("gpu_memory_used_bytes", "gpu")) == 2)


def test_when_a_rival_arrives_later_it_falls_silent_and_does_not_take_the_name_back(rig):
    rig.start(whole_gpus="1")
    ours = rig.kubelet.plugins[WHOLE]
    with listening(rig.host.plugins / "nvidia-gpu.sock"):
        eventually(lambda: not rig.kubelet.healthy(MEMORY))
        assert [device.health for device in ours.devices] == ["Healthy"]
        with pytest.raises(grpc.RpcError, match="out of use"):
            ours.stub.Allocate(api.AllocateRequest(container_requests=[{"devices_ids": [uuid(1)]}]))

        rig.kubelet.stop()
        rig.kubelet.start()

        eventually(lambda: rig.kubelet.healthy(HOST) and rig.node.is_ready())
        assert WHOLE not in rig.kubelet.plugins


def test_the_gpus_return_once_the_rival_has_been_gone_a_while(desk):
    with listening(desk.host.plugins / "nvidia-gpu.sock"):
        desk.start(whole_gpus="1")
    desk.tick(5)
    assert WHOLE not in desk.kubelet.plugins
    desk.tick(11)
    assert (desk.kubelet.healthy(WHOLE), len(desk.kubelet.healthy(MEMORY))) == ([uuid(1)], 80)


@pytest.mark.parametrize(("ids", "left"), [([f"{uuid(0)}-{n}" for n in range(4)], 80), (["mlx5_0"], 160)])
def test_an_unknown_plugin_is_a_rival_only_for_the_gpus_in_its_ids(desk, ids, left):
    devices = [api.Device(ID=id_, health="Healthy") for id_ in ids]
    desk.kubelet.plugins["example.com/share"] = Connection(None, None, None, devices)
    desk.kubelet.write_checkpoint()
    with listening(desk.host.plugins / "share.sock"):
        desk.start()
    assert len(desk.kubelet.healthy(MEMORY)) == left
    assert ("serving 'example.com/share'" in desk.warnings()) == (left == 80)


@pytest.mark.parametrize("id_", [uuid(0), f"{uuid(0)}::3"])
def test_a_gpu_stays_out_while_a_departed_plugins_pod_holds_it(desk, id_):
    old = Pod("old", "0" * 32, 0, {"main": {WHOLE: ([id_], api.ContainerAllocateResponse())}})
    desk.kubelet.pods[old.uid] = old
    desk.kubelet.write_checkpoint()
    desk.host.add_pod(old.uid, old.name, None)

    desk.start()

    assert (len(desk.kubelet.healthy(MEMORY)), gpus_of(desk.run("new", {MEMORY: 10}))) == (80, [1])
    desk.kubelet.delete(old)
    desk.tick()
    assert len(desk.kubelet.healthy(MEMORY)) == 160


def test_a_rival_under_another_name_costs_only_the_whole_gpus_that_it_sells(desk):
    devices = [api.Device(ID=f"{uuid(0)}-0", health="Healthy")]
    desk.kubelet.plugins["example.com/share"] = Connection(None, None, None, devices)
    desk.kubelet.write_checkpoint()
    with listening(desk.host.plugins / "share.sock"):
        desk.start(whole_gpus="all")
    assert desk.kubelet.healthy(WHOLE) == [uuid(1)]


def advertise(desk, ids):
    """Puts this list of nvidia.com/gpu in the kubelet's checkpoint, from a plugin that answers Allocate."""
    stub = SimpleNamespace(Allocate=lambda request, timeout: api.AllocateResponse(container_responses=[{}]))
    devices = [api.Device(ID=id_, health="Healthy") for id_ in ids]
    desk.kubelet.plugins[WHOLE] = Connection(None, stub, api.DevicePluginOptions(), devices)
    desk.kubelet.write_checkpoint()


def serves(desk):
    return not desk.plugin.server.device_lists[WHOLE].contested, len(desk.kubelet.healthy(MEMORY))


def test_our_own_list_is_no_other_plugins_however_long_the_kubelet_lags(desk):
    with listening(desk.host.plugins / "rdma.sock"):
        desk.start()
        desk.run("sliced", {MEMORY: 1})
        for _ in range(9):
            advertise(desk, [uuid(0), uuid(1)])
            desk.tick(30)
            assert serves(desk) == (True, 160)


@pytest.mark.parametrize("socket", ["nvidia-gpu.sock", "vgpu.sock", "unknown.sock"])
def test_a_later_plugin_that_lists_some_of_our_ids_gets_those_and_the_name(desk, socket):
    desk.start()
    with listening(desk.host.plugins / socket):
        advertise(desk, [uuid(0)])
        desk.tick()
        assert serves(desk) == (False, 80)
        assert gpus_of(desk.run("sliced", {MEMORY: 1})) == [1]


@pytest.mark.parametrize("socket", ["nvidia-gpu.sock", "unknown.sock"])
def test_a_restart_remembers_a_plugin_whose_gpus_are_all_held(desk, socket):
    with listening(desk.host.plugins / socket):
        advertise(desk, [uuid(0)])
        desk.start()
        advertise(desk, [uuid(0)])
        desk.run("theirs", {WHOLE: 1})
        desk.tick()
        desk.start()
        desk.tick(100)
        assert serves(desk) == (False, 80)


def test_after_a_reboot_the_other_plugin_has_the_grace_to_come_back(desk):
    with listening(desk.host.plugins / "nvidia-gpu.sock"):
        advertise(desk, [uuid(0)])
        desk.start()
    desk.reboot()
    desk.start()
    desk.tick(290)
    assert serves(desk) == (False, 80)
    desk.tick(30)
    assert serves(desk) == (True, 160)


def test_an_id_that_is_leaving_causes_no_list_once_the_name_is_contested(desk, monkeypatch):
    monkeypatch.setattr(departures, "LINGER_SECONDS", 1e-9)
    desk.start()
    rest = {uuid(1): desk.whole.device_list.items[uuid(1)]}

    async def scenario():
        stream = desk.whole.ListAndWatch(api.Empty(), SimpleNamespace(add_done_callback=lambda done: None))
        await anext(stream)
        desk.whole.publish(DeviceList(rest))
        assert len((await anext(stream)).devices) == 2
        desk.whole.publish(DeviceList(rest, contested=True))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 1.5 * departures.STEP_SECONDS)

    asyncio.run(scenario())
