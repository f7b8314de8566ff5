"""The node's state as the annotation nearfit.io/books has it. docs/scheduler.md describes the format."""

from collections.abc import Iterator
from typing import Annotated, NamedTuple

import msgspec

from nearfit.formats.owners import owner_key, parse_owner
from nearfit.model.allocation import QRM, WHOLE_GPUS, Allocation, DeviceShare, Owner
from nearfit.model.errors import NearfitError
from nearfit.model.machine import Gpu, Machine, NumaNode, Pool
from nearfit.model.names import BOOKS
from nearfit.model.state import NodeState, by_source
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
    auto: bool = False
    """Its pool is written as `slices`, which is all that an older scheduler can use it for."""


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
    pods: dict[str, _Pod] = {}
    whole: list[tuple[str, tuple[GpuUuid, ...]]] = []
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
            Pool.SLICES if g.pool is Pool.AUTO else g.pool,
            g.unavailable,
            _links_from(machine, g.uuid),
            g.pool is Pool.AUTO and not state.whole_contested,
        )
        for g in machine.gpus
    ]
    numa = [_Numa(n.id, n.allocatable, dict(n.distances), n.has_host_memory) for n in machine.numa]
    pods, whole, bound = {}, [], {}
    for allocation in state.all_allocations():
        key, groups = owner_key(allocation.source, allocation.pod), allocation.sorted_groups
        slices = [_Slice(s.container, s.gpus, s.memory, s.percent) for s in allocation.devices if not s.whole]
        whole += [(key, share.gpus) for share in allocation.devices if share.whole]
        if allocation.source == QRM and allocation.numa:
            bound[allocation.pod] = _Bound(dict(allocation.numa), allocation.exclusive_numa)
        elif slices or allocation.numa:
            pods[key] = _Pod(slices, dict(allocation.numa), groups if len(groups) > 1 else [])
    # A pod that waits for a GPU has it already, in that nobody else can get it.
    promised = sorted((pod, uuid) for uuid, pod in state.promised.items() if pod and pod in state.held_back)
    whole += [(owner_key(WHOLE_GPUS, pod), (uuid,)) for pod, uuid in promised]
    found = _Annotation(
        FORMAT,
        int(now),
        msgspec.Raw(msgspec.json.encode(_Machine(gpus, numa, machine.complete))),
        pods,
        whole,
        bound,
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
                f"its {BOOKS} annotation has format {version}, and this release reads {FORMAT}. "
                "Upgrade the scheduler"
            )
        found = msgspec.json.decode(text, type=_Annotation)
        machine = _machine(msgspec.json.decode(found.machine, type=_Machine))
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise NearfitError(f"its {BOOKS} annotation is malformed: {str(error)[:100]}") from None
    state = NodeState(
        machine,
        by_source(_allocations(found)),
        unaccounted=frozenset(found.unaccounted),
        unallocated_use=found.unbooked,
    )
    return Published(state, min(max(found.time, 0), LARGEST_QUANTITY))


def _allocations(found: _Annotation) -> Iterator[Allocation]:
    # The annotation does not name the containers that hold whole GPUs.
    whole: dict[Owner, list[DeviceShare]] = {}
    for key, gpus in found.whole:
        whole.setdefault(parse_owner(key, whole=True), []).append(DeviceShare.of_whole("", gpus))
    for key, pod in found.pods.items():
        source, uid = owner = parse_owner(key)
        shares = [DeviceShare(s.container, s.gpus, s.memory, s.percent) for s in pod.slices]
        groups = tuple(map(frozenset, pod.phases))
        yield Allocation(uid, (*shares, *whole.pop(owner, ())), pod.numa, groups, source=source)
    for (source, uid), shares in whole.items():
        yield Allocation(uid, tuple(shares), source=source)
    for uid, bound in found.qrm.items():
        yield Allocation(uid, numa=bound.numa, source=QRM, exclusive_numa=bound.exclusive)


def _machine(found: _Machine) -> Machine:
    uuids = [gpu.uuid for gpu in found.gpus]
    if len(set(uuids)) < len(uuids) or len({node.id for node in found.numa}) < len(found.numa):
        raise NearfitError(f"its {BOOKS} annotation is malformed: a GPU or a NUMA node is listed twice")
    return Machine(
        tuple(
            Gpu(
                g.uuid,
                g.index,
                g.allocatable,
                g.allocatable,
                g.numa,
                Pool.AUTO if g.auto else g.pool,
                g.name,
                cordoned=g.unavailable,
            )
            for g in found.gpus
        ),
        # A node with CPUs stays local to its GPUs even if all its memory is reserved, hence the extra byte.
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
