"""The ledger as a value: a machine and everything granted on it."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from nearfit.model.concurrency import ConcurrencyGroups, covering
from nearfit.model.machine import Machine
from nearfit.model.qrm import Entries, Entry, holder
from nearfit.model.units import WHOLE_PERCENT, GpuUuid, NumaId, PodUid, in_gib


class Load(NamedTuple):
    """What is taken of one GPU."""

    memory: int = 0
    percent: int = 0
    tenants: int = 0
    exclusive: bool = False

    @classmethod
    def of_slice(cls, memory: int, percent: int) -> "Load":
        return cls(memory, percent, 1, percent >= WHOLE_PERCENT)

    @classmethod
    def total(cls, loads: Iterable["Load"]) -> "Load":
        memory, percent, tenants, exclusive = zip(IDLE, *loads, strict=True)
        return cls(sum(memory), sum(percent), sum(tenants), any(exclusive))

    def plus(self, other: "Load") -> "Load":
        return Load(
            self.memory + other.memory,
            self.percent + other.percent,
            self.tenants + other.tenants,
            self.exclusive or other.exclusive,
        )

    def within(self, allocatable: int) -> bool:
        shared_wrongly = self.exclusive and self.tenants > 1
        return self.memory <= allocatable and self.percent <= WHOLE_PERCENT and not shared_wrongly


IDLE = Load()


def group_loads(slices: Mapping[str, Load], concurrency_groups: ConcurrencyGroups) -> Iterator[Load]:
    """What one pod's slices, keyed by container, put on one GPU in each phase."""
    for group in concurrency_groups:
        total = IDLE
        for container, load in slices.items():
            if container in group:
                total = total.plus(load)
        yield total


def peak(loads: Iterable[Load]) -> Load:
    return Load(*map(max, zip(IDLE, *loads, strict=True)))


@dataclass(frozen=True, slots=True)
class DeviceShare:
    """Amounts are for each of its GPUs."""

    container: str
    gpus: tuple[GpuUuid, ...]
    memory: int
    percent: int


@dataclass(frozen=True)
class Allocation:
    pod: PodUid
    slices: tuple[DeviceShare, ...] = ()
    numa: Mapping[NumaId, int] = field(default_factory=dict)
    concurrency_groups: ConcurrencyGroups = ()
    boot_id: str = ""
    """The last boot in which the pod was seen alive."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "slices", tuple(sorted(self.slices, key=lambda s: s.container)))
        object.__setattr__(
            self, "concurrency_groups", covering(self.concurrency_groups, (s.container for s in self.slices))
        )

    @cached_property
    def loads(self) -> Mapping[GpuUuid, Load]:
        on_gpu: dict[GpuUuid, dict[str, Load]] = {}
        for held in self.slices:
            for uuid in held.gpus:
                on_gpu.setdefault(uuid, {})[held.container] = Load.of_slice(held.memory, held.percent)
        return {uuid: peak(group_loads(slices, self.concurrency_groups)) for uuid, slices in on_gpu.items()}

    @cached_property
    def sorted_groups(self) -> list[list[str]]:
        """Kept, because each write of the checkpoint needs every pod's."""
        return list(map(sorted, self.concurrency_groups))

    @cached_property
    def holdings(self) -> tuple["Holding", ...]:
        return tuple(
            Holding(self.pod, held.container, uuid, held.memory, held.percent, whole=False)
            for held in self.slices
            for uuid in held.gpus
        )


@dataclass(frozen=True, slots=True, order=True)
class WholeGrant:
    """GPUs that the kubelet gave a container as `nvidia.com/gpu`."""

    pod: PodUid
    container: str
    gpus: tuple[GpuUuid, ...]
    boot_id: str = ""


class Holding(NamedTuple):
    """One container's part of one GPU, whichever way it was granted."""

    pod: PodUid
    container: str
    gpu: GpuUuid
    memory: int
    percent: int
    whole: bool


@dataclass(frozen=True)
class NodeState:
    machine: Machine = field(default_factory=Machine)
    pods: Mapping[PodUid, Allocation] = field(default_factory=dict)
    whole: tuple[WholeGrant, ...] = ()
    waiting: Mapping[PodUid, str] = field(default_factory=dict)
    """Why each pod waits, oldest first."""
    unaccounted: frozenset[PodUid] = frozenset()
    """Pods that may be running on a grant of which every record was lost."""
    boot_id: str = ""
    """The boot in which the machine was as described."""
    qrm: Mapping[PodUid, Entries] = field(default_factory=dict)
    imported: str = ""
    """The SHA-256 of the Katalyst state that was last imported."""
    held_back: Mapping[PodUid, str] = field(default_factory=dict)
    """Why each pod cannot start yet on the whole GPUs that the kubelet gave it. It is not stored."""
    unallocated_use: Mapping[GpuUuid, int] = field(default_factory=dict)
    """The GPU memory that is in use beyond all allocations. It is not stored."""

    def with_allocation(self, allocation: Allocation) -> "NodeState":
        return replace(
            self,
            pods={**self.pods, allocation.pod: allocation},
            waiting={pod: reason for pod, reason in self.waiting.items() if pod != allocation.pod},
            unaccounted=self.unaccounted - {allocation.pod},
        )

    def with_waiter(self, pod: PodUid, reason: str) -> "NodeState":
        return (
            self if self.waiting.get(pod) == reason else replace(self, waiting={**self.waiting, pod: reason})
        )

    def without(self, gone: Collection[PodUid]) -> "NodeState":
        """QRM's entries stay, since its caller ends them."""
        if not gone:
            return self
        return replace(
            self,
            pods={pod: allocation for pod, allocation in self.pods.items() if pod not in gone},
            waiting={pod: reason for pod, reason in self.waiting.items() if pod not in gone},
            unaccounted=self.unaccounted.difference(gone),
        )

    @cached_property
    def sliced(self) -> Mapping[GpuUuid, Load]:
        loads: dict[GpuUuid, list[Load]] = {}
        for allocation in self.pods.values():
            for uuid, load in allocation.loads.items():
                loads.setdefault(uuid, []).append(load)
        return {uuid: Load.total(each) for uuid, each in loads.items()}

    @cached_property
    def held_whole(self) -> frozenset[GpuUuid]:
        return frozenset(uuid for allocation in self.whole for uuid in allocation.gpus)

    @property
    def all_waiting(self) -> Mapping[PodUid, str]:
        return {**self.held_back, **self.waiting} if self.held_back else self.waiting

    def load(self, uuid: GpuUuid) -> Load:
        """What placement counts as taken."""
        load = self.booked(uuid)
        return load.plus(Load(self.unallocated_use[uuid])) if uuid in self.unallocated_use else load

    def booked(self, uuid: GpuUuid) -> Load:
        load = self.sliced.get(uuid, IDLE)
        return load.plus(Load.of_slice(self._size(uuid), WHOLE_PERCENT)) if uuid in self.held_whole else load

    def _size(self, uuid: GpuUuid) -> int:
        return self.machine.gpu[uuid].allocatable if uuid in self.machine.gpu else 0

    @cached_property
    def qrm_holders(self) -> Mapping[PodUid, Entry]:
        return {pod: found[1] for pod, entries in self.qrm.items() if (found := holder(entries))}

    def qrm_nodes(self, pod: PodUid) -> frozenset[NumaId]:
        return frozenset(self.qrm_holders[pod].charges if pod in self.qrm_holders else ())

    @cached_property
    def numa_pins(self) -> Mapping[PodUid, Mapping[NumaId, int]]:
        """Each pod's host memory. One that asked through both APIs is charged the larger amount, once."""
        pins = {pod: allocation.numa for pod, allocation in self.pods.items() if allocation.numa}
        for pod, entry in self.qrm_holders.items():
            pin = pins.get(pod, {})
            pins[pod] = {**pin, **{node: max(size, pin.get(node, 0)) for node, size in entry.charges.items()}}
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
        exclusive = {node for entry in self.qrm_holders.values() if entry.exclusive for node in entry.charges}
        return {node: 0 if node in exclusive else size for node, size in free.items()}

    def holdings(self) -> Iterator[Holding]:
        for allocation in self.pods.values():
            yield from allocation.holdings
        for whole in self.whole:
            for uuid in whole.gpus:
                yield Holding(whole.pod, whole.container, uuid, self._size(uuid), WHOLE_PERCENT, whole=True)

    def overbookings(self) -> Iterator[str]:
        """Places that hold more than they now have, as when memory shrinks over a reboot."""
        places = [
            (f"GPU {gpu.index}", self.booked(gpu.uuid).memory, gpu.allocatable) for gpu in self.machine.gpus
        ]
        for id_, assigned in self.numa_assigned.items():
            node = self.machine.node.get(id_)
            places.append((f"NUMA node {id_}", assigned, node.allocatable if node else 0))
        for place, assigned, allocatable in places:
            if assigned > allocatable:
                yield (
                    f"{place} has {in_gib(assigned)} GiB granted but now offers {in_gib(allocatable)}. "
                    "Its grants stand, and it takes no new one until enough pods end."
                )
