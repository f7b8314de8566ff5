"""Gives the collector the allocations of the node plugin in which it runs."""

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field

from nearfit.exporter.allocations import ContainerRef, GpuAllocations, from_state
from nearfit.model.limits import InForce, ShareSample
from nearfit.model.pod_names import Names
from nearfit.model.state import NodeState
from nearfit.model.units import GpuUuid, PodUid


@dataclass
class AllocationCache:
    """Keeps the last result, because allocations change far less often than the collector reads them."""

    inputs: tuple[object, ...] = ()
    allocations: GpuAllocations = field(default_factory=GpuAllocations)

    def get(self, inputs: tuple[object, ...], make: Callable[[], GpuAllocations]) -> GpuAllocations:
        if inputs != self.inputs:
            self.inputs, self.allocations = inputs, make()
        return self.allocations


@dataclass
class NodeStateView:
    """The collector's read-only view of `nearfit node`."""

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
