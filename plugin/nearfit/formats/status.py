"""The node's state as `nearfit status -o json` prints it. The field names are public."""

from collections.abc import Mapping, Sequence

import msgspec

from nearfit.model.allocation import QRM
from nearfit.model.limits import InForce
from nearfit.model.pod_names import Names, PodName
from nearfit.model.state import NodeState
from nearfit.model.units import GpuUuid, NumaId, PodUid
from nearfit.placement.qrm.sets import Sets, entries_of


class GpuRow(msgspec.Struct):
    uuid: GpuUuid
    index: int
    numa: NumaId | None
    memory_bytes: int | None
    allocatable_bytes: int
    assigned_bytes: int
    assigned_percent: int
    healthy: bool
    name: str
    pool: str
    memory_numa: NumaId | None
    local: bool
    unavailable: str
    unbooked_bytes: int = 0


class NumaRow(msgspec.Struct):
    id: NumaId
    allocatable_bytes: int
    assigned_bytes: int
    total_bytes: int


class PodRow(msgspec.Struct):
    pod_uid: PodUid
    namespace: str
    pod: str


class Share(msgspec.Struct):
    uuid: GpuUuid
    memory_bytes: int
    percent: int


class GrantRow(PodRow):
    container: str
    whole: bool
    gpus: list[Share]
    limits: InForce | None = None


class PinRow(PodRow):
    numa: dict[NumaId, int]


class WaitingRow(PodRow):
    reason: str


class QrmRow(PodRow):
    container: str
    qos_level: str
    numa_binding: bool
    numa_exclusive: bool
    numa_nodes: list[NumaId]
    quantity_bytes: int


class Report(msgspec.Struct):
    gpus: list[GpuRow]
    numa: list[NumaRow]
    grants: list[GrantRow]
    pins: list[PinRow]
    waiting: list[WaitingRow]
    warnings: list[str]
    live: bool
    """False when it was read from the checkpoint, because the plugin is not running."""
    qrm: list[QrmRow] = []


def report(
    state: NodeState, names: Names, warnings: Sequence[str], limits: Mapping[tuple[str, str], InForce] | None
) -> Report:
    """`limits` is by pod UID and container, and None if the plugin is not running."""

    def pod(uid: PodUid) -> tuple[PodUid, str, str]:
        told = (PodName(entry.namespace, entry.pod_name) for entry in entries_of(state, uid).values())
        return uid, *(names.pods.get(uid) or next(told, PodName()))

    machine, sets = state.machine, Sets(state)
    gpus = [
        GpuRow(
            uuid=gpu.uuid,
            index=gpu.index,
            numa=gpu.numa,
            memory_bytes=gpu.memory,
            allocatable_bytes=gpu.allocatable,
            assigned_bytes=state.allocated(gpu.uuid).memory,
            assigned_percent=state.allocated(gpu.uuid).percent,
            healthy=not gpu.fault,
            name=gpu.name,
            pool=state.pool(gpu).value,
            memory_numa=machine.local_node[gpu.uuid],
            local=machine.is_local(gpu),
            unavailable=gpu.unavailable,
            unbooked_bytes=state.unallocated_use.get(gpu.uuid, 0),
        )
        for gpu in machine.gpus
    ]
    grants: dict[tuple[PodUid, str], GrantRow] = {}
    for held in sorted(state.container_gpus(), key=lambda held: (held.pod, held.container)):
        row = grants.setdefault(
            (held.pod, held.container), GrantRow(*pod(held.pod), held.container, held.whole, [])
        )
        row.limits = limits.get((held.pod, held.container)) if limits else None
        row.gpus.append(Share(held.gpu, held.memory, held.percent))
    return Report(
        gpus,
        [
            NumaRow(node.id, node.allocatable, state.numa_assigned[node.id], node.total)
            for node in machine.numa
        ],
        list(grants.values()),
        [PinRow(*pod(uid), dict(sorted(pin.items()))) for uid, pin in sorted(state.numa_pins.items())],
        [WaitingRow(*pod(uid), reason) for uid, reason in state.all_waiting.items()],
        list(warnings),
        limits is not None,
        [
            QrmRow(
                *pod(uid), name, e.level.value, e.binding, e.exclusive, sorted(sets.of(uid, e)), e.quantity
            )
            for uid, allocation in sorted(state.of(QRM).items())
            for name, e in sorted(allocation.qrm.items())
        ],
    )
