"""The resources of a Ray pod. The amounts come from its spec, and its share of a GPU from its node."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from nearfit.model import names
from nearfit.model.allocation import SLICES, gpu_share
from nearfit.model.machine import Pool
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

    @property
    def requests_gpus(self) -> bool:
        return bool(self.gpu_gib or self.whole)


class GpuNode(NamedTuple):
    name: str
    gpu_gib: float
    """The mean size of the node's sliced GPUs, or 0 if it is unknown."""
    whole_gib: float
    shares: Mapping[PodUid, float] | None
    """How many GPUs each pod's slices add up to. None if the node has no nearfit.io/books annotation."""


class Resources(NamedTuple):
    gpus: float = 0
    gpu_memory: float = 0
    numa_memory: float = 0


def held_by(pod: RayPod, node: GpuNode | None) -> Resources | None:
    """Returns None while the pod waits for a node, or for an allocation on its node."""
    shares = node.shares if node else None
    is_unallocated = shares is not None and (pod.gpu_gib or pod.numa_gib) and pod.uid not in shares
    if not pod.node or (is_unallocated and not pod.running):
        return None
    asked = gpu_share(pod.gpu_gib, pod.percent, node.gpu_gib if node else 0)
    whole_gib = pod.whole * node.whole_gib if node else 0
    return Resources(
        (shares or {}).get(pod.uid, asked) + pod.whole, (pod.gpu_gib + whole_gib) * GIB, pod.numa_gib * GIB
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
        *map(pod.total, (names.GPU_MEMORY, names.GPU_PERCENT, names.WHOLE_GPU, names.NUMA_MEMORY)),
    )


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
    node, found = api_objects.read_node(raw), msgspec.json.decode(raw, type=api_objects.ApiNode)
    gib, percent = (
        api_objects.amount(found.status.allocatable.get(n, 0)) for n in (names.GPU_MEMORY, names.GPU_PERCENT)
    )
    sliced = (
        gib * WHOLE_PERCENT / percent
        if percent
        else api_objects.amount(node.labels.get(names.MEMORY_LABEL, 0))
    )
    if node.state is None:
        # NVIDIA's GPU Feature Discovery writes this label in MiB.
        return GpuNode(
            node.name, sliced, api_objects.amount(node.labels.get("nvidia.com/gpu.memory", 0)) / 1024, None
        )
    sizes = {gpu.uuid: gpu.allocatable for gpu in node.state.machine.gpus if gpu.allocatable}
    whole = [gpu.allocatable / GIB for gpu in node.state.machine.gpus if gpu.pool is Pool.WHOLE]
    shares = {
        uid: sum(
            gpu_share(load.memory, load.percent, sizes[gpu])
            for gpu, load in allocation.loads.items()
            if gpu in sizes
        )
        for uid, allocation in node.state.of(SLICES).items()
    }
    return GpuNode(node.name, sliced, sum(whole) / max(1, len(whole)), shares)
