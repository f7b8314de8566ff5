"""What QRM's calls cost: synced writes, and hints on small and large machines."""

import time
from functools import partial

from hack.bench.common import at_most, for_the_record, in_turns, judge, machine
from nearfit._proto.qrm import api_pb2 as api
from nearfit.placement.qrm.subsets import MOST_HINTS
from tests.support.qrm import BOUND, EXCLUSIVE, lay_out, request, serve

ROUNDS = 60
PODS = 110
NODE_GIB = 128
IDLE_SECONDS = 12


def hints(library, nodes, sockets, goal):
    with machine(library, []) as rig:
        lay_out(rig, [NODE_GIB + 1] * nodes, [node * sockets // nodes for node in range(nodes)])
        caller, rows = serve(rig, sample_interval="1s"), []
        nothing = partial(caller.stub.GetResourcePluginOptions, api.Empty())
        for is_busy in (False, True):
            for number in range(PODS * is_busy):
                caller.admit(f"pod-{number}", 1, BOUND if number % 2 else {}, near=0)
            containers = [(BOUND, 1), *((EXCLUSIVE, NODE_GIB * count) for count in range(1, nodes))]
            for annotations, gib in containers:
                call = partial(caller.stub.GetTopologyHints, request("new", gib, annotations))
                rows.append((*in_turns(ROUNDS, call, nothing), len(call().resource_hints["memory"].hints)))
    slowest, empty, count = max(rows, key=lambda row: row[0] / row[1])
    assert max(row[2] for row in rows) <= MOST_HINTS
    return at_most(f"{nodes} nodes, the slowest ({count} hints) / an empty call", slowest, empty, goal)


def writes(library):
    with machine(library, []) as rig:
        lay_out(rig, [NODE_GIB + 1] * 4, [0, 0, 1, 1])
        caller = serve(rig, sample_interval="1s")
        names = [rig.outsider(f"pod-{number}")[0] for number in range(PODS)]

        def during(work):
            before = rig.node.series("checkpoint_writes_total", "result")["ok"]
            work()
            return rig.node.series("checkpoint_writes_total", "result")["ok"] - before

        def admit_all():
            for number, pod in enumerate(names):
                caller.admit(pod, 1, BOUND if number % 2 else {})

        def rest():
            admit_all()
            for _ in range(IDLE_SECONDS // 3):
                time.sleep(3)
                caller.reconcile()

        changes, idle = during(admit_all), during(rest)
        times = in_turns(
            ROUNDS,
            partial(caller.stub.Allocate, request("new", 1, BOUND, [1])),
            partial(caller.remove, "new"),
            partial(caller.stub.GetResourcePluginOptions, api.Empty()),
        )
        changes += during(lambda: [caller.remove(pod) for pod in names])
    met = [
        judge(f"synced writes for {2 * PODS} changes", f"{changes:.0f}", "one each", changes == 2 * PODS),
        judge(f"for repeated calls and {IDLE_SECONDS} idle seconds", f"{idle:.0f}", "none", not idle),
    ]
    for_the_record(f"Allocate beside {PODS} / an empty call", times[0], times[2])
    return met


def run(library):
    print("QRM; hints for every size of request, on an empty machine and beside 110 pods")
    layouts = ((2, 2, 5), (4, 2, 5), (8, 1, 5), (8, 2, 5), (16, 2, 20), (34, 2, 20))
    return [*(hints(library, *layout) for layout in layouts), *writes(library)]
