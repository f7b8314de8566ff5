"""The two places from which the monitor learns of grants."""

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from nearfit.exporter.allocations import ContainerRef, GpuAllocations, from_state
from nearfit.host.inventory import Inventory
from nearfit.model.errors import NearfitError
from nearfit.model.limits import InForce, ShareSample
from nearfit.model.pod_names import Names
from nearfit.model.state import NodeState
from nearfit.model.units import GpuUuid, PodUid

if TYPE_CHECKING:
    from nearfit.exporter.pod_resources import PodResources


@dataclass
class _Cached:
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
    _cached: _Cached = field(default_factory=_Cached)

    def allocations(self, state: NodeState, names: Names, live: Set[PodUid] | None) -> GpuAllocations:
        return self._cached.get((state, names), lambda: from_state(state, names))

    def sources(self) -> Mapping[str, bool]:
        return {}


class OtherPluginsView:
    """The exporter alone."""

    has_node_state = False

    def __init__(self, inventory: Inventory, kubelet: "PodResources") -> None:
        self._inventory, self._kubelet = inventory, kubelet
        self._state = NodeState(inventory.machine(NodeState()))
        self._cached = _Cached()
        self._error = ""

    def state(self) -> NodeState:
        try:
            self._state, self._error = NodeState(self._inventory.machine(self._state)), ""
        except NearfitError as error:
            self._error = str(error)
        return self._state

    def allocations(self, state: NodeState, names: Names, live: Set[PodUid] | None) -> GpuAllocations:
        inputs = (state.machine, names, None if live is None else set(live), self._kubelet.version)
        return self._cached.get(inputs, lambda: self._kubelet.allocations(state.machine, names, live))

    def in_force(self, sample: ShareSample) -> InForce:
        return InForce()

    def overruns(self) -> Set[tuple[GpuUuid, ContainerRef]]:
        return frozenset()

    def sources(self) -> Mapping[str, bool]:
        return {"pod_resources": not self._kubelet.error}

    def warnings(self) -> Iterable[str]:
        broken = (
            f"GPU {gpu.index} is unhealthy: {gpu.fault}." for gpu in self._state.machine.gpus if gpu.fault
        )
        return filter(None, [self._error, self._kubelet.error, *self._inventory.warnings(), *broken])
