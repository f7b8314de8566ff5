"""Measures the extender's calls against an echo server's, and its memory, on a large fake cluster."""

import contextlib
import http.client
import itertools
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from dataclasses import replace
from pathlib import Path

from hack.bench.common import at_most, for_the_record, in_turns, judge
from nearfit.model.allocation import SLICES, Allocation, DeviceShare
from nearfit.model.plan import write_plan
from nearfit.model.state import NodeState
from tests.support.api_server import ApiServer
from tests.support.node import COUNT, GIB, HOST, MEMORY, PERCENT, WHOLE
from tests.support.scheduler import PLAN, Scheduler, node_object, stored_pod
from tests.support.scheduling import in_pool
from tests.support.values import machine
from tests.support.waiting import eventually

ROUNDS = 300
SLICE = {MEMORY: 19, PERCENT: 25, HOST: 32}
PREFERS = {"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1}]}}}
_LINKS = dict.fromkeys(itertools.combinations(range(8), 2), 450)
_EIGHT = in_pool(
    machine([(79, index // 4) for index in range(8)], {0: 500, 1: 500}, _LINKS, model="NVIDIA H100")
)


def new_uid(chance):
    return str(uuid.UUID(int=chance.getrandbits(128)))


def eight_gpus(chance):
    gpus = tuple(replace(gpu, uuid=f"GPU-{new_uid(chance)}") for gpu in _EIGHT.gpus)
    links = {a.uuid: {b.uuid: 450 for b in gpus if b != a} for a in gpus}
    return replace(_EIGHT, gpus=gpus, links=links)


def fill(api, nodes, pods_each):
    """Each pod has a slice and NUMA memory, as its node has published."""
    chance, later = random.Random(1), time.time() + 3600
    for name in (f"gpu-node-{number:05}" for number in range(nodes)):
        on, allocations = eight_gpus(chance), {}
        for number in range(pods_each):
            gpu, size, uid = on.gpus[number % 7], chance.randint(1, 26), new_uid(chance)
            held = DeviceShare("main", (gpu.uuid,), size * GIB, 0)
            allocations[uid] = Allocation(uid, (held,), {gpu.numa: 8 * GIB})
            labels = {"app": f"app-{chance.randrange(2000)}", "team": "a", "pod-template-hash": uid[:3]}
            plan = {PLAN: write_plan(allocations[uid])}
            api.objects["pods"][uid] = stored_pod(
                f"pod-{uid}", {MEMORY: size, HOST: 8}, uid, nodeName=name, labels=labels, annotations=plan
            )
        api.objects["nodes"][name] = node_object(name, NodeState(on, {SLICES: allocations}), later)
        yield name


@contextlib.contextmanager
def large_cluster(nodes, pods_each):
    with tempfile.TemporaryDirectory() as directory, contextlib.closing(ApiServer(Path(directory))) as api:
        names = list(fill(api, nodes, pods_each))
        scheduler = Scheduler(Path(directory, "log"), api.env)
        try:
            eventually(scheduler.is_ready, 300)
            yield scheduler, api, names
        finally:
            scheduler.kill()


@contextlib.contextmanager
def echo():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    with subprocess.Popen([sys.executable, "-m", "hack.bench.echo", str(port)]) as process:
        try:
            eventually(lambda: socket.create_connection(("127.0.0.1", port)).close() or True)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def cycle(url, nodes, limits, **fields):
    """Calls prioritize only if several nodes are left, as kube-scheduler does. Replies are not parsed."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    body = json.dumps({"Pod": stored_pod("new", limits, **fields), "NodeNames": nodes}).encode()

    def post(verb):
        connection.request("POST", verb, body)
        return connection.getresponse().read()

    verbs = ["/filter", "/prioritize"][: len(json.loads(post("/filter"))["NodeNames"]) or 1]
    return lambda: [post(verb) for verb in verbs]


def calls():
    print("Filter and score, with 8 GPUs and 4 pods on each node")
    with echo() as echoing, large_cluster(5000, 4) as (ours, _, nodes):
        met = []
        for what, limits, fields in (
            ("a slice with NUMA memory", SLICE, {}),
            ("4 GPUs with NUMA memory", {MEMORY: 316, COUNT: 4, HOST: 200}, {}),
            ("4 whole GPUs", {WHOLE: 4}, {}),
            ("a slice whose pod has preferences", SLICE, PREFERS),
        ):
            both = (cycle(url, nodes, limits, **fields) for url in (ours.url(), echoing))
            met.append(at_most(f"{what}, on 5,000 nodes / the echo", *in_turns(ROUNDS, *both), 3))
        with large_cluster(500, 4) as (small, _, few):
            times = in_turns(ROUNDS, cycle(ours.url(), nodes, SLICE), cycle(small.url(), few, SLICE))
            met.append(at_most("5,000 nodes / 500", *times, 10))
        refused = cycle(ours.url(), nodes, {MEMORY: 79, HOST: 501})
        for_the_record(
            "a pod that fits nowhere / the echo", *in_turns(20, refused, cycle(echoing, nodes, SLICE))
        )
    return met


def memory():
    print("5,000 nodes and 100,000 pods")
    with large_cluster(5000, 20) as (ours, api, nodes):

        def peak():
            assert len(ours.filter(stored_pod("new", SLICE), *nodes)) == 1
            status = Path(f"/proc/{ours.child.pid}/status").read_text()
            return int(status.partition("VmHWM:")[2].split()[0]) >> 10

        first = peak()
        api.fail(503)
        eventually(lambda: not ours.is_ready())
        api.fail(None)
        eventually(ours.is_ready, 300)
        again = peak()
    return [
        judge("peak memory", f"{first} MiB; {again} after listing all again", "under 1,024", again < 1024)
    ]
