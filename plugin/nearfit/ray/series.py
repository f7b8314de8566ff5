"""Turns a usage snapshot into metric families: KubeRay's nine, and nearfit's own."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from prometheus_client import Metric

from nearfit.kube.informer import Informer
from nearfit.ray.objects import CLUSTER, JOB, KINDS, SERVICE
from nearfit.ray.records import Record
from nearfit.ray.tracker import UsageSnapshot
from nearfit.runtime.metrics import Labels, Series, family, labels

HELP = {
    "kuberay_cluster_info": "1 for each RayCluster, with the kind of object that created it.",
    "kuberay_cluster_condition_provisioned": "1 for each RayCluster, with whether it has been ready.",
    "kuberay_cluster_provisioned_duration_seconds": "Time from a RayCluster's creation until it was ready.",
    "kuberay_job_info": "1 for each RayJob.",
    "kuberay_job_deployment_status": "1 for each RayJob, with its deployment status.",
    "kuberay_job_execution_duration_seconds": "Time from the start of a RayJob's attempt to its end.",
    "kuberay_service_info": "1 for each RayService.",
    "kuberay_service_condition_ready": "1 for each RayService, with whether it has an endpoint.",
    "kuberay_service_condition_upgrade_in_progress": "1 for each RayService, with whether it is upgrading.",
    "nearfit_ray_info": "1 for each RayCluster, RayJob and RayService, with its UID.",
    "nearfit_ray_job_result": "1 for each RayJob that has ended, with its status and reason.",
    "nearfit_ray_gpu_assigned": "The GPUs allocated to the object. A slice counts as a fraction of a GPU.",
    "nearfit_ray_gpu_memory_assigned_bytes": "The GPU memory allocated to the object.",
    "nearfit_ray_numa_memory_assigned_bytes": "The NUMA memory allocated to the object.",
    "nearfit_ray_pods_waiting": "The object's pods that request GPUs and do not have them yet.",
    "nearfit_ray_gpu_assigned_seconds_total": "The GPUs allocated to the object, multiplied by the time.",
    "nearfit_ray_gpu_wait_seconds_total": "Time in which at least one of the object's pods waited for GPUs.",
    "nearfit_ray_pod_share_ratio": "The fraction of a pod that the object is charged for.",
    "nearfit_ray_namespace_gpu_assigned_seconds_total": "GPU-seconds allocated to the namespace's Ray pods.",
    "nearfit_ray_namespace_gpu_wait_seconds_total": "Total time that the namespace's clusters waited.",
    "nearfit_ray_namespace_jobs_total": "The namespace's RayJobs that the exporter saw end.",
    "nearfit_ray_state_age_seconds": "The age of the data on this kind. It is 0 while the watch works.",
    "nearfit_ray_crd_installed": "1 if this kind's CRD is installed, else 0.",
    "nearfit_ray_unreadable_objects": "The number of objects whose status is not a map.",
}


_Records = list[tuple[Labels, Record]]

_OBJECT_VALUES: dict[str, Callable[[Record], float | None]] = {
    "gpu_assigned": lambda record: record.resources.gpus,
    "gpu_memory_assigned_bytes": lambda record: record.resources.gpu_memory,
    "numa_memory_assigned_bytes": lambda record: record.resources.numa_memory,
    "pods_waiting": lambda record: record.pods_waiting,
    "gpu_assigned_seconds_total": lambda record: record.gpu_seconds if record.is_counted else None,
    "gpu_wait_seconds_total": lambda record: record.wait_seconds if record.is_counted else None,
}


def collect(snapshot: UsageSnapshot, *, with_kuberay: bool) -> Iterator[Metric]:
    if with_kuberay:
        yield from _kuberay_clusters(_of_kind(snapshot, CLUSTER))
        yield from _kuberay_jobs(_of_kind(snapshot, JOB))
        yield from _kuberay_services(_of_kind(snapshot, SERVICE))
    yield from _objects(snapshot)
    yield from _namespaces(snapshot)


def collect_informers(by_kind: Mapping[str, Informer[Any, Any]]) -> Iterator[Metric]:
    synced = {kind: informer for kind, informer in by_kind.items() if informer.has_synced}
    ages = ((labels(kind=kind), informer.age) for kind, informer in synced.items())
    yield from _family("nearfit_ray_state_age_seconds", ages)
    crds = ((labels(kind=kind), not informer.is_absent) for kind, informer in synced.items() if kind in KINDS)
    yield from _family("nearfit_ray_crd_installed", crds)


def _family(name: str, series: Iterable[Series]) -> Iterator[Metric]:
    return family(name, HELP[name], series)


def _of_kind(snapshot: UsageSnapshot, kind: str) -> _Records:
    """Returns the records of one kind, each with KubeRay's labels."""
    return [
        (labels(name=name.name, namespace=name.namespace, uid=record.object.uid), record)
        for record in snapshot.records
        if (name := record.object.name).kind == kind
    ]


def _kuberay_clusters(clusters: _Records) -> Iterator[Metric]:
    infos = ((key | labels(owner_kind=record.object.origin_kind or "None"), 1) for key, record in clusters)
    yield from _family("kuberay_cluster_info", infos)
    yield from _family("kuberay_cluster_condition_provisioned", _condition(clusters, "RayClusterProvisioned"))
    durations = ((key, record.provisioned_in) for key, record in clusters)
    yield from _family("kuberay_cluster_provisioned_duration_seconds", durations)


def _kuberay_jobs(jobs: _Records) -> Iterator[Metric]:
    yield from _family("kuberay_job_info", ((key, 1) for key, _ in jobs))
    states = ((key, record.object.status.deployment) for key, record in jobs if record.object.status)
    known = ((key | labels(deployment_status=state), 1) for key, state in states if state is not None)
    yield from _family("kuberay_job_deployment_status", known)
    attempts = (
        (key | labels(job_deployment_status=state, retry_count=count), seconds)
        for key, record in jobs
        for (state, count), seconds in record.attempts.items()
    )
    yield from _family("kuberay_job_execution_duration_seconds", attempts)


def _kuberay_services(services: _Records) -> Iterator[Metric]:
    yield from _family("kuberay_service_info", ((key, 1) for key, _ in services))
    yield from _family("kuberay_service_condition_ready", _condition(services, "Ready"))
    upgrades = _condition(services, "UpgradeInProgress")
    yield from _family("kuberay_service_condition_upgrade_in_progress", upgrades)


def _condition(records: _Records, kind: str) -> Iterator[Series]:
    for key, record in records:
        if status := record.object.status:
            holds = kind in status.conditions and status.conditions[kind].holds
            yield key | {"condition": "true" if holds else "false"}, 1


def _objects(snapshot: UsageSnapshot) -> Iterator[Metric]:
    records = [(labels(**record.object.name._asdict()), record) for record in snapshot.records]
    yield from _family("nearfit_ray_info", ((key | labels(uid=r.object.uid), 1) for key, r in records))
    results = (
        (key | labels(status=result[0], reason=result[1]), 1)
        for key, record in records
        if (result := record.result)
    )
    yield from _family("nearfit_ray_job_result", results)
    for name, value_of in _OBJECT_VALUES.items():
        yield from _family(f"nearfit_ray_{name}", ((key, value_of(record)) for key, record in records))
    shares = (
        (labels(**payer.name._asdict(), uid=payer.uid, pod=pod.name, pod_uid=pod.uid), share)
        for payer, pod, share in snapshot.pod_shares
    )
    yield from _family("nearfit_ray_pod_share_ratio", shares)
    unreadable = sum(not record.object.status for record in snapshot.records)
    yield from _family("nearfit_ray_unreadable_objects", [({}, unreadable)])


def _namespaces(snapshot: UsageSnapshot) -> Iterator[Metric]:
    namespaces = [(labels(namespace=name), totals) for name, totals in snapshot.totals.items()]
    assigned = ((key, totals.gpu_seconds) for key, totals in namespaces)
    yield from _family("nearfit_ray_namespace_gpu_assigned_seconds_total", assigned)
    waits = ((key, totals.wait_seconds) for key, totals in namespaces)
    yield from _family("nearfit_ray_namespace_gpu_wait_seconds_total", waits)
    results = (
        (key | labels(status=status, reason=reason), count)
        for key, totals in namespaces
        for (status, reason), count in totals.results.items()
    )
    yield from _family("nearfit_ray_namespace_jobs_total", results)
