"""The slow faults, on the real kubelet: kills, a reboot, a bad disk and a cut network."""

import contextlib
import ctypes
import itertools
import json
import os
import random
import signal
import socket
import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import psutil
import pytest

from nearfit.host.cgroup_names import owner_of
from tests.support.cluster import container, environ, kubectl, pod
from tests.support.crashes import assert_sound, crash_env, killed_at
from tests.support.node import HOST, MEMORY
from tests.support.relay import Relay
from tests.support.standin import gpu
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(900)

STATE = Path("/var/lib/nearfit")
KILLS = 200
PIDFD_GETFD = 438


@pytest.fixture
def lab(cluster):
    cluster.standin.describe(gpu(0), gpu(1))
    return cluster


def start_under_a_pod(lab, env=None, **flags):
    lab.start_node(env, **flags)
    lab.wait_for_allocatable({MEMORY: 158})
    lab.run(pod("steady", container({MEMORY: 50, HOST: 1})))
    return lab.processes()["steady", "main"]


def running():
    """From the processes themselves, so that neither the kubelet nor the plugin is taken at its word."""
    found = {}
    for pid in psutil.pids():
        with contextlib.suppress(OSError, ValueError):
            env, owner = environ(pid), owner_of(Path(f"/proc/{pid}/cgroup").read_text())
            if owner.pod and "NEARFIT_GPU_MEMORY_BYTES" in env:
                found[owner.pod] = env
    return found


def shell(script):
    subprocess.run(["bash", "-ec", script], check=True)


def test_a_kill_at_any_step_of_a_placement(lab, tmp_path):
    order, steps = tmp_path / "order", []
    steady = start_under_a_pod(lab, crash_env(order))
    for number in itertools.count(1):
        order.write_text(str(number))
        lab.create(pod("new", container({MEMORY: 50, HOST: 1})))
        eventually(lambda: lab.node.child.poll() is not None or len(running()) == 2, 40)
        if lab.node.child.poll() is None:
            break
        steps.append(killed_at(lab.node))
        assert_sound(STATE, running())
        order.unlink()

        lab.start_node(crash_env(order))
        lab.wait_until_running("new")

        assert_sound(STATE, running())
        lab.delete("new")
        eventually(lambda: len(lab.node.status()["grants"]) == 1)
        lab.wait_for_allocatable({MEMORY: 158})
    assert {"fsync", "renamed checkpoint.json", "renamed nearfit-pod.json"} <= set(steps)
    assert lab.processes()["steady", "main"] == steady


def churn(lab, stop):
    """Bound by name, since the scheduler would hold pods back whenever the node last looked empty."""
    chance, names = random.Random(1), (f"churn-{number}" for number in itertools.count())
    while not stop.wait(0.3):
        pods = {
            name: found for name, found in lab.pods().items() if "deletionTimestamp" not in found["metadata"]
        }
        del pods["steady"]
        ended = [name for name, found in pods.items() if found["status"]["phase"] in ("Failed", "Succeeded")]
        if ended := ended or chance.sample(sorted(pods), len(pods) > 5 and chance.random() < 0.2):
            lab.delete("--wait=false", *ended)
        if len(pods) - len(ended) <= 5:
            main = container(
                {MEMORY: chance.choice([5, 15, 30]), HOST: 1}, script=f"sleep {chance.randint(1, 4)}"
            )
            lab.create(pod(next(names), main, restartPolicy="Never", nodeName="lab"))


def test_200_kills_at_random_under_churn(lab):
    steady, chance, stop, seen = start_under_a_pod(lab), random.Random(2), Event(), set()
    with ThreadPoolExecutor(1) as pool:
        churning = pool.submit(churn, lab, stop)
        try:
            for _ in range(KILLS):
                # One in five may die while it starts.
                if chance.random() < 0.8:
                    eventually(lab.node.is_ready)
                time.sleep(chance.uniform(0, 1.5))
                assert lab.node.kill() == -signal.SIGKILL
                now = running()
                assert_sound(STATE, now)
                assert (
                    "Traceback" not in lab.node.log.read_text() and "damaged" not in lab.node.log.read_text()
                )
                seen |= now.keys()
                lab.launch()
        finally:
            stop.set()
        churning.result()

    print(f"{len(seen)} pods were running at one kill or another")
    assert len(seen) > 20
    lab.delete(*(lab.pods().keys() - {"steady"}))
    eventually(lambda: [allocation["pod"] for allocation in lab.node.status()["grants"]] == ["steady"])
    assert lab.processes() == {("steady", "main"): steady}


def test_after_a_reboot_each_pod_returns_to_its_gpu(lab, tmp_path):
    start_under_a_pod(lab)
    # Placed again in order of size or of age, these would not all fit.
    lab.run(pod("hole", container({MEMORY: 29})))
    lab.run(pod("b", container({MEMORY: 20})))
    lab.delete("hole")
    lab.run(pod("c", container({MEMORY: 59})), pod("d", container({MEMORY: 29})))
    before = running()

    lab.node.kill()
    (tmp_path / "boot_id").write_text(f"{uuid.uuid4()}\n")
    shell(f"""
        kill -9 $(cat $LAB/kubelet.pid); rm $LAB/kubelet.pid
        for task in $(ctr -n k8s.io tasks ls -q); do ctr -n k8s.io tasks kill -a -s KILL $task; done
        while ctr -n k8s.io tasks ls -q | grep -q .; do sleep 0.2; done
        find /sys/fs/cgroup -depth -type d -path '*/kubepods*' -delete
        rm -r /run/cdi/*
        mount --bind {tmp_path}/boot_id /proc/sys/kernel/random/boot_id
    """)
    try:
        assert running() == {}
        lab.launch().url()
        shell("restart-kubelet")

        eventually(lambda: running() == before, 90)
        eventually(
            lambda: (
                {pod["boot_id"] for pod in lab.node.checkpoint()["pods"].values()}
                == {(tmp_path / "boot_id").read_text().strip()}
            )
        )
        assert_sound(STATE, running())
    finally:
        shell("umount /proc/sys/kernel/random/boot_id")


@pytest.mark.parametrize(
    ("damage", "mend", "error"),
    [
        ("! cat /dev/zero >{}/filler 2>/dev/null", "rm {}/filler", "No space left on device"),
        ("mount -o remount,ro {}", "mount -o remount,rw {}", "Read-only file system"),
    ],
    ids=["full", "read-only"],
)
def test_on_a_bad_disk_new_pods_wait_and_old_ones_restart(lab, short_dir, damage, mend, error):
    shell(f"mount -t tmpfs -o size=256k tmpfs {short_dir}")
    try:
        steady = start_under_a_pod(lab, state_dir=short_dir)
        env = lab.env("steady")
        shell(damage.format(short_dir))
        lab.create(pod("new", container({MEMORY: 50})))
        assert error in lab.waiting_message("new")
        eventually(lambda: error in lab.node.probe("/readyz"))

        lab.node.kill()
        lab.launch()
        os.kill(steady, signal.SIGKILL)
        eventually(lambda: lab.processes().get(("steady", "main"), steady) != steady, 60)
        assert lab.env("steady") == env
        assert_sound(short_dir, running())

        shell(mend.format(short_dir))
        lab.wait_until_running("new")
        assert_sound(short_dir, running())
        eventually(lambda: lab.node.is_ready() and lab.node.status()["live"])
    finally:
        shell(f"umount --lazy {short_dir}")


def test_it_registers_again_when_its_streams_are_cut(lab):
    steady, pid = start_under_a_pod(lab), lab.node.child.pid
    ours, libc = os.pidfd_open(pid), ctypes.CDLL(None)
    # All are copied before any is cut, because the node then closes its other sockets.
    served = [found for found in psutil.Process(pid).net_connections("unix") if "nearfit-" in found.laddr]
    for copy in [socket.socket(fileno=libc.syscall(PIDFD_GETFD, ours, found.fd, 0)) for found in served]:
        with copy:
            if not copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                copy.shutdown(socket.SHUT_RDWR)
    os.close(ours)

    eventually(lambda: min(lab.node.series("kubelet_registrations_total", "resource").values()) >= 2)
    lab.run(pod("after", container({MEMORY: 50, HOST: 1}), nodeName="lab"))
    assert lab.processes()["steady", "main"] == steady


def test_cut_off_from_the_api_server_it_restarts_containers_and_catches_up(lab, tmp_path):
    with contextlib.closing(Relay("192.0.2.1", 443)) as relay:
        config = Path(os.environ["KUBECONFIG"]).read_text().replace("192.0.2.1", f"192.0.2.1:{relay.port}")
        (tmp_path / "kubeconfig").write_text(config)
        steady = start_under_a_pod(lab, {"KUBECONFIG": str(tmp_path / "kubeconfig")})
        lab.run(pod("leaver", container({MEMORY: 50})))

        relay.cut()
        lab.delete("leaver")
        lab.create(pod("new", container({MEMORY: 60})))
        kubectl("label", "node/lab", "nearfit.io/gpu-count-")
        os.kill(steady, signal.SIGKILL)
        assert "the API server cannot be reached" in lab.waiting_message("new")
        eventually(lambda: lab.processes().get(("steady", "main"), steady) != steady, 60)
        assert [allocation["pod"] for allocation in lab.node.status()["grants"]] == ["steady"]
        assert (lab.node.probe("/healthz"), lab.node.is_ready()) == ("ok\n", False)

        relay.mend()
        lab.wait_until_running("new")
        eventually(lambda: any("60 GiB" in text for text in lab.events("Placed")))
        eventually(
            lambda: (
                "nearfit.io/gpu-count"
                in json.loads(kubectl("get", "node/lab", "-o", "json"))["metadata"]["labels"]
            )
        )
