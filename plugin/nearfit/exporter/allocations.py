"""Each container's allocation of each GPU, in one form for nearfit and for other plugins."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from nearfit.model.allocation import ContainerGpu, gpu_share
from nearfit.model.machine import Gpu
from nearfit.model.pod_names import Names, PodName
from nearfit.model.state import NodeState
from nearfit.model.units import WHOLE_PERCENT, GpuUuid, PodUid


class ContainerRef(NamedTuple):
    """The labels that identify a container. All are empty for use outside any pod."""

    namespace: str = ""
    pod: str = ""
    pod_uid: str = ""
    container: str = ""

    @classmethod
    def of(cls, pod: PodUid, container: str, names: Names) -> "ContainerRef":
        return cls(*names.pods.get(pod, PodName()), pod, container)


class GpuAllocation(NamedTuple):
    memory: int | None
    """None if the allocation has no size, as with time-slicing."""
    compute: float
    share: float
    """The fraction of the GPU that the container is charged for."""
    whole: bool = False
    gpu_slice: ContainerGpu | None = None
    """Set only for a slice that this node allocated."""


@dataclass(frozen=True, slots=True)
class GpuAllocations:
    on_gpu: Mapping[GpuUuid, Mapping[ContainerRef, GpuAllocation]] = field(default_factory=dict)
    unknown_gpus: Set[GpuUuid] = frozenset()
    """These GPUs may have allocations that the exporter cannot see."""
    unmapped: Set[ContainerRef] = frozenset()
    """These containers have a device whose ID does not say which GPU it is on."""


def whole(gpu: Gpu) -> GpuAllocation:
    return GpuAllocation(gpu.memory, 1, 1, whole=True)


def charged_once(
    allocations: dict[ContainerRef, GpuAllocation], pod_shares: Mapping[str, float]
) -> dict[ContainerRef, GpuAllocation]:
    """Scales the shares of a pod's containers to add up to the pod's own share.

    Otherwise a pod would pay twice for the memory that its init containers reuse.
    """
    sums: dict[str, float] = {}
    for ref, allocation in allocations.items():
        sums[ref.pod_uid] = sums.get(ref.pod_uid, 0) + allocation.share
    return {
        ref: allocation._replace(share=allocation.share * pod_shares.get(ref.pod_uid, 1) / sums[ref.pod_uid])
        for ref, allocation in allocations.items()
        if sums[ref.pod_uid]
    }


def _share(gpu: Gpu, memory: int, percent: int) -> float:
    return min(1, gpu_share(memory, percent, max(1, gpu.allocatable)))


def from_state(state: NodeState, names: Names) -> GpuAllocations:
    found: dict[GpuUuid, dict[ContainerRef, GpuAllocation]] = {uuid: {} for uuid in state.machine.gpu}
    shares: dict[GpuUuid, dict[str, float]] = {uuid: {} for uuid in found}
    for held in state.container_gpus():
        if not (gpu := state.machine.gpu.get(held.gpu)):
            continue
        allocation = whole(gpu)
        if not held.whole:
            load = state.of(held.source)[held.pod].loads[held.gpu]
            shares[held.gpu][held.pod] = _share(gpu, load.memory, load.percent)
            share = _share(gpu, held.memory, held.percent)
            allocation = GpuAllocation(held.memory, held.percent / WHOLE_PERCENT, share, gpu_slice=held)
        found[held.gpu][ContainerRef.of(held.pod, held.container, names)] = allocation
    return GpuAllocations(
        {uuid: charged_once(allocations, shares[uuid]) for uuid, allocations in found.items()},
        {gpu.uuid for gpu in state.machine.gpus if gpu.other_cordon},
    )
