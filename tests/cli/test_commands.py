import json
import os
import re
import signal
import socket
import subprocess
import sys
import urllib.request

import pytest

from nearfit.simulation.kubelet import NotStarted
from tests.support.node import GIB, HOST, MEMORY, PERCENT, nearfit
from tests.support.standin import uuid


def test_status_has_the_documented_shape_with_or_without_the_plugin(rig):
    rig.start()
    pod = rig.run("a", {MEMORY: 19, PERCENT: 25, HOST: 32})
    with pytest.raises(NotStarted):
        rig.run("b", {MEMORY: 100})

    live = rig.node.status()
    rig.node.kill()
    stored = rig.node.status()

    assert (
        live["gpus"][0].items()
        >= {
            "uuid": uuid(0),
            "index": 0,
            "numa": 0,
            "memory_bytes": 80 * GIB,
            "allocatable_bytes": 79 * GIB,
            "assigned_bytes": 19 * GIB,
            "assigned_percent": 25,
            "healthy": True,
        }.items()
    )
    assert (
        live["numa"][0].items()
        >= {"id": 0, "allocatable_bytes": 64 * GIB, "assigned_bytes": 32 * GIB}.items()
    )
    assert (live["live"], stored["live"]) == (True, False)
    assert (stored["gpus"], stored["numa"]) == (live["gpus"], live["numa"])
    for status in (live, stored):
        [allocation], [pin], [waiter] = status["grants"], status["pins"], status["waiting"]
        assert (allocation["pod_uid"], allocation["container"]) == (pod.uid, "main")
        assert allocation["gpus"] == [{"uuid": uuid(0), "memory_bytes": 19 * GIB, "percent": 25}]
        assert (pin["pod_uid"], pin["numa"]) == (pod.uid, {"0": 32 * GIB})
        assert "needs 100 GiB on one GPU; the best has 79" in waiter["reason"]


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_status_fits_80_columns_and_keeps_names_as_text(rig, encoding):
    rig.start()
    rig.run("[red]\x1b[2Jé", {MEMORY: 19, HOST: 2})
    rig.run("long" * 15, {HOST: 2})

    env = os.environ | {"COLUMNS": "80", "PYTHONIOENCODING": encoding}
    result = nearfit("status", "--state-dir", rig.host.state, env=env)

    assert r"default/[red]\x1b[2J" in result.stdout, result.stderr
    assert "19/79" in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 80


@pytest.mark.parametrize(
    ("flags", "env", "message"),
    [
        ({"reserved_memory": "lots"}, {}, "--reserved-memory: 'lots' is not a size"),
        ({}, {"NEARFIT_WHOLE_GPUS": "some"}, "NEARFIT_WHOLE_GPUS: 'some' is not a GPU's index"),
        ({"reserved_memory": "2=1Gi"}, {}, "names NUMA node 2. This machine has: 0, 1"),
        ({"whole_gpus": "2"}, {}, "'2', which is not one of this node's 2 GPUs"),
        ({"kubelet_dir": "/no/such"}, {}, "Point --kubelet-dir at the kubelet's root"),
        ({"evict_overruns": "yes"}, {}, "--evict-overruns needs the API server"),
        ({"dcgm_names": "maybe"}, {}, "Write true or false"),
        ({"pod_labels": "a.b,a-b"}, {}, "would both be exported as label_a_b"),
        ({"pod_labels": "team=x"}, {}, "is not a label's key"),
        ({"sys_root": "/no/such"}, {}, "Point --sys-root"),
        ({"state_dir": "/dev/null/state"}, {}, "Check --state-dir"),
        ({"api_server": "auto"}, {"KUBECONFIG": "/no/such"}, "KUBECONFIG is '/no/such', which is not a file"),
        ({"api_server": "auto"}, {"KUBECONFIG": __file__, "NODE_NAME": ""}, "NODE_NAME is not set"),
    ],
)
def test_a_wrong_setting_gets_one_line_and_registers_nothing(rig, flags, env, message):
    node = rig.launch(env, **flags)
    assert node.child.wait(60) == 1
    [line] = node.log.read_text().splitlines()
    assert message in line
    assert not rig.kubelet.plugins


def test_a_port_in_use_is_named(rig):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        node = rig.launch(metrics_address=f"127.0.0.1:{taken.getsockname()[1]}")
        assert node.child.wait(60) == 1
    assert "Choose another --metrics-address" in node.log.read_text()


def test_an_unknown_flag_suggests_the_right_one():
    result = nearfit("node", "--whole-gpu=all")
    assert (result.returncode, "--whole-gpus" in result.stderr) == (2, True)


def test_status_without_a_node_says_what_to_do(tmp_path):
    result = nearfit("status", "--state-dir", tmp_path / "none")
    assert (result.returncode, result.stdout) == (1, "")
    assert "Start 'nearfit node', or set --state-dir" in result.stderr


def test_the_demo_runs_every_step_and_leaves_no_files(short_dir):
    result = nearfit("demo", "--once", env=os.environ | {"TMPDIR": str(short_dir)})
    text = " ".join(result.stdout.split())
    assert (result.returncode, result.stderr) == (0, "")
    for part in (
        "Simulated: four 80 GiB GPUs",
        "needs 50 GiB on one GPU; the best has 19 (GPU 0 has 17 GiB in use beyond its allocations)",
        "All 4 allocations are unchanged",
        'nearfit_container_gpu_memory_used_bytes{pod="notebook"',
    ):
        assert part in text
    assert not list(short_dir.iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_demo_serves_on_loopback_until_it_is_stopped(short_dir, number):
    command = [sys.executable, "-m", "nearfit", "demo"]
    env = os.environ | {"TMPDIR": str(short_dir)}

    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as demo:
        try:
            url = next(
                found[0] for line in demo.stdout if (found := re.search(r"http://127\.0\.0\.1\S+", line))
            )
            state = next(demo.stdout).split()[-1]
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
                assert b"nearfit_gpu_memory_assigned_bytes" in response.read()
            assert json.loads(nearfit("status", "-o", "json", "--state-dir", state).stdout)["live"]
        finally:
            demo.send_signal(number)
    assert (demo.returncode, list(short_dir.iterdir())) == (0, [])
