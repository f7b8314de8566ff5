"""The device lists: which IDs each resource has, and which of them are healthy.

A counted resource's IDs are interchangeable, so none belongs to a GPU. Health only keeps the count
right, and must never fall on an ID that a pod on a healthy GPU holds: the next kubelet restart would
fail that pod. Capacity that is taken through another resource leaves the list instead of turning unhealthy.
"""

from collections import Counter
from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from typing import NamedTuple

from nearfit.model import names
from nearfit.model.allocation import IDLE, SLICES, DeviceShare
from nearfit.model.errors import NearfitError
from nearfit.model.machine import Gpu, Machine, Pool
from nearfit.model.state import NodeState
from nearfit.model.units import GIB, MIB, WHOLE_PERCENT, GpuUuid, NumaId
from nearfit.node.frontends.deviceplugin.holders import Holders

LARGEST_LIST = 4 * MIB
"""The kubelet drops the stream if a message is longer than this."""


class Item(NamedTuple):
    healthy: bool
    numa: NumaId | None = None


_HEALTHY, _UNHEALTHY = Item(True), Item(False)


@dataclass(frozen=True, slots=True)
class DeviceList:
    items: Mapping[str, Item]
    contested: bool = False
    """Another plugin may own the resource's name, and a list from us would replace that plugin's."""
    withdrawn: Set[str] = frozenset()
    """IDs that are left out for now. A call may still name them, if it crossed this list on the way."""


def device_lists_for(state: NodeState, holders: Holders, *, whole_contested: bool) -> dict[str, DeviceList]:
    """A resource that this node has nothing of is left out."""
    lists = {resource: _counted(resource, state, holders) for resource in names.COUNTED_RESOURCES}
    lists[names.WHOLE_GPU] = whole_list(state, holders, contested=whole_contested)
    return {resource: found for resource, found in lists.items() if found.items or found.withdrawn}


def whole_list(state: NodeState, holders: Holders, *, contested: bool) -> DeviceList:
    # A GPU that has left the pool stays listed while it is held, or a kubelet restart would fail its pod.
    held = state.held_whole | holders.whole_ids()
    gpus = [gpu for gpu in state.machine.gpus if gpu.can_be_whole or gpu.uuid in held]
    sliced = {gpu.uuid for gpu in gpus if gpu.pool is Pool.AUTO and gpu.uuid in state.sliced}
    withdrawn = sliced.difference(held, holders.whole(holders.admitted))
    items: dict[str, Item] = {
        gpu.uuid: _whole(gpu, state.machine, is_held=gpu.uuid in held)
        for gpu in gpus
        if gpu.uuid not in withdrawn
    }
    return DeviceList(items, contested, withdrawn)


def _whole(gpu: Gpu, machine: Machine, *, is_held: bool) -> Item:
    healthy = not gpu.fault and (not gpu.cordoned or is_held)
    # The kubelet walks every subset of the nodes that devices name, so name only those with CPUs.
    has_cpus = any(node.id == gpu.numa and node.cpus for node in machine.numa)
    return Item(healthy, gpu.numa if has_cpus else machine.local_node[gpu.uuid])


def _units(resource: str, gpu: Gpu) -> int:
    # A container needs at least 1 GiB of each of its GPUs, so one count for each GiB is always enough.
    return WHOLE_PERCENT if resource == names.GPU_PERCENT else gpu.allocatable // GIB


def _taken_by_percent(state: NodeState, holders: Holders) -> Counter[GpuUuid]:
    """The GiB of each GPU that went with a percent alone, so that no ID of GPU memory stands for them."""
    taken = Counter[GpuUuid]()
    for pod, devices in holders.devices():
        alone = {name for name, held in devices.items() if names.GPU_MEMORY not in held.ids}
        if alone and (allocation := state.of(SLICES).get(pod)):
            rest = replace(
                allocation, devices=tuple(s for s in allocation.devices if s.container not in alone)
            )
            for uuid, load in allocation.loads.items():
                taken[uuid] += (load.memory - rest.loads.get(uuid, IDLE).memory) // GIB
    return taken


class _Sizes(NamedTuple):
    total: int
    usable: int
    """How many IDs can be served now."""
    withdrawn: int = 0
    """How many stand for capacity that is taken through another resource."""


def _sizes(resource: str, state: NodeState, holders: Holders) -> _Sizes:
    machine = state.machine
    if resource == names.NUMA_MEMORY:
        total = sum(node.allocatable // GIB for node in machine.numa)
        if not any(found.numa for found in state.all_allocations() if found.source != SLICES):
            return _Sizes(total, total)
        # It offers what other APIs have not taken. A pod's own IDs stand for what it has through both.
        pinned = state.by_node(allocation.numa for allocation in state.of(SLICES).values())
        left = sum((free + pinned[node]) // GIB for node, free in state.numa_free.items())
        return _Sizes(total, min(total, left))
    by_percent = _taken_by_percent(state, holders) if resource == names.GPU_MEMORY else Counter()
    total = usable = withdrawn = 0
    for gpu in (gpu for gpu in machine.gpus if gpu.can_be_sliced):
        units, is_whole = _units(resource, gpu), state.pool(gpu) is Pool.WHOLE
        taken = units if is_whole else min(units, by_percent[gpu.uuid])
        total, withdrawn = total + units, withdrawn + taken
        usable += 0 if gpu.unavailable else units - taken
    return _Sizes(total, usable, withdrawn)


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


def _counted(resource: str, state: NodeState, holders: Holders) -> DeviceList:
    total, usable, withdrawn = _sizes(resource, state, holders)
    _refuse_oversize(resource, total)
    on_healthy_gpus: set[str] = set()
    on_unhealthy_gpus: set[str] = set()
    # When only some of the other IDs can be healthy, a pod that is yet to start needs its own. Those of
    # an ended pod come last: a kubelet that has just restarted still counts them as taken.
    rank: dict[str, int] = {}
    admitted: set[str] = set()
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
                admitted.update(ids if pod in holders.admitted else ())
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
    offered = max(0, usable + on_cordoned - len(on_healthy_gpus))
    # A pod that was admitted keeps its IDs when a whole GPU takes their capacity, and waits for room.
    kept = [id_ for id_ in free[offered:] if id_ in admitted][:withdrawn]
    healthy = on_healthy_gpus.union(free[:offered], kept)
    spare = [id_ for id_ in reversed(free[offered:]) if id_ not in admitted]
    left_out = frozenset(spare[: withdrawn - len(kept)])
    every += sorted((on_healthy_gpus | on_unhealthy_gpus).difference(every))
    items = {id_: _HEALTHY if id_ in healthy else _UNHEALTHY for id_ in every if id_ not in left_out}
    return DeviceList(items, withdrawn=left_out)


def _out_of_use(resource: str, count: int, held: DeviceShare | None, machine: Machine) -> tuple[int, int]:
    """How many of a container's IDs stand for unhealthy GPUs, and how many for other unavailable ones."""
    if held is None or resource == names.NUMA_MEMORY:
        return 0, 0
    gpus = [machine.gpu.get(uuid) for uuid in held.gpus]
    unhealthy = sum(gpu is not None and bool(gpu.fault) for gpu in gpus)
    usable = sum(gpu is not None and gpu.can_be_sliced and not gpu.unavailable for gpu in gpus)
    each = count // len(gpus)
    return unhealthy * each, (len(gpus) - unhealthy - usable) * each
