"""Searches for the fewest pods whose eviction frees what a placement lacks."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence

from nearfit.model.allocation import SLICES, Allocation, Load
from nearfit.model.units import WHOLE_PERCENT, GpuUuid
from nearfit.scheduler.framework.node_info import NodeInfo
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.framework.victims import victim_cost

Amounts = Mapping[Hashable, int]

_MOST_STEPS = 2000


def resources_held(info: NodeInfo, pod: Pod, allocation: Allocation | None = None) -> Counter[Hashable]:
    """Returns what the pod holds on the node, or would hold with this allocation."""
    held: Counter[Hashable] = Counter(
        {"cpu": pod.cpu, "memory": pod.memory, "pods": 1, "whole": pod.whole_gpus}
    )
    held.update({("other", name): size for name, size in pod.other_resources})
    pin = allocation.numa if allocation else info.state.numa_pins.get(pod.uid, {})
    for node, size in pin.items():
        held["numa", node] = size
    for uuid, load in _loads(info, allocation or info.allocation_of(pod)).items():
        held["gib", uuid], held["percent", uuid] = load.memory, load.percent
        held["tenant", uuid], held["exclusive", uuid] = 1, load.exclusive
    return held


def _loads(info: NodeInfo, allocation: Allocation | None) -> Mapping[GpuUuid, Load]:
    """In one pool, a whole GPU is like a slice that fills it. Elsewhere only their number matters."""
    if allocation is None:
        return {}
    gpus = info.state.machine.gpu
    whole = (gpus[uuid] for uuid in allocation.whole_gpus if uuid in gpus and info.node.has_one_pool)
    return {**allocation.loads, **{gpu.uuid: Load.of_slice(gpu.allocatable, WHOLE_PERCENT) for gpu in whole}}


def shortfall(info: NodeInfo, pod: Pod, allocation: Allocation | None) -> Amounts:
    state, need = info.state, resources_held(info, pod, allocation)
    free = dict[Hashable, int](info.free._asdict().items())
    if info.node.has_one_pool:
        del free["whole"]
    free |= {
        ("numa", id_): state.machine.node[id_].allocatable - state.numa_assigned[id_]
        for id_ in state.numa_free
    }
    free |= {("other", name): size for name, size in info.other_resources_free.items()}
    short = {key: need[key] - size for key, size in free.items() if need[key] > max(0, size)}
    for uuid, wanted in _loads(info, allocation).items():
        # Memory in use beyond the allocations does not keep a GPU from being given whole.
        load = state.allocated(uuid) if allocation and uuid in allocation.whole_gpus else state.load(uuid)
        short["gib", uuid] = load.memory + wanted.memory - state.machine.gpu[uuid].allocatable
        short["percent", uuid] = load.percent + wanted.percent - WHOLE_PERCENT
        short["exclusive", uuid] = load.exclusive
        short["tenant", uuid] = wanted.exclusive * sum(
            uuid in other.loads for other in state.of(SLICES).values()
        )
    return {key: size for key, size in short.items() if size > 0}


def fewest(
    short: Amounts,
    pods: Sequence[tuple[Pod, Amounts]],
    with_collateral: Callable[[list[Pod]], list[Pod] | None],
) -> list[Pod] | None:
    """Returns the fewest victims, including collateral ones. The lowest cost breaks a tie.

    If the search runs out of steps, it returns the best set so far.
    """
    keys = list(short)
    rows = [(pod, tuple(min(held.get(key, 0), short[key]) for key in keys)) for pod, held in pods]
    rows = sorted(
        (row for row in rows if any(row[1])),
        key=lambda row: (
            -sum(g / short[k] for g, k in zip(row[1], keys, strict=True)),
            victim_cost([row[0]]),
        ),
    )
    # For the rows from each index on: the most of each resource that one pod frees, and their total.
    most, rest = [(0,) * len(keys)], [(0,) * len(keys)]
    for _, gives in reversed(rows):
        most.insert(0, tuple(map(max, most[0], gives)))
        rest.insert(0, tuple(map(int.__add__, rest[0], gives)))
    best: list[Pod] | None = None
    stack, steps = [(0, list[Pod](), list[Pod](), tuple(short.values()))], 0
    while stack and (steps := steps + 1) <= _MOST_STEPS:
        at, chosen, lost, left = stack.pop()
        if max(left, default=0) <= 0:
            best = (
                lost
                if best is None or (len(lost), victim_cost(lost)) < (len(best), victim_cost(best))
                else best
            )
        elif all(need <= there for need, there in zip(left, rest[at], strict=True)):
            least = len(chosen) + max(
                -(-need // one) for need, one in zip(left, most[at], strict=True) if need > 0
            )
            if best is None or least <= len(best):
                pod, gives = rows[at]
                stack.append((at + 1, chosen, lost, left))
                if any(need > 0 and g for need, g in zip(left, gives, strict=True)) and (
                    more := with_collateral([*chosen, pod])
                ):
                    stack.append((at + 1, [*chosen, pod], more, tuple(map(int.__sub__, left, gives))))
    return best
