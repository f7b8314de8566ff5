"""The device lists: which IDs each resource has, and which of them are healthy.

A counted resource's IDs are interchangeable, so none belongs to a GPU. Health only keeps the count
right, and must never fall on an ID that a pod on a healthy GPU holds: the next kubelet restart would
fail that pod.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from nearfit.kubelet.device_checkpoint import DeviceCheckpoint, PodDevices
from nearfit.model import names
from nearfit.model.allocation import SLICES, DeviceShare
from nearfit.model.errors import NearfitError
from nearfit.model.machine import Gpu, Links, Machine, Pool
from nearfit.model.state import NodeState
from nearfit.model.units import GIB, MIB, WHOLE_PERCENT, NumaId, PodUid

LARGEST_LIST = 4 * MIB
"""The kubelet drops the stream if a message is longer than this."""


class Item(NamedTuple):
    healthy: bool
    numa: NumaId | None = None


_HEALTHY, _UNHEALTHY = Item(True), Item(False)


@dataclass(frozen=True, slots=True)
class DeviceList:
    items: Mapping[str, Item]
    links: Links = field(default_factory=dict)
    contested: bool = False
    """Another plugin may own the resource's name, and a list from us would replace that plugin's."""


@dataclass(frozen=True, slots=True)
class Holders:
    """The pods in the kubelet's checkpoint, and which of them have or had a cgroup."""

    checkpoint: DeviceCheckpoint | None = None
    live: frozenset[PodUid] = frozenset()
    once_live: frozenset[PodUid] = frozenset()

    def updated(self, checkpoint: DeviceCheckpoint | None, cgroups: Iterable[PodUid] | None) -> "Holders":
        """What could not be read this time stays as it was."""
        checkpoint = checkpoint or self.checkpoint
        pods = frozenset(checkpoint.pods if checkpoint else ())
        live = pods.intersection(self.live if cgroups is None else cgroups)
        return Holders(checkpoint, live, live | (pods & self.once_live))

    def devices(self) -> Iterator[tuple[PodUid, PodDevices]]:
        if self.checkpoint:
            yield from ((pod, self.checkpoint.devices(pod)) for pod in self.checkpoint.pods)

    def whole_ids(self) -> set[str]:
        """The IDs of nvidia.com/gpu that live pods hold, including pods that wait for their GPU."""
        entries = self.checkpoint.uncounted if self.checkpoint else ()
        whole = (ids for pod, _, resource, ids in entries if resource == names.WHOLE_GPU and pod in self.live)
        return set().union(*whole)


def device_lists_for(state: NodeState, holders: Holders, *, whole_contested: bool) -> dict[str, DeviceList]:
    """A resource that this node has nothing of is left out."""
    lists = {}
    for resource in names.COUNTED_RESOURCES:
        if items := _counted(resource, state, holders):
            lists[resource] = DeviceList(items)
    # A GPU that has left the pool stays listed while it is held, or a kubelet restart would fail its pod.
    held = state.held_whole | holders.whole_ids()
    gpus = [gpu for gpu in state.machine.gpus if gpu.pool is Pool.WHOLE or gpu.uuid in held]
    if gpus:
        items = {gpu.uuid: _whole(gpu, state.machine, is_held=gpu.uuid in held) for gpu in gpus}
        lists[names.WHOLE_GPU] = DeviceList(items, state.machine.links, whole_contested)
    return lists


def _whole(gpu: Gpu, machine: Machine, *, is_held: bool) -> Item:
    healthy = not gpu.fault and (not gpu.cordoned or is_held)
    # The kubelet walks every subset of the nodes that devices name, so name only those with CPUs.
    has_cpus = any(node.id == gpu.numa and node.cpus for node in machine.numa)
    return Item(healthy, gpu.numa if has_cpus else machine.local_node[gpu.uuid])


def _units(resource: str, gpus: Iterable[Gpu]) -> int:
    # A container needs at least 1 GiB of each of its GPUs, so one count for each GiB is always enough.
    per_gpu = (WHOLE_PERCENT if resource == names.GPU_PERCENT else gpu.allocatable // GIB for gpu in gpus)
    return sum(per_gpu)


def _sizes(resource: str, state: NodeState) -> tuple[int, int]:
    """How many IDs the resource has, and how many of them can be served now."""
    machine = state.machine
    if resource == names.NUMA_MEMORY:
        total = sum(node.allocatable // GIB for node in machine.numa)
        if not any(found.numa for found in state.all_allocations() if found.source != SLICES):
            return total, total
        # It offers what other APIs have not taken. A pod's own IDs stand for what it has through both.
        pinned = state.by_node(allocation.numa for allocation in state.of(SLICES).values())
        return total, min(total, sum((free + pinned[node]) // GIB for node, free in state.numa_free.items()))
    pool = [gpu for gpu in machine.gpus if gpu.pool is Pool.SLICES]
    return _units(resource, pool), _units(resource, (gpu for gpu in pool if not gpu.unavailable))


def encoded_size(prefix: str, count: int) -> int:
    """The size in bytes of a list of this many IDs, at its longest: when all say "Unhealthy"."""
    digits = count + sum(count - 10**n for n in range(1, len(str(count))))
    return count * (6 + len(f"{prefix}-") + len("Unhealthy")) + digits


def _refuse_oversize(resource: str, total: int) -> None:
    prefix = names.ID_PREFIX[resource]
    if (size := encoded_size(prefix, total)) <= LARGEST_LIST:
        return
    unit = next(2**n for n in range(64) if encoded_size(prefix, total >> n) <= LARGEST_LIST)
    flag = "Raise --reserved-memory" if resource == names.NUMA_MEMORY else "Move GPUs to --whole-gpus"
    raise NearfitError(
        f"{resource} would list {total} IDs in {size} bytes, and the kubelet accepts {LARGEST_LIST}. "
        f"Units of {unit} GiB would fit, but the name fixes them at 1 GiB. {flag} to offer less."
    )


def _counted(resource: str, state: NodeState, holders: Holders) -> dict[str, Item]:
    total, usable = _sizes(resource, state)
    _refuse_oversize(resource, total)
    on_healthy_gpus: set[str] = set()
    on_unhealthy_gpus: set[str] = set()
    # When only some of the other IDs can be healthy, a pod that is yet to start needs its own. Those of
    # an ended pod come last: a kubelet that has just restarted still counts them as taken.
    rank: dict[str, int] = {}
    on_cordoned = 0
    for pod, devices in holders.devices():
        allocation = state.of(SLICES).get(pod)
        slices = {held.container: held for held in allocation.devices} if allocation else {}
        for container, held in devices.items():
            ids = sorted(held.ids.get(resource, ()))
            # Until the driver is up there are no free IDs, and a pod back from a reboot needs its own.
            expected = not state.machine.complete and not usable and pod not in holders.once_live
            if not allocation and pod not in holders.live and not expected:
                rank |= dict.fromkeys(ids, 1 if pod in holders.once_live else -1)
                continue
            unhealthy, cordoned = _out_of_use(resource, len(ids), slices.get(container), state.machine)
            on_unhealthy_gpus.update(ids[:unhealthy])
            on_cordoned += len(set(ids[unhealthy : unhealthy + cordoned]) - on_healthy_gpus)
            on_healthy_gpus.update(ids[unhealthy:])
    every = [f"{names.ID_PREFIX[resource]}-{number}" for number in range(total)]
    free = sorted(
        (id_ for id_ in every if id_ not in on_healthy_gpus and id_ not in on_unhealthy_gpus),
        key=lambda i: rank.get(i, 0),
    )
    healthy = on_healthy_gpus.union(free[: max(0, usable + on_cordoned - len(on_healthy_gpus))])
    every += sorted((on_healthy_gpus | on_unhealthy_gpus).difference(every))
    return {id_: _HEALTHY if id_ in healthy else _UNHEALTHY for id_ in every}


def _out_of_use(resource: str, count: int, held: DeviceShare | None, machine: Machine) -> tuple[int, int]:
    """How many of a container's IDs stand for unhealthy GPUs, and how many for other unavailable ones."""
    if held is None or resource == names.NUMA_MEMORY:
        return 0, 0
    gpus = [machine.gpu.get(uuid) for uuid in held.gpus]
    unhealthy = sum(gpu is not None and bool(gpu.fault) for gpu in gpus)
    usable = sum(gpu is not None and gpu.pool is Pool.SLICES and not gpu.unavailable for gpu in gpus)
    each = count // len(gpus)
    return unhealthy * each, (len(gpus) - unhealthy - usable) * each
