"""The node at one moment, with every source joined. The metrics and `nearfit top` both show a snapshot.

A snapshot goes over the status socket as JSON, whose keys other releases read. Some differ from the fields'
names.
"""

from collections.abc import Iterable, Mapping

import msgspec

from nearfit.exporter.allocations import ContainerRef, GpuAllocation, GpuAllocations
from nearfit.exporter.usage import GpuUse
from nearfit.host.cgroup_names import Owner
from nearfit.host.gpus import Process
from nearfit.model.limits import InForce
from nearfit.model.machine import Gpu
from nearfit.model.pod_names import Names
from nearfit.model.units import WHOLE_PERCENT, NumaId, PodUid

_SHORT_ID = 12


class ContainerUsage(msgspec.Struct, gc=False):
    """One container's allocation and use of one GPU. None stands for an unknown value."""

    ref: ContainerRef = msgspec.field(name="who")
    unnamed_id: str | None = None
    """The container's ID. It is set only while the container's name is unknown."""
    is_allocated: bool | None = msgspec.field(default=None, name="granted")
    memory_limit: int | None = None
    compute_assigned: float | None = None
    share: float | None = None
    processes: list[Process] = []
    process_count: int | None = None
    memory_used: int | None = None
    busy: float | None = None
    encoder: float | None = None
    decoder: float | None = None
    """`busy`, `encoder` and `decoder` are means over the last seconds, here and in `processes`."""
    sampled_busy: float | None = None
    """The utilization in the latest reading. The counters add it up, since a mean would lag behind."""
    limits: InForce | None = None
    overrun: bool | None = None
    assigned_seconds: float | None = None
    busy_seconds: float | None = None
    energy: float | None = None

    @property
    def is_over(self) -> bool:
        """Whether this one reading is over the limit.

        `overrun` is the watchdog's verdict, after the grace.
        """
        return self.memory_limit is not None and (self.memory_used or 0) > self.memory_limit

    def measure(self, sampled: list[Process], averaged: Mapping[int, Process]) -> None:
        processes = [averaged.get(p.pid, p) for p in sampled]
        self.processes, self.process_count = processes, len(processes)
        if not processes:
            self.memory_used = 0
            self.busy = self.sampled_busy = self.encoder = self.decoder = 0.0
            return
        self.sampled_busy = _ratio([p.busy for p in sampled])
        self.memory_used = _total([p.memory for p in processes])
        self.busy = _ratio([p.busy for p in processes])
        self.encoder = _ratio([p.encoder for p in processes])
        self.decoder = _ratio([p.decoder for p in processes])


class GpuSnapshot(msgspec.Struct):
    gpu: Gpu
    containers: list[ContainerUsage] = msgspec.field(name="rows")
    memory_assigned: int | None
    compute_assigned: float | None
    values: dict[str, float] = {}
    """The GPU's readings. There are none unless the latest sample is current."""
    failures: dict[str, str] = {}
    taken: float | None = None
    samples: int = 0
    processes_reliable: bool | None = None
    unresolved: list[Process] | None = None
    bus_id: str = ""
    mig: bool = False
    xids: dict[int, int] = {}
    """The number of Xid events by code. The most recent code comes last."""


class NumaSnapshot(msgspec.Struct):
    """One NUMA node's memory. The last four fields are None in the standalone exporter."""

    id: NumaId
    total: int
    hugepages: int
    offers_memory: bool
    reserved: int | None = None
    allocatable: int | None = None
    assigned: int | None = None
    free: int | None = None


class QrmContainer(msgspec.Struct):
    container: str
    level: str
    nodes: str
    quantity: int


class PodUsage(msgspec.Struct):
    ref: ContainerRef = msgspec.field(name="who")
    assigned: dict[NumaId, int]
    used: dict[NumaId, int]
    labels: dict[str, str] | None
    qrm: list[QrmContainer] = []


class Snapshot(msgspec.Struct):
    gpus: list[GpuSnapshot]
    numa: list[NumaSnapshot]
    pods: list[PodUsage]
    unreadable: list[int]
    """The indexes of the GPUs that have never reported their UUID."""
    sources: dict[str, bool]
    warnings: list[str]
    driver: str
    waiting: int | None
    """The number of pods that wait for an allocation. It is None in the standalone exporter."""
    missing: int | None = None
    """How many GPUs on the PCI bus the driver does not list."""


def _total(parts: list[int | None]) -> int | None:
    """The sum is unknown if any part is unknown."""
    return None if None in parts else sum(parts)  # type: ignore[arg-type]


def _ratio(percents: list[int | None]) -> float | None:
    total = _total(percents)
    return None if total is None else min(total, WHOLE_PERCENT) / WHOLE_PERCENT


def identify(owner: Owner, names: Names) -> tuple[ContainerRef, str | None]:
    """Returns a process's labels, and its container's ID if the container's name is unknown."""
    id_ = owner.container_id
    if found := names.container(id_, owner.pod):
        return ContainerRef.of(*found, names), None
    return (
        (ContainerRef.of(owner.pod, (id_ or "")[:_SHORT_ID], names), id_)
        if owner.pod
        else (ContainerRef(), None)
    )


def join(gpu: Gpu, allocations: GpuAllocations, use: GpuUse | None, names: Names) -> list[ContainerUsage]:
    """Joins one GPU's allocations and processes. The result is keyed by labels, so no series is repeated."""
    allocated: Mapping[ContainerRef, GpuAllocation] = allocations.on_gpu.get(gpu.uuid, {})
    containers = {
        ref: ContainerUsage(ref, None, True, b.memory, b.compute, b.share) for ref, b in allocated.items()
    }
    if use is None or use.reading.processes is None:
        return list(containers.values())
    processes: dict[ContainerRef, list[Process]] = {}
    for owner, owned in use.by_owner.items():
        ref, unnamed_id = identify(owner, names)
        processes[ref] = [*processes[ref], *owned] if ref in processes else owned
        if ref not in containers:
            containers[ref] = ContainerUsage(ref, unnamed_id)
    # An unnamed container may be any container of its pod, or of a pod whose UID is unknown.
    nameless = {container.ref.pod_uid for container in containers.values() if container.unnamed_id}
    allocated_pods = _pods((*allocated, *allocations.unmapped)) if nameless else set()
    for ref, container in containers.items():
        mistakable = ref.pod_uid in nameless or (nameless and not ref.pod_uid)
        if ref in processes or (use.reading.processes_reliable and not mistakable):
            container.measure(processes.get(ref, []), use.averaged)
        if gpu.memory and (container.memory_used or 0) > gpu.memory:
            container.memory_used = None
        if not container.is_allocated:
            maybe = gpu.uuid in allocations.unknown_gpus or ref in allocations.unmapped
            maybe |= container.unnamed_id is not None and ref.pod_uid in allocated_pods
            container.is_allocated = None if maybe and ref.pod_uid else False
    return list(containers.values())


def _pods(containers: Iterable[ContainerRef]) -> set[PodUid]:
    return {PodUid(ref.pod_uid) for ref in containers}
