"""NUMA nodes that are a GPU's own memory, as on GH200. CUDA fails in a cpuset that lacks its GPU's."""

from collections.abc import Set
from typing import NamedTuple

from nearfit.model.machine import Machine
from nearfit.model.state import Books
from nearfit.model.units import NumaId, PodUid


class GpuNodes(NamedTuple):
    known: frozenset[NumaId]
    incomplete: bool
    """Whether the pod has a GPU that NVML has not described, and so may need another node."""


def cpuless_nodes(machine: Machine) -> frozenset[NumaId]:
    """Every GPU's node is among them, whether or not the driver has brought its memory online."""
    return frozenset(node.id for node in machine.numa if not node.cpus)


def with_memory(machine: Machine, nodes: Set[NumaId]) -> frozenset[NumaId]:
    return frozenset(node for node in nodes if machine.node[node].total)


def gpu_nodes(books: Books, pod: PodUid) -> GpuNodes:
    """Those of the pod's slices and whole GPUs."""
    uuids = {uuid for grant in books.whole if grant.pod == pod for uuid in grant.gpus}
    uuids.update(books.pods[pod].loads if pod in books.pods else ())
    gpus = [books.machine.gpu[uuid] for uuid in uuids if uuid in books.machine.gpu]
    nodes = cpuless_nodes(books.machine)
    if not any(gpu.may_have_memory_node and gpu.memory_node is None for gpu in gpus):
        nodes = nodes.intersection(gpu.memory_node for gpu in gpus)
    return GpuNodes(nodes, not books.machine.lists(uuids))
