"""NVIDIA's DRA driver on the same node."""

import json

import pytest

from nearfit.kube.pods import NodePods
from tests.support.dra import DRIVER, dra_driver, resource_slice
from tests.support.node import HOST, MEMORY, WHOLE
from tests.support.standin import uuid
from tests.support.waiting import eventually

NAMED = f"NVIDIA's DRA driver {DRIVER}"


def cordoned(desk, seconds=0):
    desk.tick(seconds)
    return [gpu.index for gpu in desk.state.machine.gpus if NAMED in gpu.cordoned]


@pytest.mark.parametrize("name", [f"{DRIVER}-reg.sock", f"{DRIVER}-{'0' * 36}-reg.sock", f"{DRIVER}.sock"])
def test_with_no_api_server_every_gpu_is_withheld_until_it_has_gone(desk, name):
    with dra_driver(desk, name):
        desk.start(whole_gpus="1")
        assert [len(desk.kubelet.healthy(resource)) for resource in (MEMORY, WHOLE, HOST)] == [0, 0, 128]
        assert NAMED in desk.warnings()
    assert (cordoned(desk, 5), cordoned(desk, 11)) == ([0, 1], [])


@pytest.mark.parametrize("name", ["compute-domain.nvidia.com-reg.sock", "gpu.example.com-reg.sock"])
def test_other_dra_drivers_cost_no_gpu(desk, name):
    with dra_driver(desk, name):
        desk.start()
    assert len(desk.kubelet.healthy(MEMORY)) == 160


def test_only_the_gpus_in_its_resource_slices_are_withheld(desk, api_server):
    with dra_driver(desk):
        desk.start(api=NodePods.find(api_server.env))
        assert cordoned(desk) == [0, 1]

        api_server.put("resourceslices", "a", resource_slice("a", {"type": "gpu", "uuid": uuid(1)}))
        eventually(lambda: cordoned(desk) == [1])
        assert len(desk.kubelet.healthy(MEMORY)) == 80

        api_server.put("resourceslices", "b", resource_slice("b", {"type": "unheard-of"}))
        eventually(lambda: cordoned(desk) == [0, 1])
        # GPU 1 may still be claimed, although no slice names it any more.
        for name in "ab":
            api_server.put("resourceslices", name, None)
        eventually(lambda: cordoned(desk) == [1])

        api_server.put("resourceslices", "c", resource_slice("c", {"uuid": "MIG-1", "parentUUID": uuid(0)}))
        eventually(lambda: cordoned(desk) == [0, 1])


def test_its_gpus_stay_out_while_a_pod_runs_on_a_claim_of_the_departed_driver(desk):
    claims = [
        {"PodUIDs": {pod: {}}, "DriverState": {driver: {"Devices": [{"DeviceName": "gpu-0"}]}}}
        for pod, driver in (("1" * 32, DRIVER), ("2" * 32, "dra.net"))
    ]
    state = {"Data": json.dumps({"kind": "DRACheckpoint", "ClaimInfoStateList": claims}), "Checksum": 1}
    (desk.host.root / "kubelet/dra_manager_state").write_text(json.dumps(state))
    for digit in "12":
        desk.host.add_pod(digit * 32, digit, None)

    desk.start()

    assert cordoned(desk, 60) == [0, 1]
    desk.host.remove_pod("1" * 32)
    assert cordoned(desk, 16) == []
