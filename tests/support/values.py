"""Short ways to write the core's values. Sizes are in GiB."""

import hashlib
import re

from nearfit.model.allocation import QRM, Allocation
from nearfit.model.machine import Gpu, Machine, NumaNode
from nearfit.model.request import ContainerRequest, PlacementOptions, PodRequest
from nearfit.model.state import NodeState
from nearfit.placement.fit import place
from tests.support.node import GIB


def machine(gpus=(), numa=None, links=None, distances=None, model=""):
    """`gpus` has each one's size and NUMA node, and `numa` each node's size by id."""
    numa = {0: 64, 1: 64} if numa is None else numa
    table = {}
    for (a, b), score in (links or {}).items():
        table.setdefault(f"GPU-{a}", {})[f"GPU-{b}"] = table.setdefault(f"GPU-{b}", {})[f"GPU-{a}"] = score
    return Machine(
        tuple(
            Gpu(f"GPU-{i}", i, gib * GIB, gib * GIB, node, name=model) for i, (gib, node) in enumerate(gpus)
        ),
        tuple(
            NumaNode(
                n, gib * GIB, frozenset({n}), distances=(distances or {}).get(n, dict.fromkeys(numa, 21))
            )
            for n, gib in numa.items()
        ),
        table,
    )


def ask(gib=0, percent=0, gpus=1, host=0, name="main"):
    return ContainerRequest(name, gpus if gib else 0, gib * GIB, percent, host * GIB)


def request(
    *containers, pod="new", concurrency_groups=(), numa="required", policy="pack", uuids="", **fields
):
    annotations = {"numa-policy": numa, "gpu-policy": policy, "gpu-uuid": uuids}
    options = PlacementOptions.from_annotations(
        {f"nearfit.io/{key}": value for key, value in annotations.items()}
    )
    return PodRequest(pod, containers, tuple(map(frozenset, concurrency_groups)), options, **fields)


def filled(on, *demands):
    state = NodeState(on)
    for number, wanted in enumerate(demands):
        allocation = place(state, wanted)
        assert isinstance(allocation, Allocation), allocation
        state = state.with_allocation(
            Allocation(f"pod-{number}", allocation.devices, allocation.numa, allocation.concurrency_groups)
        )
    return state


def where(allocation):
    assert isinstance(allocation, Allocation), allocation
    gpus = {held.container: [int(uuid[4:]) for uuid in held.gpus] for held in allocation.devices}
    return gpus.get("main", gpus), {node: size / GIB for node, size in allocation.numa.items()}


def signed(content):
    """A checkpoint, by the method that the manual gives."""
    blank = re.sub(rb"sha256:[0-9a-f]{64}", b"sha256:" + b"0" * 64, content, count=1)
    return blank.replace(b"0" * 64, hashlib.sha256(blank).hexdigest().encode(), 1)


def with_qrm(state, pods):
    """`pods` has each pod's entries, by container."""
    return state.with_source(QRM, {pod: Allocation.of_qrm(pod, entries) for pod, entries in pods.items()})
