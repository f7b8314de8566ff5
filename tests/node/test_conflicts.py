"""Another GPU plugin on the same node."""

import grpc
import pytest

from nearfit._proto.deviceplugin import api_pb2 as api
from nearfit.config.node import load_settings
from nearfit.kubelet.device_checkpoint import device_checkpoint_file
from nearfit.node.frontends.deviceplugin.conflicts import ConflictDetector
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


def test_whole_gpus_that_we_list_or_have_just_withdrawn_are_not_another_plugins(desk):
    desk.start()
    rivals = ConflictDetector(load_settings(desk.flags, {}), lambda: desk.now, None, desk.tasks)

    def find(registered, listed):
        devices = [api.Device(ID=uuid(index), health="Healthy") for index in registered]
        desk.kubelet.plugins[WHOLE] = Connection(None, None, None, devices)
        desk.kubelet.write_checkpoint()
        return rivals.find(desk.state.machine, device_checkpoint_file(desk.host.plugins).read(), listed)

    with listening(desk.host.plugins / "rdma.sock"):
        assert find([0], {uuid(0)}) is None
        assert find([0], set()) is None
        assert find([], set()) is None
        assert find([0], set()).gpus == {uuid(0)}
