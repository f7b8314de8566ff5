"""Turns a snapshot into metric families. An unknown value has no series, and GPUs' series name no pod."""

import time
from collections.abc import Iterable, Iterator
from operator import attrgetter

from prometheus_client import Metric

from nearfit.exporter.allocations import ContainerRef
from nearfit.exporter.families import CONTAINER, GPU_READINGS, HELP, NUMA
from nearfit.exporter.snapshot import GpuSnapshot, Snapshot
from nearfit.runtime.metrics import Labels, Series, family, labels

_Gpus = list[tuple[Labels, GpuSnapshot]]


def collect(snapshot: Snapshot) -> Iterator[Metric]:
    gpus = _labelled_gpus(snapshot)
    yield from _devices(snapshot, gpus)
    yield from _health(snapshot, gpus)
    yield from _host_memory(snapshot)
    yield from _containers(gpus)


def collect_ages(snapshot: Snapshot) -> Iterator[Metric]:
    """The ages must keep growing if no new snapshot comes, so each scrape computes them again."""
    now = time.monotonic()
    ages = ((key, now - found.taken) for key, found in _labelled_gpus(snapshot) if found.taken is not None)
    return _family("gpu_sample_age_seconds", ages)


def _family(name: str, series: Iterable[Series]) -> Iterator[Metric]:
    return family(f"nearfit_{name}", HELP[name], series)


def _labelled_gpus(snapshot: Snapshot) -> _Gpus:
    return [(labels(gpu=found.gpu.index, uuid=found.gpu.uuid), found) for found in snapshot.gpus]


def _pod_labels(ref: ContainerRef) -> Labels:
    return labels(namespace=ref.namespace, pod=ref.pod, pod_uid=ref.pod_uid)


def _devices(snapshot: Snapshot, gpus: _Gpus) -> Iterator[Metric]:
    def info(found: GpuSnapshot) -> Labels:
        gpu = found.gpu
        return labels(
            model=gpu.name,
            driver=snapshot.driver,
            pci_bus_id=found.bus_id,
            numa="" if gpu.numa is None else gpu.numa,
            mig=str(found.mig).lower(),
            pool="" if snapshot.waiting is None else gpu.pool,
        )

    yield from _family("gpu_info", ((key | info(found), 1) for key, found in gpus))
    yield from _family("gpu_memory_total_bytes", ((key, found.gpu.memory) for key, found in gpus))
    sized = [(key, found.gpu) for key, found in gpus if found.gpu.memory is not None or found.gpu.allocatable]
    yield from _family("gpu_memory_allocatable_bytes", ((key, gpu.allocatable) for key, gpu in sized))
    yield from _family("gpu_memory_assigned_bytes", ((key, found.memory_assigned) for key, found in gpus))
    yield from _family("gpu_compute_assigned_ratio", ((key, found.compute_assigned) for key, found in gpus))
    for name in GPU_READINGS:
        yield from _family(f"gpu_{name}", ((key, found.values.get(name)) for key, found in gpus))
    xids = ((key | labels(xid=code), count) for key, found in gpus for code, count in found.xids.items())
    yield from _family("gpu_xid_errors_total", xids)


def _health(snapshot: Snapshot, gpus: _Gpus) -> Iterator[Metric]:
    unreadable = [(labels(gpu=index, uuid=""), 0) for index in snapshot.unreadable]
    yield from _family("gpu_healthy", [*((key, not found.gpu.fault) for key, found in gpus), *unreadable])
    yield from _family("gpus_missing", [({}, snapshot.missing)])
    if snapshot.waiting is not None:
        yield from _family("gpu_available", ((key, not found.gpu.unavailable) for key, found in gpus))
    yield from _family("gpu_samples_total", ((key, found.samples) for key, found in gpus))
    failing = (
        (key | labels(query=query, reason=reason), 1)
        for key, found in gpus
        for query, reason in found.failures.items()
    )
    yield from _family("gpu_query_failing", failing)
    yield from _family("gpu_processes_reliable", ((key, found.processes_reliable) for key, found in gpus))
    unresolved = ((key, len(found.unresolved)) for key, found in gpus if found.unresolved is not None)
    yield from _family("gpu_processes_unresolved", unresolved)
    yield from _family("source_up", ((labels(source=source), up) for source, up in snapshot.sources.items()))
    yield from _family("node_warnings", [({}, len(snapshot.warnings))])
    yield from _family("pods_waiting", [({}, snapshot.waiting)])


def _containers(gpus: _Gpus) -> Iterator[Metric]:
    """These are most of a scrape, so all of a container's series share one set of labels."""
    containers = [container for _, found in gpus for container in found.containers]
    keys = [key | labels(**each.ref._asdict()) for key, found in gpus for each in found.containers]
    for name, (field, _) in CONTAINER.items():
        yield from _family(
            f"container_gpu_{name}", zip(keys, map(attrgetter(field), containers), strict=True)
        )
    limits = (
        (key | labels(memory=container.limits.memory, compute=container.limits.compute), 1)
        for key, container in zip(keys, containers, strict=True)
        if container.limits
    )
    yield from _family("container_gpu_limit_info", limits)


def _host_memory(snapshot: Snapshot) -> Iterator[Metric]:
    for name in NUMA:
        sizes = ((labels(numa=node.id), getattr(node, name)) for node in snapshot.numa)
        yield from _family(f"numa_memory_{name}_bytes", sizes)
    pods = [(_pod_labels(pod.ref), pod) for pod in snapshot.pods]
    for name in ("assigned", "used"):
        sizes = ((key | labels(numa=n), size) for key, pod in pods for n, size in getattr(pod, name).items())
        yield from _family(f"pod_numa_memory_{name}_bytes", sizes)
    quantities = (
        (
            key | labels(container=entry.container, qos_level=entry.level, numa_nodes=entry.nodes),
            entry.quantity,
        )
        for key, pod in pods
        for entry in pod.qrm
    )
    yield from _family("container_qrm_memory_bytes", quantities)
    infos = ((key | labels(**pod.labels), 1) for key, pod in pods if pod.labels is not None)
    yield from _family("pod_info", infos)
