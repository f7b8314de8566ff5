"""Restarts and faults under running pods, on the real kubelet."""

import os
import signal
from pathlib import Path

import pytest

from tests.support.cluster import container, pod
from tests.support.node import HOST, MEMORY, Node
from tests.support.standin import uuid
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(300)


def on_gpu(index):
    return {"nearfit.io/gpu-uuid": uuid(index)}


def test_a_kubelet_restart_fails_no_pod_on_a_sound_gpu_although_another_is_lost(lab):
    # The kubelet admits again any pod with a container that is not running, and checks its IDs.
    init = [container({MEMORY: 30}, "done", "true")]
    lab.run(pod("doomed", container({MEMORY: 20}), annotations=on_gpu(0)))
    lab.run(pod("staged", container({MEMORY: 30}), initContainers=init, annotations=on_gpu(1)))
    lab.create(pod("waiter", container({MEMORY: 60}), annotations=on_gpu(1)))
    lab.waiting_message("waiter")
    before = lab.processes()
    lab.standin.also("lost gpu=0")
    eventually(lambda: not lab.node.status()["gpus"][0]["healthy"])
    lab.delete("waiter")
    lab.wait_for_allocatable({MEMORY: 79})

    lab.restart_kubelet()

    lab.wait_for_allocatable({MEMORY: 79})
    lab.run(pod("newcomer", container({MEMORY: 10})))
    assert lab.env("newcomer")["NVIDIA_VISIBLE_DEVICES"] == uuid(1)
    assert lab.pods()["staged"]["status"]["phase"] == "Running"
    assert before.items() <= lab.processes().items()
    lab.standin.also()
    lab.wait_for_allocatable({MEMORY: 158})


def test_a_waiting_pod_survives_a_kubelet_restart_while_nvml_hangs(lab):
    lab.run(*(pod(f"half-{i}", container({MEMORY: 45})) for i in range(2)))
    lab.create(pod("waiter", container({MEMORY: 60})))
    lab.waiting_message("waiter")
    lab.standin.also("delay call=* ms=600000")

    lab.restart_kubelet()

    lab.standin.also()
    lab.delete("half-0")
    lab.wait_until_running("waiter")


def test_a_damaged_checkpoint_is_rebuilt_and_a_container_restarts_on_its_gpu(lab):
    lab.run(pod("a", container({MEMORY: 50, HOST: 1})), pod("b", container({MEMORY: 50})))
    lab.create(pod("waiter", container({MEMORY: 40})))
    lab.waiting_message("waiter")
    before, env, pid = lab.node.status(), lab.env("a"), lab.processes()["a", "main"]
    lab.node.kill()
    checkpoint = Path("/var/lib/nearfit/checkpoint.json")
    checkpoint.write_bytes(checkpoint.read_bytes()[:200])

    lab.start_node()

    after = lab.node.status()
    assert [after[key] for key in ("grants", "pins", "gpus")] == [
        before[key] for key in ("grants", "pins", "gpus")
    ]
    assert any("is damaged" in warning for warning in after["warnings"])
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: lab.processes().get(("a", "main"), pid) != pid, 60)
    assert lab.env("a") == env


def test_an_upgrade_hands_the_node_over_with_one_writer(lab, tmp_path):
    lab.run(pod("steady", container({MEMORY: 50})))
    old, before = lab.node, lab.processes()
    new = Node({}, tmp_path / "new.log", lab.standin.env)
    try:
        eventually(lambda: "waiting for it to exit" in new.log.read_text())
        lab.run(pod("during", container({MEMORY: 50})))
    finally:
        lab.node = new
        assert old.kill(signal.SIGTERM) == 0

    eventually(new.is_ready)
    new.reconciles(1)
    lab.wait_for_allocatable({MEMORY: 158})
    lab.run(pod("after", container({MEMORY: 20})))
    assert len(new.status()["grants"]) == 3
    assert before.items() <= lab.processes().items()


def test_it_registers_again_when_its_sockets_are_deleted(lab):
    sockets = list(Path("/var/lib/kubelet/device-plugins").glob("nearfit-*.sock"))
    assert len(sockets) == 5

    for socket in sockets:
        socket.unlink()

    eventually(lambda: lab.node.log.read_text().count("registered") >= 10 and lab.node.is_ready())
    lab.run(pod("after", container({MEMORY: 20, HOST: 1})))
    settled = lab.node.log.read_text().count("registered")
    lab.node.reconciles(2)
    assert lab.node.log.read_text().count("registered") == settled
