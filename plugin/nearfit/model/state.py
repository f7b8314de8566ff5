"""The node's state as an immutable value: its machine, and everything that is allocated on it."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

from nearfit.model.allocation import IDLE, QRM, SLICES, WHOLE_GPUS, Allocation, ContainerGpu, Load, Source
from nearfit.model.machine import Gpu, Machine, Pool
from nearfit.model.units import WHOLE_PERCENT, GpuUuid, NumaId, PodUid, in_gib

Allocations = Mapping[PodUid, Allocation]

_NONE: Allocations = {}


def by_source(allocations: Iterable[Allocation]) -> dict[Source, Allocations]:
    found: dict[Source, dict[PodUid, Allocation]] = {}
    for allocation in allocations:
        found.setdefault(allocation.source, {})[allocation.pod] = allocation
    return dict(sorted(found.items()))


@dataclass(frozen=True)
class NodeState:
    machine: Machine = field(default_factory=Machine)
    allocations: Mapping[Source, Allocations] = field(default_factory=dict)
    """Sorted by source, with no empty one. A source's mapping stays the same object until it changes."""
    waiting: Mapping[PodUid, str] = field(default_factory=dict)
    """Why each pod waits for its slices, oldest first."""
    unaccounted: frozenset[PodUid] = frozenset()
    """Pods that may be running on slices of which every record was lost."""
    boot_id: str = ""
    """The boot in which the machine was as described."""
    imported: str = ""
    """The SHA-256 of the state of another plugin that was last imported."""
    held_back: Mapping[PodUid, str] = field(default_factory=dict)
    """Why each pod cannot start yet on the whole GPUs that the kubelet gave it. It is not stored."""
    unallocated_use: Mapping[GpuUuid, int] = field(default_factory=dict)
    """The GPU memory that is in use beyond all allocations. It is not stored."""
    promised: Mapping[GpuUuid, PodUid | None] = field(default_factory=dict)
    """The GPUs that the kubelet has given whole but that have no allocation yet, and to whom, if known."""
    whole_contested: bool = False
    """Another plugin serves nvidia.com/gpu, so nearfit gives out no GPU whole."""

    def of(self, source: Source) -> Allocations:
        return self.allocations.get(source, _NONE)

    def of_pod(self, pod: PodUid) -> list[Allocation]:
        return [found[pod] for found in self.allocations.values() if pod in found]

    def all_allocations(self) -> Iterator[Allocation]:
        return chain.from_iterable(found.values() for found in self.allocations.values())

    def with_source(self, source: Source, allocations: Allocations) -> "NodeState":
        """These allocations take the place of all that the source has."""
        return replace(self, allocations=self._replacing(source, allocations))

    def _replacing(self, source: Source, allocations: Allocations) -> dict[Source, Allocations]:
        return {
            key: found for key, found in sorted({**self.allocations, source: allocations}.items()) if found
        }

    def with_allocation(self, allocation: Allocation) -> "NodeState":
        source, pod = allocation.source, allocation.pod
        allocations = self._replacing(source, {**self.of(source), pod: allocation})
        if source != SLICES:
            return replace(self, allocations=allocations)
        waiting = {other: reason for other, reason in self.waiting.items() if other != pod}
        return replace(self, allocations=allocations, waiting=waiting, unaccounted=self.unaccounted - {pod})

    def with_waiter(self, pod: PodUid, reason: str) -> "NodeState":
        return (
            self if self.waiting.get(pod) == reason else replace(self, waiting={**self.waiting, pod: reason})
        )

    def without(self, pods: Collection[PodUid], source: Source | None = None) -> "NodeState":
        """Without what these pods have from one source, or from all of them."""
        state = self
        for key, found in self.allocations.items():
            if source in (None, key) and not found.keys().isdisjoint(pods):
                state = state.with_source(key, {pod: kept for pod, kept in found.items() if pod not in pods})
        if source in (None, SLICES) and any(pod in self.waiting or pod in self.unaccounted for pod in pods):
            waiting = {pod: reason for pod, reason in self.waiting.items() if pod not in pods}
            state = replace(state, waiting=waiting, unaccounted=self.unaccounted.difference(pods))
        return state

    @cached_property
    def sliced(self) -> Mapping[GpuUuid, Load]:
        loads: dict[GpuUuid, list[Load]] = {}
        for allocation in self.all_allocations():
            for uuid, load in allocation.loads.items():
                loads.setdefault(uuid, []).append(load)
        return {uuid: Load.total(each) for uuid, each in loads.items()}

    @cached_property
    def held_whole(self) -> frozenset[GpuUuid]:
        return frozenset(uuid for allocation in self.all_allocations() for uuid in allocation.whole_gpus)

    def whole_holders(self, uuid: GpuUuid) -> set[PodUid]:
        """The pods that have this GPU as `nvidia.com/gpu`."""
        return {pod for pod, found in self.of(WHOLE_GPUS).items() if uuid in found.whole_gpus}

    def pool(self, gpu: Gpu) -> Pool:
        """The pool that reports show, which is never `auto`."""
        if gpu.pool is not Pool.AUTO:
            return gpu.pool
        return Pool.WHOLE if gpu.uuid in self.held_whole else Pool.SLICES

    def is_idle(self, uuid: GpuUuid) -> bool:
        return not (uuid in self.sliced or uuid in self.held_whole or uuid in self.promised)

    def idle_gpus(self) -> list[GpuUuid]:
        """The GPUs that can be given whole now."""
        gpus = self.machine.gpus
        return [g.uuid for g in gpus if g.can_be_whole and not g.unavailable and self.is_idle(g.uuid)]

    @property
    def all_waiting(self) -> Mapping[PodUid, str]:
        return {**self.held_back, **self.waiting} if self.held_back else self.waiting

    def load(self, uuid: GpuUuid) -> Load:
        """What placement counts as taken."""
        load = self.allocated(uuid)
        if uuid in self.promised:
            load = load.plus(Load.of_slice(self._size(uuid), WHOLE_PERCENT))
        return load.plus(Load(self.unallocated_use[uuid])) if uuid in self.unallocated_use else load

    def allocated(self, uuid: GpuUuid) -> Load:
        load = self.sliced.get(uuid, IDLE)
        return load.plus(Load.of_slice(self._size(uuid), WHOLE_PERCENT)) if uuid in self.held_whole else load

    def _size(self, uuid: GpuUuid) -> int:
        return self.machine.gpu[uuid].allocatable if uuid in self.machine.gpu else 0

    @cached_property
    def numa_pins(self) -> Mapping[PodUid, Mapping[NumaId, int]]:
        """Each pod's host memory. A pod that asked through two APIs is charged the larger amount, once."""
        pins: dict[PodUid, Mapping[NumaId, int]] = {}
        for found in self.allocations.values():
            own = {pod: allocation.numa for pod, allocation in found.items() if allocation.numa}
            for pod in own.keys() & pins.keys():
                first, second = pins[pod], own[pod]
                own[pod] = {
                    node: max(first.get(node, 0), second.get(node, 0)) for node in {**second, **first}
                }
            pins |= own
        return pins

    def by_node(self, pins: Iterable[Mapping[NumaId, int]]) -> dict[NumaId, int]:
        totals = dict.fromkeys(self.machine.node, 0)
        for pin in pins:
            for node, size in pin.items():
                totals[node] = totals.get(node, 0) + size
        return totals

    @cached_property
    def numa_assigned(self) -> Mapping[NumaId, int]:
        return self.by_node(self.numa_pins.values())

    @cached_property
    def numa_free(self) -> Mapping[NumaId, int]:
        free = {node.id: max(0, node.allocatable - self.numa_assigned[node.id]) for node in self.machine.numa}
        exclusive = {node for found in self.of(QRM).values() if found.exclusive_numa for node in found.numa}
        return {node: 0 if node in exclusive else size for node, size in free.items()}

    def container_gpus(self) -> Iterator[ContainerGpu]:
        every = chain.from_iterable([allocation.container_gpus for allocation in self.all_allocations()])
        if not self.held_whole:
            return every
        return (held._replace(memory=self._size(held.gpu)) if held.whole else held for held in every)

    def overcommitments(self) -> Iterator[str]:
        """Warnings about places that hold more than they now have, as when memory shrinks over a reboot."""
        places = [
            (f"GPU {gpu.index}", self.allocated(gpu.uuid).memory, gpu.allocatable)
            for gpu in self.machine.gpus
        ]
        for id_, assigned in self.numa_assigned.items():
            node = self.machine.node.get(id_)
            places.append((f"NUMA node {id_}", assigned, node.allocatable if node else 0))
        for place, assigned, allocatable in places:
            if assigned > allocatable:
                yield (
                    f"{place} has {in_gib(assigned)} GiB allocated but now offers {in_gib(allocatable)}. "
                    "Existing allocations are kept, and it takes no new one until enough pods end."
                )
