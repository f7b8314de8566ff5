"""A frame as series. An unknown value has none, and device series carry no pod labels."""

import time
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter

from nearfit.exporter.allocations import ContainerRef
from nearfit.exporter.families import CONTAINER, GPU_READINGS, HELP, NUMA
from nearfit.exporter.snapshot import GpuSnapshot, Snapshot
from nearfit.runtime.exposition import Sample, column, escape, family, labels

_Family = tuple[str, Iterable[Sample]]


def render(snapshot: Snapshot) -> list[str]:
    gpus = [(labels(gpu=found.gpu.index, uuid=found.gpu.uuid), found) for found in snapshot.gpus]
    families = [*_devices(snapshot, gpus), *_health(snapshot, gpus), *_memory(snapshot)]
    pieces = []
    for name, samples in families:
        pieces += family(f"nearfit_{name}", HELP[name], samples)
    for name, keys, values in _containers(gpus):
        pieces += column(f"nearfit_{name}", HELP[name], keys, values)
    return pieces


def _escaped(ref: ContainerRef) -> ContainerRef:
    """Kubernetes' names never need it, so one look at them all is usually enough."""
    joined = "".join(ref)
    return ref if escape(joined) == joined else ContainerRef(*map(escape, ref))


def _pod(ref: ContainerRef) -> str:
    namespace, pod, uid, _ = _escaped(ref)
    return f'namespace="{namespace}",pod="{pod}",pod_uid="{uid}"'


def _devices(snapshot: Snapshot, gpus: list[tuple[str, GpuSnapshot]]) -> Iterator[_Family]:
    def info(found: GpuSnapshot) -> str:
        gpu = found.gpu
        return labels(
            model=gpu.name,
            driver=snapshot.driver,
            pci_bus_id=found.bus_id,
            numa="" if gpu.numa is None else gpu.numa,
            mig=str(found.mig).lower(),
            pool="" if snapshot.waiting is None else gpu.pool,
        )

    yield "gpu_info", [(f"{key},{info(found)}", 1) for key, found in gpus]
    yield "gpu_memory_total_bytes", [(key, found.gpu.memory) for key, found in gpus]
    sized = [(key, found.gpu) for key, found in gpus if found.gpu.memory is not None or found.gpu.allocatable]
    yield "gpu_memory_allocatable_bytes", [(key, gpu.allocatable) for key, gpu in sized]
    yield "gpu_memory_assigned_bytes", [(key, found.memory_assigned) for key, found in gpus]
    yield "gpu_compute_assigned_ratio", [(key, found.compute_assigned) for key, found in gpus]
    for name in GPU_READINGS:
        yield f"gpu_{name}", [(key, found.values.get(name)) for key, found in gpus]
    xids = [(f'{key},xid="{code}"', count) for key, found in gpus for code, count in found.xids.items()]
    yield "gpu_xid_errors_total", xids


def _health(snapshot: Snapshot, gpus: list[tuple[str, GpuSnapshot]]) -> Iterator[_Family]:
    now = time.monotonic()
    nameless = [(labels(gpu=index, uuid=""), 0) for index in snapshot.unreadable]
    yield "gpu_healthy", [*((key, not found.gpu.fault) for key, found in gpus), *nameless]
    yield "gpus_missing", [("", snapshot.missing)]
    if snapshot.waiting is not None:
        yield "gpu_available", [(key, not found.gpu.unavailable) for key, found in gpus]
    yield "gpu_sample_age_seconds", [(key, now - f.taken) for key, f in gpus if f.taken is not None]
    yield "gpu_samples_total", [(key, found.samples) for key, found in gpus]
    failing = (f"{key},{labels(query=q, reason=why)}" for key, f in gpus for q, why in f.failures.items())
    yield "gpu_query_failing", [(key, 1) for key in failing]
    yield "gpu_processes_reliable", [(key, found.processes_reliable) for key, found in gpus]
    yield (
        "gpu_processes_unresolved",
        [(key, len(f.unresolved)) for key, f in gpus if f.unresolved is not None],
    )
    yield "source_up", [(labels(source=source), up) for source, up in snapshot.sources.items()]
    yield "node_warnings", [("", len(snapshot.warnings))]
    yield "pods_waiting", [("", snapshot.waiting)]


def _containers(
    gpus: list[tuple[str, GpuSnapshot]],
) -> Iterator[tuple[str, list[str], Sequence[float | None]]]:
    """These are most of a scrape, so they come in columns that share one list of labels."""
    containers = [container for _, found in gpus for container in found.containers]
    keys = [
        f'{_pod(r.ref)},container="{escape(r.ref.container)}",{key}' for key, f in gpus for r in f.containers
    ]
    for name, (field, _) in CONTAINER.items():
        yield f"container_gpu_{name}", keys, list(map(attrgetter(field), containers))
    limited = [
        (key, container.limits) for key, container in zip(keys, containers, strict=True) if container.limits
    ]
    infos = [f'{key},memory="{limits.memory!s}",compute="{limits.compute!s}"' for key, limits in limited]
    yield "container_gpu_limit_info", infos, [1] * len(infos)


def _memory(snapshot: Snapshot) -> Iterator[_Family]:
    for name in NUMA:
        yield (
            f"numa_memory_{name}_bytes",
            [(labels(numa=node.id), getattr(node, name)) for node in snapshot.numa],
        )
    pods = [(_pod(pod.ref), pod) for pod in snapshot.pods]
    for name in ("assigned", "used"):
        sizes = [(f'{key},numa="{n}"', size) for key, pod in pods for n, size in getattr(pod, name).items()]
        yield f"pod_numa_memory_{name}_bytes", sizes
    yield (
        "container_qrm_memory_bytes",
        [
            (
                f"{key},{labels(container=q.container, qos_level=q.level, numa_nodes=q.nodes)}",
                q.quantity,
            )
            for key, pod in pods
            for q in pod.qrm
        ],
    )
    known = ((key, labels(**pod.labels)) for key, pod in pods if pod.labels is not None)
    yield "pod_info", [(f"{key},{more}" if more else key, 1) for key, more in known]
