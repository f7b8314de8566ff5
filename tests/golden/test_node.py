"""What the node plugin and the standalone exporter show and store, on a busy node."""

import itertools
import json
import os
import re
import uuid as uuids

import pytest
from google.protobuf.json_format import MessageToDict

from tests.support.golden import assert_golden, canonical_json, canonical_scrape
from tests.support.node import COUNT, HOST, MEMORY, PERCENT, WHOLE, nearfit
from tests.support.pod_resources import PodResourcesServer
from tests.support.qrm import BOUND, EXCLUSIVE, lay_out, qos, serve
from tests.support.runtime import Runtime
from tests.support.standin import gpu, uuid
from tests.support.waiting import eventually

VOLATILE = (
    r"_seconds(_total|_sum)?\b",
    r"(?i)energy",
    r"^(process|python)_",
    r"^nearfit_(gpu_samples|checkpoint_writes|api_requests|page_migrations)_total",
    r"^nearfit_(nvml_sample|reconcile|checkpoint_write)_duration_seconds_count",
)


@pytest.fixture(autouse=True)
def numbered_uids(monkeypatch):
    """Pods get the same UIDs in every run."""
    numbers = itertools.count(1)
    monkeypatch.setattr(uuids, "uuid4", lambda: uuids.UUID(f"aaaaaaaa-0000-4000-8000-{next(numbers):012}"))


def without_paths(rig, text):
    return text.replace(str(rig.host.root), "<root>")


def top(rig):
    directories = (f"--{key}={rig.flags[key]}" for key in ("state-dir", "log-root", "proc-root"))
    result = nearfit("top", "--once", *directories, env=os.environ | {"COLUMNS": "120"})
    assert result.returncode == 0, result.stderr
    return re.sub(r" +\n", "\n", result.stdout)


@pytest.fixture
def busy_node(rig, api_server):
    """Three GPUs in slices and one whole, on the first two of four NUMA nodes. QRM has the other two."""
    lay_out(rig, [65, 65, 17, 17], [0, 0, 1, 1])
    gpus = (gpu(n, numa=n // 2, extra=f"temp={60 + n} watts={300 + n} sbe={n}") for n in range(4))
    rig.standin.describe(*gpus, "nvlink a=0 b=1 links=6")
    flags = {"apis": "device-plugin,qrm", "gpu_backend": "nvml", "api_server": "auto", "whole_gpus": "3"}
    caller = serve(rig, api_server.env, dcgm_names="true", pod_labels="team", overrun_grace="1s", **flags)

    def admit(name, limits):
        pod = rig.kubelet.admit(name, {"main": limits})
        metadata = {"uid": pod.uid, "name": name, "namespace": "default", "labels": {"team": f"{name}-team"}}
        containers = [{"name": "main", "resources": {"limits": {k: str(n) for k, n in limits.items()}}}]
        api_server.put("pods", name, {"metadata": metadata, "spec": {"containers": containers}})
        return pod

    pods = {}
    for name, limits in {
        "train": {MEMORY: 60, PERCENT: 25, HOST: 32},
        "pair": {MEMORY: 20, COUNT: 2},
        "large": {MEMORY: 50},
        "other": {MEMORY: 50},
        "whole": {WHOLE: 1},
    }.items():
        pods[name] = admit(name, limits)
        rig.kubelet.start_containers(pods[name])
    pods["waiter"] = admit("waiter", {MEMORY: 40})
    with pytest.raises(Exception, match="40 GiB"):
        rig.kubelet.start_containers(pods["waiter"])
    for name, gib, annotations, node in (
        ("bound", 4, BOUND, 2),
        ("exclusive", 8, EXCLUSIVE, 3),
        ("shared", 2, qos("shared"), None),
    ):
        uid, _ = rig.outsider(name)
        api_server.add_pod(uid, name)
        caller.admit(uid, gib, annotations, near=node, pod_name=name)
    rig.host.place_pages(pods["train"].uid, {0: 3 << 30, 1: 4096})
    rig.standin.also(
        f"proc gpu=0 pid={pods['train'].pids['main']} mem=40G sm=20 memutil=10 enc=3 dec=4",
        f"proc gpu=0 pid={pods['pair'].pids['main']} mem=11G sm=41",
        f"proc gpu=2 pid={pods['other'].pids['main']} mem=9G sm=30",
        f"proc gpu=3 pid={pods['whole'].pids['main']} mem=70G sm=99",
        f"proc gpu=2 pid={rig.outsider('stray')[1]} mem=1G sm=5",
        "xid gpu=1 code=31",
        "fail call=nvmlDeviceGetPowerUsage gpu=2 code=3",
    )
    return pods


def test_a_busy_nodes_output_and_stored_state_are_unchanged(rig, api_server, busy_node):
    node, cdi_names = rig.node, {}
    replies = {
        name: {resource: MessageToDict(reply) for resource, (_, reply) in pod.held["main"].items()}
        for name, pod in busy_node.items()
    }
    for name, pod in busy_node.items():
        for resource, (_, reply) in pod.held["main"].items():
            for device in reply.cdi_devices if resource != WHOLE else ():
                cdi_names[device.name.partition("=")[2]] = f"<{name} {resource.partition('/')[2]}>"

    def stable(value, *volatile):
        """Each Allocate call makes up a name for its CDI device."""
        text = without_paths(rig, json.dumps(value))
        for random, name in cdi_names.items():
            text = text.replace(random, name)
        return canonical_json(json.loads(text), volatile)

    def specs():
        return stable({path.name: json.loads(path.read_text()) for path in rig.host.cdi.glob("*.json")})

    def node_object():
        annotations = {key: json.loads(text) for key, text in api_server.annotations.items()}
        return stable({"labels": api_server.labels, "annotations": annotations}, "time")

    def events():
        found = {(b["involvedObject"]["name"], b["type"], b["reason"]) for b in api_server.written("events")}
        return "".join(f"{' '.join(event)}\n" for event in sorted(found))

    eventually(lambda: any(node.series("container_gpu_memory_overrun", "pod", "gpu").values()))
    assert_golden("node/metrics.txt", lambda: canonical_scrape(node.get("/metrics"), VOLATILE))
    assert_golden("node/allocate.json", lambda: stable(replies), settles=False)
    assert_golden("node/cdi.json", specs)
    assert_golden("node/checkpoint.json", lambda: stable(node.checkpoint(), "checksum"))
    assert_golden("node/node-object.json", node_object)
    assert_golden("node/events.txt", events)
    assert_golden("node/status.json", lambda: stable(node.status()))
    assert_golden("node/top.txt", lambda: top(rig))


def test_the_standalone_exporters_scrape_is_unchanged(rig):
    rig.standin.describe(gpu(0, extra="temp=61 watts=412 limit=700 sbe=3"), gpu(1, numa=1, extra="cc=8.0"))
    kubelet = PodResourcesServer(rig.host.root / "kubelet")
    try:
        pids = {name: rig.outsider(name)[1] for name in ("whole", "replica", "idle", "stray")}
        kubelet.allocatable = [f"{uuid(1)}::{n}" for n in range(4)]
        kubelet.assign("whole", uuid(0))
        kubelet.assign("replica", f"{uuid(1)}::0")
        kubelet.assign("idle", f"{uuid(1)}::1")
        rig.standin.also(
            f"proc gpu=0 pid={pids['whole']} mem=30G sm=57 memutil=20 enc=7",
            f"proc gpu=1 pid={pids['replica']} mem=2G sm=21",
            f"proc gpu=1 pid={pids['stray']} mem=1G sm=5",
        )
        exporter = rig.start_exporter({"NODE_NAME": "n"}, dcgm_names="true")
        assert_golden("exporter/metrics.txt", lambda: canonical_scrape(exporter.get("/metrics"), VOLATILE))
    finally:
        kubelet.close()


def test_the_doctors_report_is_unchanged(rig):
    runtime = Runtime(rig.host)
    (rig.host.root / "cgroup/kubepods/cpuset.mems").touch()
    rig.host.cdi.mkdir()
    rig.prepare({"metrics_address": "127.0.0.1:0"})

    def observe():
        flags = (f"--{key}={value}" for key, value in rig.flags.items())
        result = nearfit("doctor", "-o", "json", *flags, env=os.environ | rig.standin.env)
        return canonical_json(json.loads(without_paths(rig, result.stdout)))

    try:
        assert_golden("doctor.json", observe, settles=False)
    finally:
        runtime.stop()
