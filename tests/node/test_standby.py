"""A second instance that is started with --standby: when it is ready, and that it waits without writing."""

import json
import signal

import pytest

from nearfit.simulation.kubelet import NotStarted
from tests.support.node import MEMORY
from tests.support.waiting import eventually


def says(node, text):
    eventually(lambda: text in node.probe("/readyz"))


def files(rig):
    directories = (rig.host.root / "state", rig.host.cdi, rig.host.plugins)
    assert all(directory.is_dir() for directory in directories)
    found = (path for directory in directories for path in directory.rglob("*"))
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in found}


def daemon_set(nodes, ready, allowed=None):
    annotations = {"nearfit.io/max-unavailable": allowed} if allowed else {}
    return {
        "metadata": {"name": "nearfit", "annotations": annotations},
        "status": {"desiredNumberScheduled": nodes, "numberReady": ready},
    }


def test_it_is_ready_while_it_waits_and_takes_over_with_what_was_allocated_meanwhile(rig):
    old = rig.start()
    rig.run("a", {MEMORY: 50})
    new = rig.launch(standby=True).ready()
    assert new.get("/metrics") == ""
    rig.run("b", {MEMORY: 50})
    rig.kubelet.plugins = {}

    assert old.kill(signal.SIGTERM) == 0

    eventually(lambda: rig.kubelet.is_served(MEMORY))
    rig.wait_until_served()
    assert len(new.status()["grants"]) == 2
    assert new.series("gpu_healthy", "gpu") == {"0": 1, "1": 1}
    with pytest.raises(NotStarted, match="the best has 29"):
        rig.run("c", {MEMORY: 50})


def test_it_writes_nothing_while_it_waits_and_holds_a_gpu_that_failed_meanwhile(rig, api_server):
    old = rig.start(api_server.env, api_server="auto")
    pod = rig.kubelet.admit("a", {"main": {MEMORY: 50}})
    api_server.add_pod(pod.uid, "a")
    rig.kubelet.start_containers(pod)
    old.reconciles(1)
    # Whatever changes from here on is the standby's doing.
    old.child.send_signal(signal.SIGSTOP)
    before, writes = files(rig), len(api_server.writes)

    new = rig.launch(api_server.env, standby=True).ready()
    rig.standin.also("xid gpu=1 code=79")
    assert new.is_ready()

    assert (files(rig), len(api_server.writes)) == (before, writes)
    old.kill()
    eventually(lambda: new.series("gpu_healthy", "gpu") == {"0": 1, "1": 0})
    assert len(list((rig.host.root / "state/holds").iterdir())) == 1


def test_without_the_option_it_is_not_ready_and_either_kind_ends_at_sigterm(rig):
    old = rig.start()
    plain = rig.launch()
    says(plain, "waiting for it to exit")
    standby = rig.launch(standby=True).ready()

    assert (plain.kill(signal.SIGTERM), standby.kill(signal.SIGTERM)) == (0, 0)
    assert old.is_ready()


def test_it_is_not_ready_with_a_checkpoint_that_it_cannot_read(rig):
    old = rig.start()
    old.child.send_signal(signal.SIGSTOP)
    file = rig.host.root / "state/checkpoint.json"
    readable = file.read_text()
    file.write_text(json.dumps(json.loads(readable) | {"version": 99}))

    new = rig.launch(standby=True)

    says(new, "checkpoint.json is left untouched")
    file.write_text(readable)
    new.ready()


@pytest.mark.parametrize(
    ("flag", "value", "reason"),
    [
        ("whole-gpus", "7", "--whole-gpus names"),
        ("cdi-dir", "{root}/toolkit/nvidia.json", "--cdi-dir"),
        ("cgroup-root", "{root}/toolkit", "--cgroup-root"),
        ("device-plugin-dir", "{root}/toolkit", "no kubelet listens"),
    ],
)
def test_it_is_not_ready_with_a_setting_that_would_fail_after_it_took_over(rig, flag, value, reason):
    old = rig.start()

    says(rig.launch(standby=True, **{flag: value.format(root=rig.host.root)}), reason)

    assert old.is_ready()


def test_it_is_not_ready_without_the_driver_that_the_old_instance_has(rig):
    rig.start()

    new = rig.launch({"LD_LIBRARY_PATH": "/nowhere"}, standby=True)

    eventually(
        lambda: "the serving instance has GPUs" in (said := new.probe("/readyz")) and "yet" not in said
    )


def test_it_is_not_ready_until_it_may_list_pods(rig, api_server):
    rig.start()
    api_server.fail(403)
    new = rig.launch(api_server.env, api_server="auto", standby=True)
    says(new, "allow nearfit to list pods")
    api_server.fail(None)
    new.ready()


def test_it_is_not_ready_while_max_unavailable_nodes_have_no_ready_pod(rig, api_server):
    rig.start()
    api_server.objects["daemonsets"] = {}
    new = rig.launch(api_server.env, api_server="auto", standby=True, daemon_set="gpu/nearfit")
    says(new, "the DaemonSet does not exist")

    for unready, allowed, limit in ((1, None, 1), (3, "3", 3), (3, "10%", 3)):
        api_server.put("daemonsets", "nearfit", daemon_set(25, 25 - unready, allowed))
        says(new, f"no ready pod on {unready} of its nodes, and maxUnavailable is {limit}.")
        api_server.put("daemonsets", "nearfit", daemon_set(25, 26 - unready, allowed))
        new.ready()


@pytest.mark.parametrize(
    ("flags", "fix"),
    [
        ({"standby": True, "daemon_set": "nearfit"}, "Write NAMESPACE/NAME"),
        ({"standby": True, "daemon_set": "a/b", "api_server": "none"}, "needs the API server"),
        ({"daemon_set": "a/b", "api_server": "auto"}, "Set --standby too"),
    ],
)
def test_a_daemon_set_that_could_have_no_effect_is_refused(rig, api_server, flags, fix):
    node = rig.launch(api_server.env, **flags)
    assert node.child.wait(60) != 0
    assert fix in node.log.read_text()
