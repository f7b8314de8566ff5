"""NUMA nodes that are a GPU's own memory, as on GH200. CUDA fails in a cpuset that lacks its GPU's."""

from collections.abc import Set
from typing import NamedTuple

from nearfit.model.machine import Machine
from nearfit.model.state import NodeState
from nearfit.model.units import NumaId, PodUid


class GpuNodes(NamedTuple):
    known: frozenset[NumaId]
    incomplete: bool
    """Whether the pod has a GPU that NVML has not described, and so may need another node."""


def cpuless_nodes(machine: Machine) -> frozenset[NumaId]:
    """These include every GPU's memory node, whether or not the driver has brought its memory online."""
    return frozenset(node.id for node in machine.numa if not node.cpus)


def with_memory(machine: Machine, nodes: Set[NumaId]) -> frozenset[NumaId]:
    return frozenset(node for node in nodes if machine.node[node].total)


def gpu_nodes(state: NodeState, pod: PodUid) -> GpuNodes:
    """The memory nodes of the pod's slices and whole GPUs."""
    uuids = {uuid for found in state.of_pod(pod) for share in found.devices for uuid in share.gpus}
    gpus = [state.machine.gpu[uuid] for uuid in uuids if uuid in state.machine.gpu]
    nodes = cpuless_nodes(state.machine)
    if not any(gpu.may_have_memory_node and gpu.memory_node is None for gpu in gpus):
        nodes = nodes.intersection(gpu.memory_node for gpu in gpus)
    return GpuNodes(nodes, not state.machine.lists(uuids))
