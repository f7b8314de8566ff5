"""The real process's answers to the kubelet, and its registration."""

import json
import os
import signal
import socket
import urllib.error

import grpc
import psutil
import pytest

from nearfit._proto.deviceplugin import api_pb2 as api
from nearfit.simulation.kubelet import NotStarted
from tests.support.node import HOST, MEMORY, WHOLE
from tests.support.rigs import gpus_of
from tests.support.standin import gpu, uuid
from tests.support.waiting import eventually


def allocate(rig, resource, ids):
    request = api.AllocateRequest(container_requests=[{"devices_ids": ids}])
    return rig.kubelet.plugins[resource].stub.Allocate(request, timeout=20).container_responses[0]


def prefer(rig, available, size, required=()):
    request = api.PreferredAllocationRequest()
    request.container_requests.add(
        available_deviceIDs=map(uuid, available),
        must_include_deviceIDs=map(uuid, required),
        allocation_size=size,
    )
    reply = rig.kubelet.plugins[WHOLE].stub.GetPreferredAllocation(request, timeout=20)
    return sorted(int(id_.split("-")[1], 16) for id_ in reply.container_responses[0].deviceIDs)


def test_allocate_decides_nothing_and_hides_the_gpus_until_cdi_says_otherwise(rig):
    rig.start()
    replies = [allocate(rig, MEMORY, ["gib-0"]) for _ in range(2)]
    assert len({reply.cdi_devices[0].name for reply in replies}) == 2
    assert replies[0].envs == {"NVIDIA_VISIBLE_DEVICES": "void"}
    assert rig.node.status()["grants"] == []


def test_wrong_ids_get_an_error(rig):
    rig.start(whole_gpus="1")
    start = rig.kubelet.plugins[MEMORY].stub.PreStartContainer
    calls = [
        (lambda: allocate(rig, MEMORY, ["gib-0", "gib-79"]), "'gib-79' is not a device ID"),
        (lambda: allocate(rig, MEMORY, ["mem-0"]), "'mem-0' is not a device ID"),
        (lambda: allocate(rig, MEMORY, ["gib-0", "gib-0"]), "each of its IDs once"),
        (lambda: allocate(rig, MEMORY, []), "each of its IDs once"),
        (lambda: allocate(rig, WHOLE, [uuid(0)]), "is not a device ID of nvidia.com/gpu"),
        (lambda: prefer(rig, [0, 1], 1), "is not a device ID of nvidia.com/gpu"),
        (lambda: prefer(rig, [1], 2), "cannot choose 2 of 1"),
        (lambda: start(api.PreStartContainerRequest(devices_ids=["../x"])), "is not a device ID"),
        (lambda: start(api.PreStartContainerRequest(devices_ids=["gib-0"])), "no live pod holds"),
    ]
    for call, message in calls:
        with pytest.raises(grpc.RpcError, match=message):
            call()
    assert rig.node.status()["grants"] == []


def test_preferred_allocation_follows_links_and_keeps_pairs_whole(rig):
    rig.standin.describe(*(gpu(i, numa=i // 4) for i in range(6)), "nvlink a=0 b=2", "nvlink a=1 b=3")
    rig.start(whole_gpus="all")
    assert prefer(rig, [3, 0, 1, 4], 2) == [1, 3]
    assert prefer(rig, range(6), 2, required=[2]) == [0, 2]
    assert prefer(rig, [0, 1, 2], 1) == [1]
    assert prefer(rig, [0, 4, 5], 2) == [4, 5]


@pytest.mark.parametrize("strategy", ["envvar", "cdi-cri"])
def test_whole_gpus_are_handed_over_as_nvidias_plugin_does(rig, strategy):
    rig.toolkit.unlink()
    rig.start(whole_gpus=f"0,{uuid(1)}", device_list_strategy=strategy)
    pod = rig.run("a", {WHOLE: 2})
    names = [device.name for device in pod.held["main"][WHOLE][1].cdi_devices]
    assert gpus_of(pod) == [0, 1]
    assert names == [f"k8s.device-plugin.nvidia.com/gpu={uuid(i)}" for i in (0, 1) if strategy == "cdi-cri"]
    assert MEMORY not in rig.kubelet.plugins


def test_it_registers_and_allocates_while_nvml_and_the_ledger_are_stuck(rig):
    rig.start()
    rig.standin.also("delay call=* ms=600000")
    pod = rig.kubelet.admit("a", {"main": {MEMORY: 10}})
    # The keeper blocks in opening this, as on a dead disk.
    os.mkfifo(rig.host.state / ".checkpoint.json.tmp")
    request = api.PreStartContainerRequest(devices_ids=pod.held["main"][MEMORY][0])
    with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
        rig.kubelet.plugins[MEMORY].stub.PreStartContainer(request, timeout=1)

    rig.kubelet.stop()
    rig.kubelet.start()

    eventually(lambda: len(rig.kubelet.healthy(MEMORY)) == 158 and rig.kubelet.healthy(HOST))
    assert allocate(rig, MEMORY, ["gib-99"]).cdi_devices
    [probe] = psutil.Process(rig.node.child.pid).children()
    assert rig.node.kill(signal.SIGTERM) == 0
    assert [path.name for path in rig.host.plugins.glob("*.sock")] == ["kubelet.sock"]
    eventually(lambda: not probe.is_running() or probe.status() == "zombie")


def test_it_waits_for_a_kubelet_and_is_not_ready_until_one_watches(rig):
    rig.kubelet.stop()
    node = rig.launch()
    with pytest.raises(urllib.error.HTTPError, match="503"):
        node.get("/readyz")
    assert node.get("/healthz") == "ok\n"
    rig.kubelet.start()
    eventually(node.is_ready)


def test_it_registers_again_when_the_kubelet_drops_its_stream(rig):
    rig.start()
    dropped = rig.kubelet.plugins[MEMORY]
    dropped.channel.close()
    eventually(lambda: rig.kubelet.plugins[MEMORY] is not dropped and rig.kubelet.healthy(MEMORY))


def test_a_second_instance_waits_and_the_first_leaves_only_its_own_sockets_gone(rig):
    old = rig.start()
    rig.run("a", {MEMORY: 50})
    bystander = rig.host.plugins / "rdma.sock"
    bystander.touch()
    new = rig.launch()
    eventually(lambda: "waiting for it to exit" in new.log.read_text())
    rig.run("b", {MEMORY: 50})
    rig.kubelet.plugins = {}

    assert old.kill(signal.SIGTERM) == 0

    rig.wait_until_served()
    assert len(new.status()["grants"]) == 2
    assert bystander.exists()
    with pytest.raises(NotStarted, match="the best has 29"):
        rig.run("c", {MEMORY: 50})


def test_with_the_api_server_away_it_registers_and_restarts_containers_but_new_pods_wait(rig, tmp_path):
    rig.start()
    pod = rig.run("a", {MEMORY: 10})
    rig.node.kill()
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        (tmp_path / "kubeconfig").write_text(
            "current-context: c\ncontexts: [{name: c, context: {cluster: c, user: u}}]\n"
            "users: [{name: u, user: {token: t}}]\n"
            f"clusters: [{{name: c, cluster: {{server: 'http://127.0.0.1:{unused.getsockname()[1]}'}}}}]\n"
        )
        env = {"KUBECONFIG": str(tmp_path / "kubeconfig"), "NODE_NAME": "n", "no_proxy": "*", "NO_PROXY": "*"}
        rig.kubelet.plugins = {}
        rig.launch(env, api_server="auto")
        eventually(lambda: rig.kubelet.healthy(MEMORY))

        rig.kubelet.start_containers(pod)
        with pytest.raises(NotStarted, match="annotations: the API server cannot be reached"):
            rig.run("b", {MEMORY: 10})
    assert [len(rig.node.status()[key]) for key in ("grants", "waiting")] == [1, 1]


def test_an_unchanged_list_is_sent_once(rig):
    rig.start()
    first = rig.kubelet.plugins[MEMORY].devices
    rig.run("a", {MEMORY: 10})
    rig.node.reconciles(2)
    assert rig.kubelet.plugins[MEMORY].devices is first


def test_it_does_not_wait_out_a_kubelet_that_is_dialling_a_deleted_socket(rig):
    rig.kubelet.stop()
    register, abandoned = rig.kubelet.Register, []

    def delete_then_dial(request, context):
        if request.resource_name != MEMORY or abandoned:
            return register(request, context)
        (rig.host.plugins / request.endpoint).unlink()
        eventually(lambda: not context.is_active())
        abandoned.append(context.time_remaining() > 0)
        return api.Empty()

    rig.kubelet.Register = delete_then_dial
    rig.kubelet.start()
    rig.start()

    assert abandoned[0], "it waited for its deadline"
    assert len(rig.kubelet.healthy(MEMORY)) == 158


def test_nvidias_plugin_replaces_our_spec_for_whole_gpus_and_we_never_touch_its(rig):
    rig.start(whole_gpus="all", device_list_strategy="cdi-cri")
    [shared] = rig.host.cdi.iterdir()
    assert shared.name == "k8s.device-plugin.nvidia.com-gpu.json"
    rig.node.kill()
    theirs = json.dumps(
        {"cdiVersion": "0.5.0", "kind": "k8s.device-plugin.nvidia.com/gpu", "devices": [{"name": uuid(0)}]}
    )
    shared.write_text(theirs)

    rig.start()

    assert gpus_of(rig.run("a", {WHOLE: 2})) == [0, 1]
    assert [
        device["name"]
        for device in json.loads((rig.host.cdi / "nearfit-whole-gpus.json").read_text())["devices"]
    ] == [uuid(1)]
    assert shared.read_text() == theirs


def test_each_registration_has_a_new_socket_and_ending_the_old_stream_causes_no_other(rig):
    rig.kubelet.stop()
    register, sockets = rig.kubelet.Register, []

    def record(request, context):
        if request.resource_name == MEMORY:
            sockets.append(request.endpoint)
        return register(request, context)

    rig.kubelet.Register = record
    rig.kubelet.start()
    rig.start()
    disturbances = [
        lambda plugin: (rig.host.plugins / sockets[-1]).unlink(),
        lambda plugin: plugin.channel.close(),
        # This looks like a new kubelet, although the old one is still connected.
        lambda plugin: (rig.host.plugins / "kubelet.sock").chmod(0o700),
    ]
    for disturb in disturbances:
        disturb(before := rig.kubelet.plugins[MEMORY])
        eventually(lambda old=before: rig.kubelet.plugins[MEMORY] is not old and rig.kubelet.healthy(MEMORY))

    rig.node.reconciles(1)
    assert len(set(sockets)) == len(sockets) == 1 + len(disturbances)
    assert [path.name for path in rig.host.plugins.glob("nearfit-gib-*")] == sockets[-1:]
    assert rig.node.is_ready()


def test_with_running_pods_it_lists_their_ids_before_nvml_answers_and_is_ready_only_afterwards(rig):
    rig.standin.describe(gpu(0, numa=0), gpu(1, numa=1), gpu(2, numa=1))
    rig.start(whole_gpus="1")
    sliced, _ = rig.run("slice", {MEMORY: 10}), rig.run("whole", {WHOLE: 1})
    eventually(lambda: len(rig.node.status()["grants"]) == 2)
    rig.node.kill()
    rig.standin.also("delay call=* ms=600000")
    rig.kubelet.plugins = {}

    node = rig.launch()

    assert "the GPUs are being read" in node.probe("/readyz")
    eventually(lambda: set(rig.kubelet.healthy(MEMORY)) == set(sliced.held["main"][MEMORY][0]))
    eventually(lambda: rig.kubelet.healthy(WHOLE) == [uuid(1)])
    assert len(node.status()["gpus"]) == 3
    rig.standin.also()
    eventually(lambda: node.is_ready() and len(rig.kubelet.healthy(MEMORY)) == 2 * 79)
