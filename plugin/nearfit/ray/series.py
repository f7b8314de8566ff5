"""A scrape: KubeRay's nine metrics, and ours."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from nearfit.kube.informer import Informer
from nearfit.ray.objects import CLUSTER, JOB, KINDS, SERVICE
from nearfit.ray.records import Record
from nearfit.ray.tracker import UsageTracker
from nearfit.runtime.exposition import Sample, column, family, labels

HELP = {
    "kuberay_cluster_info": "1 for each RayCluster, with the kind that made it.",
    "kuberay_cluster_condition_provisioned": "1, with whether all its pods have been ready.",
    "kuberay_cluster_provisioned_duration_seconds": "From its creation until they were.",
    "kuberay_job_info": "1 for each RayJob.",
    "kuberay_job_deployment_status": "1, with its deployment status.",
    "kuberay_job_execution_duration_seconds": "From an attempt's start to its end.",
    "kuberay_service_info": "1 for each RayService.",
    "kuberay_service_condition_ready": "1, with whether it has an endpoint.",
    "kuberay_service_condition_upgrade_in_progress": "1, with whether it is being upgraded.",
    "nearfit_ray_info": "1 for each object, with its UID.",
    "nearfit_ray_job_result": "1 for a job that has ended, with how and why.",
    "nearfit_ray_gpu_assigned": "The GPUs that it holds; a slice is its part of one.",
    "nearfit_ray_gpu_memory_assigned_bytes": "The GPU memory that it holds.",
    "nearfit_ray_numa_memory_assigned_bytes": "The NUMA memory that it holds.",
    "nearfit_ray_pods_waiting": "Its pods that ask for GPUs and do not have them yet.",
    "nearfit_ray_gpu_assigned_seconds_total": "The GPUs that it held, times the time.",
    "nearfit_ray_gpu_wait_seconds_total": "The time in which at least one of its pods waited for GPUs.",
    "nearfit_ray_pod_share_ratio": "The part of a pod that it is charged for.",
    "nearfit_ray_namespace_gpu_assigned_seconds_total": "GPU-seconds that the namespace's Ray pods held.",
    "nearfit_ray_namespace_gpu_wait_seconds_total": "The sum of its clusters' waits.",
    "nearfit_ray_namespace_jobs_total": "Jobs that were seen to end there.",
    "nearfit_ray_state_age_seconds": "0 while a kind is followed; else how old what we know of it is.",
    "nearfit_ray_crd_installed": "1 if the API server has the kind.",
    "nearfit_ray_unreadable_objects": "Objects whose status is not a map.",
}


def _family(name: str, samples: Iterable[Sample]) -> list[str]:
    return family(name, HELP[name], samples)


def of_kuberay(tracker: UsageTracker) -> Iterator[str]:
    by_kind: dict[str, list[tuple[str, Record]]] = {kind: [] for kind in KINDS}
    for name, record in tracker.records.items():
        by_kind[name.kind].append(
            (labels(name=name.name, namespace=name.namespace, uid=record.object.uid), record)
        )
    clusters, jobs, services = by_kind[CLUSTER], by_kind[JOB], by_kind[SERVICE]

    origins = ((key, record.object.origin_kind) for key, record in clusters)
    yield from _family(
        "kuberay_cluster_info", ((f"{key},{labels(owner_kind=k or 'None')}", 1) for key, k in origins)
    )
    yield from _family("kuberay_cluster_condition_provisioned", _condition(clusters, "RayClusterProvisioned"))
    yield from _family(
        "kuberay_cluster_provisioned_duration_seconds", ((key, r.provisioned_in) for key, r in clusters)
    )

    yield from _family("kuberay_job_info", ((key, 1) for key, _ in jobs))
    states = ((key, record.object.status.deployment) for key, record in jobs if record.object.status)
    known = ((f"{key},{labels(deployment_status=state)}", 1) for key, state in states if state is not None)
    yield from _family("kuberay_job_deployment_status", known)
    attempts = (
        (f"{key},{labels(job_deployment_status=state, retry_count=count)}", took)
        for key, record in jobs
        for (state, count), took in record.attempts.items()
    )
    yield from _family("kuberay_job_execution_duration_seconds", attempts)

    yield from _family("kuberay_service_info", ((key, 1) for key, _ in services))
    yield from _family("kuberay_service_condition_ready", _condition(services, "Ready"))
    yield from _family(
        "kuberay_service_condition_upgrade_in_progress", _condition(services, "UpgradeInProgress")
    )


def _condition(objects: Sequence[tuple[str, Record]], kind: str) -> Iterator[Sample]:
    for key, record in objects:
        if status := record.object.status:
            holds = kind in status.conditions and status.conditions[kind].holds
            yield f'{key},condition="{"true" if holds else "false"}"', 1


def of_objects(tracker: UsageTracker) -> Iterator[str]:
    keys = {name: labels(**name._asdict()) for name in tracker.records}
    with_uid = {
        name: f"{keys[name]},{labels(uid=record.object.uid)}" for name, record in tracker.records.items()
    }
    records, listed = tracker.records.values(), list(keys.values())
    yield from _family("nearfit_ray_info", ((key, 1) for key in with_uid.values()))
    results = ((keys[record.object.name], record.result) for record in records)
    yield from _family(
        "nearfit_ray_job_result",
        ((f"{key},{labels(status=r[0], reason=r[1])}", 1) for key, r in results if r),
    )
    columns: dict[str, list[float | None]] = {
        "gpu_assigned": [record.resources.gpus for record in records],
        "gpu_memory_assigned_bytes": [record.resources.gpu_memory for record in records],
        "numa_memory_assigned_bytes": [record.resources.numa_memory for record in records],
        "pods_waiting": [record.pods_waiting for record in records],
        "gpu_assigned_seconds_total": [
            record.gpu_seconds if record.is_counted else None for record in records
        ],
        "gpu_wait_seconds_total": [record.wait_seconds if record.is_counted else None for record in records],
    }
    for name, values in columns.items():
        yield from column(f"nearfit_ray_{name}", HELP[f"nearfit_ray_{name}"], listed, values)
    shares = (
        (f"{with_uid[charge.record.object.name]},{labels(pod=tracked.pod.name, pod_uid=uid)}", charge.share)
        for uid, tracked in tracker.pods.items()
        for charge in tracked.charges
        if charge.share and tracker.records.get(charge.record.object.name) is charge.record
    )
    yield from _family("nearfit_ray_pod_share_ratio", shares)
    yield from _family(
        "nearfit_ray_unreadable_objects", [("", sum(not record.object.status for record in records))]
    )


def of_namespaces(tracker: UsageTracker) -> Iterator[str]:
    name, each = (
        "nearfit_ray_namespace_{}_total".format,
        [(labels(namespace=n), t) for n, t in tracker.totals.items()],
    )
    yield from _family(name("gpu_assigned_seconds"), ((key, totals.gpu_seconds) for key, totals in each))
    yield from _family(name("gpu_wait_seconds"), ((key, totals.wait_seconds) for key, totals in each))
    results = (
        (f"{key},{labels(status=status, reason=reason)}", count)
        for key, totals in each
        for (status, reason), count in totals.results.items()
    )
    yield from _family(name("jobs"), results)


def of_informers(by_kind: Mapping[str, Informer[Any, Any]]) -> Iterator[str]:
    listed = {kind: informer for kind, informer in by_kind.items() if informer.has_synced}
    yield from _family(
        "nearfit_ray_state_age_seconds", ((labels(kind=kind), f.age) for kind, f in listed.items())
    )
    crds = ((labels(kind=kind), not informer.is_absent) for kind, informer in listed.items() if kind in KINDS)
    yield from _family("nearfit_ray_crd_installed", crds)
