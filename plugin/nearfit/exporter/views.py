"""The two places from which the monitor learns of grants."""

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field

from nearfit.exporter.allocations import ContainerRef, GpuAllocations, from_state
from nearfit.model.limits import InForce, ShareSample
from nearfit.model.pod_names import Names
from nearfit.model.state import NodeState
from nearfit.model.units import GpuUuid, PodUid


@dataclass
class AllocationCache:
    """Bookings change far less often than they are asked for."""

    inputs: tuple[object, ...] = ()
    allocations: GpuAllocations = field(default_factory=GpuAllocations)

    def get(self, inputs: tuple[object, ...], make: Callable[[], GpuAllocations]) -> GpuAllocations:
        if inputs != self.inputs:
            self.inputs, self.allocations = inputs, make()
        return self.allocations


@dataclass
class NodeStateView:
    """Inside `nearfit node`."""

    state: Callable[[], NodeState]
    in_force: Callable[[ShareSample], InForce]
    overruns: Callable[[], Set[tuple[GpuUuid, ContainerRef]]]
    warnings: Callable[[], Iterable[str]]
    has_node_state: bool = True
    _cached: AllocationCache = field(default_factory=AllocationCache)

    def allocations(self, state: NodeState, names: Names, live: Set[PodUid] | None) -> GpuAllocations:
        return self._cached.get((state, names), lambda: from_state(state, names))

    def sources(self) -> Mapping[str, bool]:
        return {}
