"""The stored form of the node's state. docs/checkpoint.md describes it. A change here is a new format."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import msgspec

from nearfit.formats import checkpoint_qrm
from nearfit.formats.owners import PLAIN_SOURCES, owner_key, parse_owner
from nearfit.model.allocation import QRM, Allocation, DeviceShare, Owner
from nearfit.model.errors import NearfitError, quote
from nearfit.model.machine import Gpu, Machine, NumaNode, Pool
from nearfit.model.state import NodeState, by_source
from nearfit.model.units import GpuUuid, NumaId, PodUid

FORMAT = 1
POLICY = "gpu-local"

_BLANK = b"0" * 64
_CHECKSUM = re.compile(rb'"checksum":"sha256:([0-9a-f]{64})"')

_Amount = Annotated[int, msgspec.Meta(ge=0)]


class Damaged(NearfitError):
    """The file can be set aside, and the state rebuilt."""


class NotOurs(NearfitError):
    """The file may be intact, but only another release can read its allocations."""


class _Numa(msgspec.Struct):
    id: NumaId
    total: _Amount
    hugepages: _Amount
    reserved: _Amount
    allocatable: _Amount
    allocated: _Amount
    free: _Amount
    pods: dict[str, _Amount]


class _Grant(msgspec.Struct, gc=False):
    pod_uid: str
    container: str
    memory: _Amount
    percent: _Amount
    whole: bool


class _Gpu(msgspec.Struct, omit_defaults=True):
    uuid: GpuUuid
    index: int
    name: str
    numa: NumaId | None
    pool: Pool
    memory: _Amount | None
    allocatable: _Amount
    fault: str
    withheld: str
    grants: list[_Grant]
    incident: str = ""
    auto: bool = False
    """Its pool is written as `slices`, because an older release knows no other name for it."""


class _Pod(msgspec.Struct, gc=False):
    boot_id: str
    phases: Sequence[Sequence[str]]


class _Waiter(msgspec.Struct):
    pod_uid: PodUid
    reason: str


class _Header(msgspec.Struct):
    version: int
    policy: object = None


class _File(msgspec.Struct, omit_defaults=True):
    version: int
    policy: str
    checksum: str
    numa: list[_Numa]
    gpus: list[_Gpu]
    pods: dict[str, _Pod]
    waiting: list[_Waiter]
    unaccounted: list[PodUid]
    boot_id: str = ""
    qrm: checkpoint_qrm.Stored = {}
    imported: str = ""
    whole_contested: bool = False


def encode(state: NodeState) -> bytes:
    # A pod with both whole GPUs and slices has one record, which is that of its slices.
    owned: dict[Any, Allocation] = {}
    for source, found in reversed(list(state.allocations.items())):
        if source != QRM:
            owned |= (
                found if source in PLAIN_SOURCES else {owner_key(source, uid): a for uid, a in found.items()}
            )
    pods = {key: _Pod(found.boot_id, found.sorted_groups) for key, found in owned.items()}
    file = _File(
        FORMAT,
        POLICY,
        f"sha256:{_BLANK.decode()}",
        _numa_records(state, owned),
        _gpu_records(state),
        pods,
        [_Waiter(pod, reason) for pod, reason in state.waiting.items()],
        sorted(state.unaccounted),
        state.boot_id,
        checkpoint_qrm.store(state.of(QRM)),
        state.imported,
        state.whole_contested,
    )
    blank = msgspec.json.encode(file) + b"\n"
    return blank.replace(_BLANK, hashlib.sha256(blank).hexdigest().encode(), 1)


def _numa_records(state: NodeState, owned: Mapping[str, Allocation]) -> list[_Numa]:
    records = []
    for id_, allocated in state.numa_assigned.items():
        node = state.machine.node.get(id_) or NumaNode(id_, 0, frozenset())
        pods = {key: found.numa[id_] for key, found in owned.items() if id_ in found.numa}
        sizes = (node.total, node.hugepages, node.reserved, node.allocatable)
        records.append(_Numa(id_, *sizes, allocated, state.numa_free.get(id_, 0), pods))
    return records


def _gpu_records(state: NodeState) -> list[_Gpu]:
    grants = defaultdict[GpuUuid, list[_Grant]](list, {uuid: [] for uuid in state.machine.gpu})
    for source, pod, container, uuid, memory, percent, whole in state.container_gpus():
        key = pod if source in PLAIN_SOURCES else owner_key(source, pod)
        grants[uuid].append(_Grant(key, container, memory, percent, whole))
    gpus = (state.machine.gpu.get(uuid) or Gpu(uuid, -1, None, 0, pool=Pool.NONE) for uuid in grants)
    return [
        _Gpu(
            g.uuid,
            g.index,
            g.name,
            g.numa,
            Pool.SLICES if g.pool is Pool.AUTO else g.pool,
            g.memory,
            g.allocatable,
            g.fault,
            g.cordoned,
            grants[g.uuid],
            g.incident,
            g.pool is Pool.AUTO,
        )
        for g in gpus
    ]


def decode(content: bytes) -> NodeState:
    """The machine in the result is as it was last seen. It will do for a report, but not for placement."""
    try:
        header = msgspec.json.decode(content, type=_Header)
        # This comes before the checksum, which a newer format may compute in another way.
        if header.version > FORMAT:
            raise NotOurs(f"it has format {header.version}, but this release reads up to {FORMAT}")
        _verify(content)
        if header.policy != POLICY:
            raise NotOurs(f"it has the policy {quote(str(header.policy))}, but this release has {POLICY!r}")
        return _state(msgspec.json.decode(content, type=_File))
    except (msgspec.DecodeError, UnicodeError, RecursionError, KeyError) as error:
        raise Damaged(f"it is malformed ({error})" if content else "it is empty") from None


def _verify(content: bytes) -> None:
    checksum = _CHECKSUM.search(content)
    if checksum is None:
        raise Damaged("it has no checksum")
    blank = content[: checksum.start(1)] + _BLANK + content[checksum.end(1) :]
    if hashlib.sha256(blank).hexdigest().encode() != checksum[1]:
        raise Damaged("its checksum does not match")


def _state(file: _File) -> NodeState:
    allocations = by_source([*_allocations(file), *checkpoint_qrm.restore(file.qrm)])
    waiting = {waiter.pod_uid: waiter.reason for waiter in file.waiting}
    return NodeState(
        _machine(file),
        allocations,
        waiting,
        frozenset(file.unaccounted),
        file.boot_id,
        file.imported,
        whole_contested=file.whole_contested,
    )


def _allocations(file: _File) -> Iterator[Allocation]:
    held: dict[tuple[str, str], tuple[_Grant, list[GpuUuid]]] = {}
    # A container's GPUs are in the order in which `encode` lists them: by index, with unknown ones last.
    for gpu in sorted(file.gpus, key=lambda gpu: (gpu.index < 0, gpu.index)):
        for grant in gpu.grants:
            held.setdefault((grant.pod_uid, grant.container), (grant, []))[1].append(gpu.uuid)
    devices = defaultdict[Owner, list[DeviceShare]](list)
    for (key, container), (grant, gpus) in held.items():
        share = DeviceShare(container, tuple(gpus), grant.memory, grant.percent)
        devices[parse_owner(key, whole=grant.whole)].append(
            DeviceShare.of_whole(container, sorted(gpus)) if grant.whole else share
        )
    numa = defaultdict[Owner, dict[NumaId, int]](dict)
    for node in file.numa:
        for key, size in node.pods.items():
            numa[parse_owner(key)][node.id] = size
    for owner in {**devices, **numa}:
        pod = file.pods[owner_key(*owner)]
        groups = tuple(map(frozenset, pod.phases))
        yield Allocation(owner.uid, tuple(devices[owner]), numa[owner], groups, pod.boot_id, owner.source)


def _machine(file: _File) -> Machine:
    gpus = (
        Gpu(
            g.uuid,
            g.index,
            g.memory,
            g.allocatable,
            g.numa,
            Pool.AUTO if g.auto else g.pool,
            g.name,
            None,
            g.fault,
            g.withheld,
            True,
            g.incident,
        )
        for g in file.gpus
        if g.index >= 0
    )
    # CPUs are not stored. A node that offered or reserved memory had some, which is all a report needs.
    nodes = (
        NumaNode(
            n.id, n.total, frozenset({0} if n.allocatable or n.reserved else ()), n.hugepages, n.reserved
        )
        for n in file.numa
    )
    return Machine(tuple(gpus), tuple(nodes))
