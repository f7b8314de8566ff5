"""The resources of a Ray pod. The amounts come from its spec, and its share of a GPU from its node."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec

from nearfit.model import names
from nearfit.model.allocation import SLICES, gpu_share
from nearfit.model.units import GIB, WHOLE_PERCENT, PodUid
from nearfit.ray.objects import CLUSTER, CLUSTER_LABEL, Metadata, OwnerRef, seconds
from nearfit.scheduler import api_objects
from nearfit.scheduler.framework.pods import Pod

_USUAL_START_SECONDS = 10


class RayPod(NamedTuple):
    uid: PodUid
    namespace: str
    name: str
    parent: OwnerRef | None
    """The pod's RayCluster, or the RayJob of a submitter pod."""
    node: str
    created: float
    bound: float | None
    first_ran: float | None
    """When a container with a request first started, if that is known and was well after the binding."""
    running: bool
    gpu_gib: int
    percent: int
    whole: int
    numa_gib: int
    percent_alone: int = 0
    """The part of `percent` that is in containers that name no GiB."""

    @property
    def requests_slices(self) -> bool:
        return bool(self.gpu_gib or self.percent)

    @property
    def requests_gpus(self) -> bool:
        return self.requests_slices or bool(self.whole)


class GpuNode(NamedTuple):
    name: str
    gpu_gib: float
    """The mean size of the node's sliced GPUs, or 0 if it is unknown."""
    whole_gib: float
    shares: Mapping[PodUid, float] | None
    """How many GPUs each pod's slices add up to. None if the node has no nearfit.io/books annotation."""
    sliced_gib: Mapping[PodUid, float] = {}
    """The GiB of each pod's slices."""


class Resources(NamedTuple):
    gpus: float = 0
    gpu_memory: float = 0
    numa_memory: float = 0


def held_by(pod: RayPod, node: GpuNode | None) -> Resources | None:
    """Returns None while the pod waits for a node, or for an allocation on its node."""
    shares = node.shares if node else None
    is_unallocated = shares is not None and (pod.requests_slices or pod.numa_gib) and pod.uid not in shares
    if not pod.node or (is_unallocated and not pod.running):
        return None
    asked = gpu_share(pod.gpu_gib, pod.percent, node.gpu_gib if node else 0)
    whole_gib, gib = pod.whole * node.whole_gib if node else 0, float(pod.gpu_gib)
    if node and pod.percent_alone:
        gib = node.sliced_gib.get(pod.uid, gib + node.gpu_gib * pod.percent_alone // WHOLE_PERCENT)
    return Resources(
        (shares or {}).get(pod.uid, asked) + pod.whole, (gib + whole_gib) * GIB, pod.numa_gib * GIB
    )


class _Condition(msgspec.Struct, rename="camel"):
    type: str
    status: str = ""
    last_transition_time: str | None = None


class _Run(msgspec.Struct, rename="camel"):
    started_at: str | None = None


class _Container(msgspec.Struct, rename="camel"):
    name: str
    restart_count: int = 0
    state: dict[str, _Run] = {}


class _Status(msgspec.Struct, rename="camel"):
    init_container_statuses: list[_Container] = []
    container_statuses: list[_Container] = []
    conditions: list[_Condition] = []


class _Pod(msgspec.Struct):
    metadata: Metadata
    status: _Status = msgspec.field(default_factory=_Status)


def read_pod(raw: msgspec.Raw) -> RayPod:
    pod, found = api_objects.read_pod(raw), msgspec.json.decode(raw, type=_Pod)
    metadata = found.metadata
    return RayPod(
        pod.uid,
        pod.namespace,
        pod.name,
        metadata.owner_ref(CLUSTER, metadata.labels.get(CLUSTER_LABEL)) or metadata.origin,
        pod.node,
        pod.created,
        _bound(pod, found.status),
        _first_ran(pod, found.status),
        pod.running,
        pod.total(names.GPU_MEMORY),
        pod.total(names.GPU_PERCENT),
        pod.whole_gpus,
        pod.total(names.NUMA_MEMORY),
        _percent_alone(pod),
    )


def _percent_alone(pod: Pod) -> int:
    alone = {container: limits for container, limits in pod.limits.items() if names.GPU_MEMORY not in limits}
    return replace(pod, limits=alone).total(names.GPU_PERCENT) if pod.has_percent_alone else 0


def _bound(pod: Pod, status: _Status) -> float | None:
    stamps = (
        c.last_transition_time for c in status.conditions if (c.type, c.status) == ("PodScheduled", "True")
    )
    return (seconds(next(stamps, None)) or pod.started or pod.created) if pod.node else None


def _first_ran(pod: Pod, status: _Status) -> float | None:
    asking = [
        c for c in (*status.init_container_statuses, *status.container_statuses) if c.name in pod.limits
    ]
    starts = filter(None, (seconds(run.started_at) for c in asking for run in c.state.values()))
    first = None if any(c.restart_count for c in asking) else min(starts, default=None)
    return first if first and first - (_bound(pod, status) or 0) > _USUAL_START_SECONDS else None


def read_node(raw: msgspec.Raw) -> GpuNode:
    node = api_objects.read_node(raw)
    if node.state is None:
        # NVIDIA's GPU Feature Discovery writes this label in MiB.
        whole = api_objects.amount(node.labels.get("nvidia.com/gpu.memory", 0)) / 1024
        return GpuNode(node.name, _unpublished_gib(raw, node.labels), whole, None)
    gpus, slices = node.state.machine.gpus, node.state.of(SLICES)
    sizes = {gpu.uuid: gpu.allocatable for gpu in gpus if gpu.allocatable}
    shares = {
        uid: sum(
            gpu_share(load.memory, load.percent, sizes[gpu])
            for gpu, load in allocation.loads.items()
            if gpu in sizes
        )
        for uid, allocation in slices.items()
    }
    return GpuNode(
        node.name,
        _mean([gpu.allocatable // GIB for gpu in gpus if gpu.can_be_sliced]),
        _mean([gpu.allocatable / GIB for gpu in gpus if gpu.can_be_whole]),
        shares,
        {uid: sum(load.memory for load in found.loads.values()) / GIB for uid, found in slices.items()},
    )


def _mean(sizes: Sequence[float]) -> float:
    return sum(sizes) / max(1, len(sizes))


def _unpublished_gib(raw: msgspec.Raw, labels: Mapping[str, str]) -> float:
    """The label has the largest GPU. The status gives the mean, but less what percents alone have taken."""
    largest = api_objects.amount(labels.get(names.MEMORY_LABEL, 0))
    allocatable = msgspec.json.decode(raw, type=api_objects.ApiNode).status.allocatable
    gib, percent = (api_objects.amount(allocatable.get(n, 0)) for n in (names.GPU_MEMORY, names.GPU_PERCENT))
    is_uniform = largest and labels.get(names.MODEL_LABEL) != "mixed"
    return largest if is_uniform or not percent else gib * WHOLE_PERCENT / percent
