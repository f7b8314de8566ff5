"""The series. An unknown value has none, and device series carry no pod labels."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.core import GaugeMetricFamily

from nearfit.core.books import Books, Holding
from nearfit.core.machine import Gpu
from nearfit.core.units import WHOLE_PERCENT, PodUid
from nearfit.exporter.usage import GpuUse, Usage
from nearfit.host.cgroup_names import Owner
from nearfit.host.gpus import GpuSource, Process
from nearfit.host.pod_logs import Names, PodName, read_names

_GPU = ("gpu", "uuid")
_POD = ("namespace", "pod", "pod_uid")
_CONTAINER = (*_POD, "container", *_GPU)
_SHORT_ID = 12

FAMILIES: dict[str, tuple[Sequence[str], str]] = {
    "gpu_info": ((*_GPU, "model", "driver", "numa", "pool"), "1 for each GPU."),
    "gpu_healthy": (_GPU, "0 if the GPU is broken, else 1."),
    "gpu_available": (_GPU, "1 if the GPU may take new grants, else 0."),
    "gpu_memory_total_bytes": (_GPU, "The GPU's memory."),
    "gpu_memory_allocatable_bytes": (_GPU, "What can be granted: the total less the driver's reserve."),
    "gpu_memory_used_bytes": (_GPU, "Memory in use, as the driver reports it."),
    "gpu_memory_assigned_bytes": (_GPU, "Memory granted to pods."),
    "gpu_compute_assigned_ratio": (_GPU, "Compute granted to pods."),
    "gpu_utilization_ratio": (_GPU, "The share of time in which any kernel ran."),
    "gpu_sample_age_seconds": (_GPU, "Time since the driver last answered for this GPU."),
    "gpu_processes_reliable": (_GPU, "0 if a process list failed or held an impossible entry, else 1."),
    "gpu_processes_unresolved": (_GPU, "Processes on the GPU that procfs does not have."),
    "container_gpu_memory_used_bytes": (_CONTAINER, "GPU memory that the container's processes use."),
    "container_gpu_memory_limit_bytes": (_CONTAINER, "GPU memory booked for the container; not enforced."),
    "container_gpu_utilization_ratio": (_CONTAINER, "The share of time in which its kernels ran."),
    "container_gpu_compute_assigned_ratio": (_CONTAINER, "Compute booked for the container; not enforced."),
    "numa_memory_total_bytes": (("numa",), "The NUMA node's memory."),
    "numa_memory_hugepages_bytes": (("numa",), "Memory set aside as hugepages."),
    "numa_memory_reserved_bytes": (("numa",), "Memory kept back from pods."),
    "numa_memory_allocatable_bytes": (("numa",), "What can be granted."),
    "numa_memory_assigned_bytes": (("numa",), "Memory granted to pods."),
    "numa_memory_free_bytes": (("numa",), "Allocatable memory that is not granted."),
    "pod_numa_memory_assigned_bytes": ((*_POD, "numa"), "Host memory granted to the pod on the node."),
    "pods_waiting": ((), "Pods on this node that wait for a grant."),
    "node_warnings": ((), "Problems that 'nearfit status' lists."),
}

_Sample = tuple[str, Sequence[str], float | None]


@dataclass(frozen=True)
class Collector:
    books: Callable[[], Books]
    warnings: Callable[[], Sequence[str]]
    source: GpuSource
    usage: Usage
    log_root: Path

    def collect(self) -> Iterable[GaugeMetricFamily]:
        families = {
            name: GaugeMetricFamily(f"nearfit_{name}", text, labels=labels)
            for name, (labels, text) in FAMILIES.items()
        }
        for name, labels, value in self._samples():
            if value is not None:
                families[name].add_metric(labels, value)
        return [family for family in families.values() if family.samples]

    def _samples(self) -> Iterator[_Sample]:
        books, names = self.books(), read_names(self.log_root)
        holdings = list(books.holdings())
        for gpu in books.machine.gpus:
            use = self.usage.fresh(gpu.uuid)
            yield from self._device(gpu, books, use)
            yield from _containers(gpu, [held for held in holdings if held.gpu == gpu.uuid], use, names)
        yield from _numa(books, names)
        yield "pods_waiting", (), len(books.waiting)
        yield "node_warnings", (), len(self.warnings())

    def _device(self, gpu: Gpu, books: Books, use: GpuUse | None) -> Iterator[_Sample]:
        labels, load = (str(gpu.index), gpu.uuid), books.load(gpu.uuid)
        numa = "" if gpu.numa is None else str(gpu.numa)
        sized = gpu.memory is not None or gpu.allocatable > 0
        yield "gpu_info", (*labels, gpu.name, self.source.census.driver, numa, gpu.pool), 1
        yield "gpu_healthy", labels, not gpu.fault
        yield "gpu_available", labels, not gpu.unavailable
        yield "gpu_memory_total_bytes", labels, gpu.memory
        yield "gpu_memory_allocatable_bytes", labels, gpu.allocatable if sized else None
        yield "gpu_memory_assigned_bytes", labels, load.memory if sized else None
        yield "gpu_compute_assigned_ratio", labels, _ratio(load.percent)
        yield "gpu_sample_age_seconds", labels, self.usage.age(gpu.uuid)
        if use and not use.reading.fault:
            yield "gpu_memory_used_bytes", labels, use.reading.memory_used
            yield "gpu_utilization_ratio", labels, _ratio(use.reading.busy_percent)
            yield "gpu_processes_reliable", labels, use.reading.processes_complete
            yield "gpu_processes_unresolved", labels, use.unresolved


def _ratio(percent: int | None) -> float | None:
    return None if percent is None else min(1, percent / WHOLE_PERCENT)


def _total(values: Iterable[int | None]) -> int | None:
    """Unknown if any part is."""
    parts = list(values)
    return None if None in parts else sum(filter(None, parts))


def _identify(owner: Owner, names: Names) -> tuple[PodUid, str]:
    if owner.container_id and owner.container_id in names.containers:
        return names.containers[owner.container_id]
    return (owner.pod, (owner.container_id or "")[:_SHORT_ID]) if owner.pod else (PodUid(""), "")


def _containers(gpu: Gpu, holdings: list[Holding], use: GpuUse | None, names: Names) -> Iterator[_Sample]:
    def labels(pod: PodUid, container: str) -> tuple[str, ...]:
        return (*names.pods.get(pod, PodName()), pod, container, str(gpu.index), gpu.uuid)

    for held in holdings:
        yield "container_gpu_memory_limit_bytes", labels(held.pod, held.container), held.memory or None
        yield "container_gpu_compute_assigned_ratio", labels(held.pod, held.container), _ratio(held.percent)
    if use is None or use.reading.processes is None:
        return
    # Keyed as the labels are, so that no two series can be alike.
    processes: dict[tuple[PodUid, str], list[Process]] = {}
    # With no process resolved, a container that seems idle may only be out of our sight.
    if use.by_owner or not use.unresolved:
        processes = {(held.pod, held.container): [] for held in holdings}
    for owner, owned in use.by_owner.items():
        processes.setdefault(_identify(owner, names), []).extend(owned)
    for key, owned in processes.items():
        yield "container_gpu_memory_used_bytes", labels(*key), _total(p.memory for p in owned)
        yield "container_gpu_utilization_ratio", labels(*key), _ratio(_total(p.busy_percent for p in owned))


def _numa(books: Books, names: Names) -> Iterator[_Sample]:
    for node in books.machine.numa:
        labels = (str(node.id),)
        yield "numa_memory_total_bytes", labels, node.total
        yield "numa_memory_hugepages_bytes", labels, node.hugepages
        yield "numa_memory_reserved_bytes", labels, node.reserved
        yield "numa_memory_allocatable_bytes", labels, node.allocatable
        yield "numa_memory_assigned_bytes", labels, books.numa_assigned[node.id]
        yield "numa_memory_free_bytes", labels, books.numa_free[node.id]
    for pod, grant in books.pods.items():
        for id_, size in grant.numa.items():
            yield "pod_numa_memory_assigned_bytes", (*names.pods.get(pod, PodName()), pod, str(id_)), size
