"""On which NUMA nodes a pod's host memory goes, once its GPUs are chosen."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from nearfit.model.request import GpuPolicy, PodRequest
from nearfit.model.state import NodeState
from nearfit.model.units import GIB, GpuUuid, NumaId

Pin = dict[NumaId, int]


def allocate_memory(
    state: NodeState, request: PodRequest, gpus: Collection[GpuUuid], *, strict: bool
) -> Pin | None:
    """With `strict`, only memory near the GPUs will do; a pod with no GPU gets a single node."""
    need, free = request.host_memory, state.numa_free
    if not need:
        return {}
    if request.fixed_nodes:
        return _divide(need, dict.fromkeys(request.fixed_nodes, 1), free)
    local_nodes = [state.machine.local_node.get(uuid) for uuid in {*gpus, *request.whole_gpus}]
    known = Counter(local_node for local_node in local_nodes if local_node is not None)
    if known and _each_gives_enough(need, known, free) and (pin := _divide(need, known, free)):
        return pin
    # No memory is known to be local to a GPU whose NUMA node is unknown, so its pod need not wait.
    if strict and local_nodes and None not in local_nodes:
        return None
    nearest = _nearest_first(state, request, known or request.cpu_nodes)
    for node in nearest:
        if free[node] >= need:
            return {node: need}
    if strict and not local_nodes:
        return None
    if not known and nearest:
        nearest = _nearest_first(state, request, [max(nearest, key=free.__getitem__)])
    return _fill(need, nearest, free)


def least_share(need: int, gpus_here: int, gpus: int) -> int:
    """Half of what an even division would put on a node.

    The kernel fills a process's own node first, whatever was allocated. A pin to a nearly full node would
    take the memory of the pods already there.
    """
    return -(-need * gpus_here // (2 * gpus))


def _each_gives_enough(need: int, local_nodes: Counter[NumaId], free: Mapping[NumaId, int]) -> bool:
    return all(
        free[local_node] >= least_share(need, count, local_nodes.total())
        for local_node, count in local_nodes.items()
    )


def usable_free_memory(state: NodeState) -> dict[NumaId, int]:
    """The free memory of each NUMA node that has at least 1 GiB free."""
    return {node: size for node, size in state.numa_free.items() if size >= GIB}


def remoteness(state: NodeState, gpus: Collection[GpuUuid], pin: Pin) -> int:
    """How far the pin's farthest node is from the GPUs; 0 when all of it is local."""
    local_nodes = {local_node for uuid in gpus if (local_node := state.machine.local_node[uuid]) is not None}
    return max((_distance(state, local_nodes, node) for node in pin), default=0)


def _distance(state: NodeState, origins: Collection[NumaId], node: NumaId) -> int:
    return min((state.machine.node[origin].distance(node) for origin in origins), default=0)


def _nearest_first(state: NodeState, request: PodRequest, origins: Collection[NumaId]) -> list[NumaId]:
    sign = 1 if request.options.gpu_policy is GpuPolicy.PACK else -1
    free, planned = usable_free_memory(state), request.options.plan.numa if request.options.plan else {}
    return sorted(
        free, key=lambda node: (_distance(state, origins, node), node not in planned, sign * free[node], node)
    )


def _divide(need: int, weights: Mapping[NumaId, int], free: Mapping[NumaId, int]) -> Pin | None:
    """Divides in proportion to the weights. What one node cannot hold goes to the others."""
    pin = {}
    weight_left = sum(weights.values())
    for node in sorted(weights, key=lambda node: (free.get(node, 0) / weights[node], node)):
        share = min(free.get(node, 0), -(-need * weights[node] // weight_left))
        if share:
            pin[node] = share
        need -= share
        weight_left -= weights[node]
    return None if need else pin


def _fill(need: int, nodes: Sequence[NumaId], free: Mapping[NumaId, int]) -> Pin | None:
    pin = {}
    for node in nodes:
        pin[node] = min(need, free[node])
        need -= pin[node]
        if not need:
            return pin
    return None
