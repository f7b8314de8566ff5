"""A node's books as it publishes them. docs/scheduler.md describes the format."""

from typing import Annotated, NamedTuple

import msgspec

from nearfit.model.errors import NearfitError
from nearfit.model.machine import Gpu, Machine, NumaNode, Pool
from nearfit.model.qrm import Entry, Level, Role
from nearfit.model.state import Allocation, DeviceShare, NodeState, WholeGrant
from nearfit.model.units import LARGEST_QUANTITY, GpuUuid, NumaId, PodUid

FORMAT = 1
RENEW_SECONDS, STALE_SECONDS = 120, 360
MOST_GPUS = MOST_NUMA_NODES = 64

_Bytes = Annotated[int, msgspec.Meta(ge=0, le=LARGEST_QUANTITY >> 10)]
_Small = Annotated[int, msgspec.Meta(ge=0, le=1 << 20)]


class _Gpu(msgspec.Struct, omit_defaults=True):
    uuid: GpuUuid
    index: int
    allocatable: _Bytes
    numa: NumaId | None = None
    name: str = ""
    pool: Pool = Pool.SLICES
    unavailable: str = ""
    links: list[_Small] = []


class _Numa(msgspec.Struct, omit_defaults=True):
    id: NumaId
    allocatable: _Bytes
    distances: dict[NumaId, _Small] = {}
    has_cpus: bool = True


class _Machine(msgspec.Struct, omit_defaults=True):
    gpus: Annotated[list[_Gpu], msgspec.Meta(max_length=MOST_GPUS)] = []
    numa: Annotated[list[_Numa], msgspec.Meta(max_length=MOST_NUMA_NODES)] = []
    complete: bool = True


class _Slice(msgspec.Struct, omit_defaults=True, gc=False):
    container: str
    gpus: tuple[GpuUuid, ...]
    memory: _Bytes
    percent: Annotated[int, msgspec.Meta(ge=0, le=100)] = 0


class _Pod(msgspec.Struct, omit_defaults=True):
    slices: list[_Slice] = []
    numa: dict[NumaId, _Bytes] = {}
    phases: list[list[str]] = []


class _Bound(msgspec.Struct):
    numa: dict[NumaId, _Bytes]
    exclusive: bool


class _Header(msgspec.Struct):
    version: int


class _Annotation(msgspec.Struct, omit_defaults=True):
    version: int
    time: int
    machine: msgspec.Raw
    pods: dict[PodUid, _Pod] = {}
    whole: list[tuple[PodUid, tuple[GpuUuid, ...]]] = []
    qrm: dict[PodUid, _Bound] = {}
    unaccounted: list[PodUid] = []
    unbooked: Annotated[dict[GpuUuid, _Bytes], msgspec.Meta(max_length=MOST_GPUS)] = {}


class Published(NamedTuple):
    state: NodeState
    time: int


def encode(state: NodeState, now: float) -> str:
    machine = state.machine
    gpus = [
        _Gpu(
            g.uuid,
            g.index,
            g.allocatable,
            g.numa,
            g.name,
            g.pool,
            g.unavailable,
            _links_from(machine, g.uuid),
        )
        for g in machine.gpus
    ]
    numa = [_Numa(n.id, n.allocatable, dict(n.distances), n.has_host_memory) for n in machine.numa]
    pods = {
        uid: _Pod(
            [_Slice(s.container, s.gpus, s.memory, s.percent) for s in allocation.slices],
            dict(allocation.numa),
            list(map(sorted, allocation.concurrency_groups))
            if len(allocation.concurrency_groups) > 1
            else [],
        )
        for uid, allocation in state.pods.items()
    }
    found = _Annotation(
        FORMAT,
        int(now),
        msgspec.Raw(msgspec.json.encode(_Machine(gpus, numa, machine.complete))),
        pods,
        [(held.pod, held.gpus) for held in state.whole],
        {uid: _Bound(entry.charges, entry.exclusive) for uid, entry in state.qrm_holders.items()},
        sorted(state.unaccounted),
        dict(state.unallocated_use),
    )
    return msgspec.json.encode(found).decode()


def _links_from(machine: Machine, uuid: GpuUuid) -> list[int]:
    return [machine.links[uuid].get(other, 0) for other in machine.gpu] if uuid in machine.links else []


def decode(text: str) -> Published:
    try:
        if (version := msgspec.json.decode(text, type=_Header).version) != FORMAT:
            raise NearfitError(
                f"its books have format {version}, and this release reads {FORMAT}. Upgrade the scheduler"
            )
        found = msgspec.json.decode(text, type=_Annotation)
        machine = _machine(msgspec.json.decode(found.machine, type=_Machine))
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise NearfitError(f"its books are malformed: {str(error)[:100]}") from None
    pods = {
        uid: Allocation(
            uid,
            tuple(DeviceShare(s.container, s.gpus, s.memory, s.percent) for s in pod.slices),
            pod.numa,
            tuple(map(frozenset, pod.phases)),
        )
        for uid, pod in found.pods.items()
    }
    qrm = {
        uid: {"": Entry("", "", Role.MAIN, Level.DEDICATED, True, bound.exclusive, charges=bound.numa)}
        for uid, bound in found.qrm.items()
    }
    whole = tuple(WholeGrant(uid, "", gpus) for uid, gpus in found.whole)
    state = NodeState(
        machine,
        pods,
        whole,
        unaccounted=frozenset(found.unaccounted),
        qrm=qrm,
        unallocated_use=found.unbooked,
    )
    return Published(state, min(max(found.time, 0), LARGEST_QUANTITY))


def _machine(found: _Machine) -> Machine:
    uuids = [gpu.uuid for gpu in found.gpus]
    if len(set(uuids)) < len(uuids) or len({node.id for node in found.numa}) < len(found.numa):
        raise NearfitError("its books are malformed: a GPU or a NUMA node is listed twice")
    return Machine(
        tuple(
            Gpu(g.uuid, g.index, g.allocatable, g.allocatable, g.numa, g.pool, g.name, cordoned=g.unavailable)
            for g in found.gpus
        ),
        # A node with CPUs whose memory is all reserved is still its GPUs' home.
        tuple(
            NumaNode(n.id, n.allocatable + 1, frozenset({0} if n.has_cpus else ()), 0, 1, n.distances)
            for n in found.numa
        ),
        {
            g.uuid: {u: score for u, score in zip(uuids, g.links, strict=False) if score}
            for g in found.gpus
            if g.links
        },
        found.complete,
    )
