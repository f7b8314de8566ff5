"""GPU memory that is in use although no allocation covers it. Placement counts it as taken."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from nearfit.model.allocation import IDLE
from nearfit.model.machine import Gpu
from nearfit.model.state import NodeState
from nearfit.model.units import GIB, MIB, GpuUuid, PodUid

TOLERATED = 256 * MIB
"""A display server or an MPS server takes a little of every GPU, which must not cost it a whole GiB."""


class MemoryUse(NamedTuple):
    """On one GPU, in bytes."""

    total: int
    by_pod: Mapping[PodUid | None, int]
    """None stands for the host's own processes."""
    free: int = 0


def unallocated_use(
    state: NodeState, use: Mapping[GpuUuid, MemoryUse], live: Collection[PodUid]
) -> dict[GpuUuid, int]:
    """In whole GiB, the unit of requests, so that it changes only when a placement could."""
    found = {}
    for gpu in state.machine.gpus:
        if gpu.uuid in use and gpu.allocatable and gpu.uuid not in state.held_whole:
            # Allocatable memory is rounded down to GiB, and using the remainder harms no allocation.
            spare = use[gpu.uuid].total + use[gpu.uuid].free - gpu.allocatable if gpu.memory else 0
            excess = _excess(state, gpu, use[gpu.uuid], live) - max(TOLERATED, min(spare, GIB))
            if excess > 0:
                found[gpu.uuid] = min(gpu.allocatable, -(-excess // GIB) * GIB)
    return found


def _excess(state: NodeState, gpu: Gpu, use: MemoryUse, live: Collection[PodUid]) -> int:
    """One pod's unused allocation does not offset another's overrun, since it may be used at any time."""
    over = ended = 0
    for pod, used in use.by_pod.items():
        if pod is not None and pod not in live:
            ended += used  # The reading is older than the pod's end.
            continue
        loads = (found.loads.get(gpu.uuid, IDLE) for found in (state.of_pod(pod) if pod else ()))
        over += max(0, used - sum(load.memory for load in loads))
    # Where a GPU's memory is a NUMA node, its total includes the page cache, which can be reclaimed.
    if gpu.may_have_memory_node or gpu.memory is None:
        return over
    return max(over, use.total - ended - state.allocated(gpu.uuid).memory)
