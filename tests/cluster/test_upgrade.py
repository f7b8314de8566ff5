"""An upgrade from an earlier release under running pods, and the rollback. See `make test-upgrade`."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.support.cluster import container, kubectl, mems_allowed, pod
from tests.support.node import GIB, HOST, MEMORY, PERCENT, WHOLE, nearfit
from tests.support.qrm import BOUND, EXCLUSIVE, qos, serve
from tests.support.scheduler import BOOKS, stored_pod
from tests.support.standin import gpu, uuid
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(400)

# A version is the environment in which `python -m nearfit` runs it.
CURRENT = {}


@pytest.fixture(scope="module")
def release():
    directory = os.environ.get("RELEASE_DIR") or pytest.fail("run these tests with 'make test-upgrade'")
    env = {"PYTHONPATH": directory}
    command = [sys.executable, "-c", "import nearfit; print(nearfit.__file__)"]
    assert subprocess.check_output(command, env=os.environ | env, text=True).startswith(directory)
    return env


def status(version, state_dir):
    result = nearfit("status", "-o", "json", "--state-dir", state_dir, env=os.environ | version)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def allocations(report):
    """What must not change with the version, from the output of `nearfit status`."""
    return {
        "containers": {
            (row["pod_uid"], row["container"]): (row["gpus"], row["whole"]) for row in report["grants"]
        },
        "pins": {row["pod_uid"]: row["numa"] for row in report["pins"]},
        "qrm": {row["pod_uid"]: (row["numa_nodes"], row["quantity_bytes"]) for row in report["qrm"]},
        "waiting": {row["pod_uid"] for row in report["waiting"]},
        "gpus": [(row["assigned_bytes"], row["assigned_percent"]) for row in report["gpus"]],
        "numa": [row["assigned_bytes"] for row in report["numa"]],
    }


def replace(node, old, new, start):
    """Stops the plugin as a rollout does, and starts the other version on the same state."""
    before = allocations(status(old, node.state))
    assert node.kill(signal.SIGTERM) == 0
    assert "Traceback" not in node.log.read_text()
    # With no plugin running, this reads the checkpoint. The plugin could hide a failure by rebuilding it.
    assert allocations(status(new, node.state)) == before
    started = start()
    after = status(new, node.state)
    assert after["live"] and allocations(after) == before
    return started


def switch(lab, old, new):
    def containers():
        return {
            name: [(found["containerID"], found["restartCount"]) for found in lab.statuses(name)]
            for name, _ in lab.processes()
        }

    before = lab.processes(), containers()
    replace(lab.node, old, new, lambda: lab.start_node(new))
    lab.wait_for_allocatable({MEMORY: 158, WHOLE: 2})
    assert (lab.processes(), containers()) == before
    assert status(new, lab.node.state)["warnings"] == []


def gpus_of(lab, name):
    """A GPU reaches a container as a device node, or by name for NVIDIA's runtime."""
    nodes = kubectl("exec", name, "--", "ls", "/dev").split()
    named = lab.env(name)["NVIDIA_VISIBLE_DEVICES"].split(",")
    return {index for index in range(4) if f"nvidia{index}" in nodes or uuid(index) in named}


def delivered(lab, name):
    env = lab.env(name)
    amounts = [env.get(f"NEARFIT_{key}") for key in ("GPU_MEMORY_BYTES", "NUMA_NODES", "NUMA_MEMORY_BYTES")]
    return gpus_of(lab, name), amounts, mems_allowed(lab.processes()[name, "main"])


def assert_restarts_unchanged(lab, *names):
    before, pids = [delivered(lab, name) for name in names], lab.processes()
    for name in names:
        os.kill(pids[name, "main"], signal.SIGKILL)

    def restarted():
        now = lab.processes()
        for key in ((name, "main") for name in names):
            assert now.get(key, pids[key]) != pids[key], lab.statuses(key[0])
        return True

    eventually(restarted, 60)
    assert [delivered(lab, name) for name in names] == before


def assert_scheduler_sees(lab, scheduler, newest, free_gib):
    """`newest` is a pod that only the running plugin can have put in the annotation."""

    def annotation():
        return json.loads(kubectl("get", "node/lab", "-o", "json"))["metadata"]["annotations"][BOOKS]

    eventually(lambda: lab.uid(newest) in annotation())
    scheduler.ready()
    refusal = scheduler.filter(stored_pod("probe", {MEMORY: free_gib + 1}), "lab")
    assert f"the best has {free_gib}" in refusal["lab"]
    assert scheduler.series("scheduler_nodes", "books") == {"usable": 1, "unusable": 0}
    scheduler.kill()


@pytest.mark.parametrize("strategy", ["envvar", "cdi-cri"])
def test_pods_keep_their_allocations_through_an_upgrade_and_a_rollback(
    cluster, release, start_scheduler, strategy
):
    lab = cluster
    lab.standin.describe(*map(gpu, range(4)))
    lab.start_node(release, whole_gpus="2,3", device_list_strategy=strategy)
    lab.wait_for_allocatable({MEMORY: 158, WHOLE: 2})
    lab.run(pod("old-slice", container({MEMORY: 50, PERCENT: 30, HOST: 1})))
    lab.run(pod("old-large", container({MEMORY: 60})), pod("old-whole", container({WHOLE: 1})))
    # The two GPUs have 29 and 19 GiB free, so this starts only if an allocation is forgotten.
    lab.create(pod("waiter", container({MEMORY: 30})))
    lab.waiting_message("waiter")
    eventually(lambda: len(status(release, lab.node.state)["grants"]) == 3)
    assert_scheduler_sees(lab, start_scheduler(CURRENT), "old-whole", 29)

    switch(lab, release, CURRENT)

    lab.run(pod("new-slice", container({MEMORY: 10, HOST: 1})), pod("new-whole", container({WHOLE: 1})))
    assert [gpus_of(lab, name) for name in ("old-whole", "new-whole")] in ([{2}, {3}], [{3}, {2}])
    assert_restarts_unchanged(lab, "old-slice", "old-whole")
    eventually(lambda: len(status(CURRENT, lab.node.state)["grants"]) == 5)
    assert_scheduler_sees(lab, start_scheduler(release), "new-whole", 29)

    switch(lab, CURRENT, release)

    assert_restarts_unchanged(lab, "new-slice", "new-whole")
    lab.run(pod("last", container({MEMORY: 5})))
    held = allocations(status(release, lab.node.state))
    assert [size // GIB for size, _ in held["gpus"]] == [50, 75, 79, 79]
    assert held["pins"].keys() == {lab.uid("old-slice"), lab.uid("new-slice")}
    assert held["waiting"] == {lab.uid("waiter")}
    lab.delete("old-slice")
    lab.wait_until_running("waiter")


def test_qrm_allocations_survive_an_upgrade_and_a_rollback(rig, api_server, release, start_scheduler):
    """Four NUMA nodes offer 7 GiB each. The stock kubelet has no QRM, so the caller is simulated."""

    def start(version):
        return serve(rig, api_server.env | version, api_server="auto", apis="device-plugin,qrm")

    def admit(caller, name, gib, annotations, near=None):
        uid, _ = rig.outsider(name)
        api_server.add_pod(uid, name, requests={"memory": f"{gib}Gi"})
        caller.admit(uid, gib, annotations, near)
        return uid

    def assert_scheduler_sees(version, newest, free_gib):
        """Only the annotation tells a scheduler of QRM's allocations."""
        node = api_server.objects["nodes"]["n"]
        eventually(lambda: newest in api_server.annotations[BOOKS])
        metadata = {"name": "copy", "annotations": api_server.annotations}
        room = {"allocatable": {"cpu": "4", "memory": "32Gi", "pods": "110", HOST: "28"}}
        api_server.put("nodes", "copy", node | {"metadata": metadata, "status": room})
        scheduler = start_scheduler(api_server.env | version).ready()
        assert (
            f"the best has {free_gib}"
            in scheduler.filter(stored_pod("p", {HOST: free_gib + 1}), "copy")["copy"]
        )
        assert scheduler.filter(stored_pod("p", {HOST: free_gib}), "copy") == ["copy"]
        scheduler.kill()
        api_server.put("nodes", "copy", None)

    caller = start(release)
    admit(caller, "shared", 1, qos("shared"))
    admit(caller, "exclusive", 1, EXCLUSIVE, 0)
    for node, gib in ((1, 5), (2, 4), (3, 1)):
        newest = admit(caller, f"bound-{node}", gib, BOUND, node)
    listed = caller.listing()
    assert_scheduler_sees(CURRENT, newest, 6)

    caller = replace(rig.node, release, CURRENT, lambda: start(CURRENT))

    assert caller.listing() == listed
    assert list(caller.hints("probe", 3, BOUND)) == [(2,), (3,)]
    newest = admit(caller, "new", 4, BOUND)
    listed = caller.listing()
    assert_scheduler_sees(release, newest, 3)

    caller = replace(rig.node, CURRENT, release, lambda: start(release))

    assert caller.listing() == listed and len(listed) == 6
    assert list(caller.hints("probe", 3, BOUND)) == [(2,)]
