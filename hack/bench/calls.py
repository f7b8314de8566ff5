"""How long the kubelet's calls take: ours, and those of NVIDIA's plugin on the same stand-in."""

import contextlib
import os
import random
import statistics
import subprocess
from functools import partial
from itertools import combinations

from hack.bench.common import (
    add_pod,
    at_least,
    at_most,
    eight_gpus,
    for_the_record,
    in_turns,
    judge,
    machine,
    remove_pod,
    timed,
    with_api,
)
from nearfit._proto.deviceplugin import api_pb2 as api
from nearfit.config.node import load_settings
from nearfit.host.files import write_atomically
from nearfit.host.inventory import Inventory
from nearfit.host.nvml.source import NvmlGpus
from nearfit.model.state import NodeState
from nearfit.placement.links import set_score
from nearfit.runtime.tasks import TaskRunner
from tests.support import standin
from tests.support.node import HOST, MEMORY, WHOLE
from tests.support.waiting import eventually

ROUNDS = 200
LIMITS = {MEMORY: 2, HOST: 1}
# NVIDIA's plugin has its directory built in, so it gets a mount namespace in which that is ours.
IN_PLACE = 'mount -t tmpfs none /var/lib && ln -s "$0" /var/lib/kubelet && exec "$@"'


def layout(name):
    return [x for x in (standin.SOURCE / name).read_text().splitlines() if not x.startswith("driver")]


@contextlib.contextmanager
def peer_on(rig, binary):
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", IN_PLACE, rig.host.plugins.parent, binary]
    with (rig.host.root / "peer.log").open("w+") as log:
        options = {"env": os.environ | rig.standin.env, "stdout": log, "stderr": log}
        with subprocess.Popen([*command, "--device-discovery-strategy=nvml"], **options) as peer:
            try:
                if not rig.kubelet.wait_until(lambda: rig.kubelet.healthy(WHOLE)):
                    log.seek(0)
                    raise SystemExit(f"the peer did not register:\n{log.read()}")
                yield peer
            finally:
                peer.kill()


def empty(rig, resource):
    return partial(rig.kubelet.plugins[resource].stub.GetDevicePluginOptions, api.Empty())


def prefer(rig, available, size):
    wish = {"available_deviceIDs": available, "allocation_size": size}
    request = api.PreferredAllocationRequest(container_requests=[wish])
    return partial(rig.kubelet.plugins[WHOLE].stub.GetPreferredAllocation, request)


def allocate(rig, resource, ids):
    request = api.AllocateRequest(container_requests=[{"devices_ids": ids}])
    return partial(rig.kubelet.plugins[resource].stub.Allocate, request)


def links_of(rig):
    source, saved = NvmlGpus(1), dict(os.environ)
    os.environ.update(rig.standin.env)
    source.start(tasks := TaskRunner())
    source.settled.wait()
    tasks.stop()
    os.environ.clear()
    os.environ.update(saved)
    return Inventory(load_settings(rig.flags, {}), source).machine(NodeState()).links


def two_cube_meshes():
    """Each eight as in a DGX-1, where no two GPUs have the same neighbours."""
    double = ((0, 3), (0, 4), (1, 2), (1, 5), (2, 3), (4, 7), (5, 6), (6, 7))
    single = ((0, 1), (0, 2), (1, 3), (2, 6), (3, 7), (4, 5), (4, 6), (5, 7))
    pairs = [
        (a + base, b + base, n) for base in (0, 8) for n, some in ((2, double), (1, single)) for a, b in some
    ]
    gpus = [standin.gpu(index, numa=index // 4, extra=f"switch={index // 2}") for index in range(16)]
    return gpus + [f"nvlink a={a} b={b} links={links}" for a, b, links in pairs]


def preferred(library):
    layouts = {"NVLink pairs": layout("pcie16.txt"), "two cube meshes": two_cube_meshes()}
    return [verdict for name, lines in layouts.items() for verdict in _preferred(library, name, lines)]


def _preferred(library, name, lines):
    print(f"Preferred allocation out of 16 GPUs in {name}, all free or a seeded choice of 12 to 15")
    with machine(library, lines) as rig:
        rig.start(whole_gpus="all", sample_interval="1s")
        ids, links, chance = rig.kubelet.healthy(WHOLE), links_of(rig), random.Random(1)
        cases = [
            (free, n)
            for free in (ids, *(chance.sample(ids, k) for k in range(12, 16)))
            for n in range(1, len(free) + 1)
        ]
        times, best = [], 0
        for free, size in cases:
            call = prefer(rig, free, size)
            times.append((*in_turns(ROUNDS // 4, call, empty(rig, WHOLE)), size, len(free)))
            score = set_score(links, call().container_responses[0].deviceIDs)
            best += score == max(set_score(links, gpus) for gpus in combinations(free, size))
        ours, nothing, size, free = max(times, key=lambda row: row[0] / row[1])
        return [
            at_most(f"the slowest, {size} of {free} / an empty call", ours, nothing, 5),
            judge(
                "sets as good as exhaustive search's", f"{best} of {len(cases)}", "all", best == len(cases)
            ),
        ]


def allocation(library):
    print("Allocate")
    with machine(library, eight_gpus()) as rig:
        rig.start(sample_interval="1s")
        call = allocate(rig, MEMORY, rig.kubelet.healthy(MEMORY)[:19])
        return [at_most("19 GiB / an empty call", *in_turns(5 * ROUNDS, call, empty(rig, MEMORY)), 1.5)]


def against_peer(library, binary):
    met = []
    for name, goals in (
        ("dgx8.txt", {1: 1.5, 2: 1.5, 4: 1.5, 8: 1.5}),
        ("pcie16.txt", {2: 100, 4: 100, 8: 3}),
    ):
        with (
            machine(library, layout(name)) as ours,
            machine(library, layout(name)) as theirs,
            peer_on(theirs, binary),
        ):
            ours.start(whole_gpus="all", sample_interval="1s")
            ids = ours.kubelet.healthy(WHOLE)
            print(f"Against NVIDIA's plugin on {len(ids)} GPUs")
            for size, goal in goals.items():
                calls = [prefer(rig, ids, size) for rig in (theirs, ours)]
                rounds = max(5, min(ROUNDS, int(3 / timed(calls[0]))))
                met.append(at_least(f"preferring {size}, theirs / ours", *in_turns(rounds, *calls), goal))
            calls = [allocate(rig, WHOLE, ids[:1]) for rig in (ours, theirs)]
            met.append(at_most("Allocate, ours / theirs", *in_turns(5 * ROUNDS, *calls), 2))
            for_the_record(
                "an empty call, ours / theirs",
                *in_turns(5 * ROUNDS, empty(ours, WHOLE), empty(theirs, WHOLE)),
            )
    return met


def _place_one(rig, api_server):
    """A pod's first PreStartContainer, which decides and writes; an empty call; and a bare write."""
    pod = add_pod(rig, api_server, "new", LIMITS, start=False)
    request = api.PreStartContainerRequest(devices_ids=pod.held["main"][MEMORY][0])
    [nothing] = in_turns(5, empty(rig, MEMORY))
    placing = timed(partial(rig.kubelet.plugins[MEMORY].stub.PreStartContainer, request))
    content = (rig.host.state / "checkpoint.json").read_bytes()
    assert pod.uid.encode() in content
    eventually(lambda: api_server.events("new"))
    api_server.writes.clear()
    writing = timed(partial(write_atomically, rig.host.root / "copy.json", content, durable=True))
    remove_pod(rig, api_server, pod)
    return placing, nothing, writing


def placement(library):
    disk = subprocess.run(["df", "--output=fstype", "/tmp"], capture_output=True, text=True, check=True)
    print(f"Placing a pod, with the release of the one before it, on {disk.stdout.split()[-1]}")
    with with_api(library, 288) as few, with_api(library, 288) as many:
        for (rig, api_server), count in ((few, 110), (many, 1100)):
            rig.numa((0, 1024, "0-3", [10, 21]), (1, 1024, "4-7", [21, 10]))
            rig.start(api_server.env, api_server="auto", sample_interval="1s")
            for number in range(count):
                add_pod(rig, api_server, f"pod-{number}", LIMITS)
        rows = [_place_one(*few) + _place_one(*many) for _ in range(ROUNDS)]
    placing, nothing, writing, crowded, *_ = map(statistics.median, zip(*rows, strict=True))
    met = [
        at_most("beside 110 / an empty call", placing, nothing, 10),
        at_most("beside 1,100 / beside 110", crowded, placing, 10),
    ]
    for_the_record("its synced write alone / an empty call", writing, nothing)
    return met
