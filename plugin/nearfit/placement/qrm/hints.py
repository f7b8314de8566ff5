"""Topology hints: the sets of NUMA nodes on which a container's memory could go. Asking changes nothing."""

from dataclasses import replace
from typing import NamedTuple

from nearfit.model.allocation import SLICES, Allocation
from nearfit.model.qrm import Level, Role
from nearfit.model.request import NumaPolicy, PodRequest
from nearfit.model.state import NodeState
from nearfit.model.units import NumaId, in_gib, join_ids
from nearfit.placement.qrm.request import NoRoom, Request, Unsupported
from nearfit.placement.qrm.sets import Sets
from nearfit.placement.qrm.subsets import Subset, subsets
from nearfit.placement.search import find_allocation

# As in Katalyst, on a machine with more NUMA nodes than this, a hint has at most one node to spare.
_MANY_NODES = 16
_MOST_SEARCHES = 16


class Hints(NamedTuple):
    sets: list[Subset]
    preferred_size: int


def hints(state: NodeState, request: Request, slices: PodRequest | None = None) -> Hints | None:
    """None for no preference. `slices` is what the pod will ask of the device plugin, if that is known."""
    request.check(state)
    if request.is_left_alone:
        return None
    entry = request.entry
    if not request.holds_pod_charge(state):
        if entry.level is Level.SHARED and not entry.binding and entry.role is not Role.SIDECAR:
            _check_shared(state, request)
        return None
    held = request.held(state)
    if held and (request.resizing or held.quantity >= request.total):
        if held.quantity < request.total:
            require_room(state, request, frozenset(held.charges))
        return Hints([tuple(sorted(held.charges))], len(held.charges))
    if len(pin := _pin(state, request)) > 1:
        require_room(state, request, pin)
        return Hints([tuple(sorted(pin))], len(pin))
    room = _room(state, request)
    return _near_its_gpus(state, request, _fresh(state, request, room), room, slices)


def _pin(state: NodeState, request: Request) -> frozenset[NumaId]:
    """The nodes that the device plugin has charged the pod to."""
    return frozenset(state.of(SLICES)[request.pod].numa if request.pod in state.of(SLICES) else ())


def _room(state: NodeState, request: Request) -> dict[NumaId, int]:
    """The bytes that the pod could have on each node."""
    if state.unaccounted:
        raise NoRoom(f"every record of what pod {min(state.unaccounted)} holds was lost, so no room is known")
    others = request.others(state)
    taken = {node for pin in others.numa_pins.values() for node in pin} if request.entry.exclusive else ()
    pin = _pin(state, request)
    nodes = (node.id for node in state.machine.numa if node.has_host_memory and (not pin or node.id in pin))
    return {node: 0 if node in taken else others.numa_free[node] for node in nodes}


def require_room(state: NodeState, request: Request, nodes: frozenset[NumaId]) -> dict[NumaId, int]:
    """Returns the room on each node."""
    room, pin = _room(state, request), _pin(state, request)
    there = sum(room.get(node, 0) for node in nodes)
    if there < max(1, request.total):
        raise NoRoom(f"{_needs(request)}, and NUMA node {join_ids(nodes)} can give it {in_gib(there)}")
    # If the pod were bound to fewer nodes, it would take all of its pinned memory from those.
    if len(pin) > 1 and not (
        request.entry.exclusive and all(node in nodes and room.get(node) for node in pin)
    ):
        raise NoRoom(
            f"the pod is pinned to NUMA nodes {join_ids(pin)}, so it can be bound only to all of them, "
            'with "numa_exclusive": "true" and no other pod there'
        )
    return room


def _needs(request: Request) -> str:
    return f"the pod needs {in_gib(request.total)} GiB" + " on nodes of its own" * request.entry.exclusive


def _check_shared(state: NodeState, request: Request) -> None:
    """As in Katalyst, other unbound pods are not counted."""
    if _pin(state, request):
        return
    there = sum(state.numa_free[node] for node in Sets(state).shared)
    if request.total > there:
        raise NoRoom(f"{_needs(request)}, and the NUMA nodes with no bound pod have {in_gib(there)}")


def _fresh(state: NodeState, request: Request, room: dict[NumaId, int]) -> Hints:
    machine, exclusive = state.machine, request.entry.exclusive
    if not request.total:
        raise Unsupported("a pod that is bound to a NUMA node must ask for memory")
    largest = max((max(node.allocatable, state.numa_assigned[node.id]) for node in machine.numa), default=0)
    fewest = -(-request.total // max(1, largest))
    if fewest > 1 and not exclusive:
        raise NoRoom(
            f"{_needs(request)}, and the largest NUMA node offers {in_gib(largest)}. "
            'Only a pod with "numa_exclusive": "true" can span several.'
        )
    with_cpus = [node for node in machine.numa if node.cpus]
    per_socket, uneven = divmod(len(with_cpus), len({node.socket for node in with_cpus}) or 1)
    if uneven:
        raise Unsupported(
            f"this machine's {len(with_cpus)} NUMA nodes do not divide evenly among its sockets"
        )
    most = min(len(room), fewest + 1 if len(room) > _MANY_NODES else len(room)) if exclusive else 1
    if found := subsets(machine, room, request.total, range(fewest, most + 1), per_socket):
        return Hints(found, fewest)
    have = ", ".join(f"{in_gib(size)} on node {node}" for node, size in room.items() if size) or "nothing"
    raise NoRoom(f"{_needs(request)}, and no allowed set of NUMA nodes has that; it could have {have}")


def _near_its_gpus(
    state: NodeState, request: Request, found: Hints, room: dict[NumaId, int], slices: PodRequest | None
) -> Hints:
    """Drops hints that are far from every GPU with room, where the pod would wait forever, unless all are."""
    local_node, given = state.machine.local_node, frozenset(node for node, size in room.items() if size)
    if allocation := state.of(SLICES).get(request.pod):
        near = [nodes for nodes in found.sets if _is_near(state, allocation, given.intersection(nodes))]
    elif slices and slices.slices:
        strict = replace(slices, options=replace(slices.options, numa_policy=NumaPolicy.REQUIRED))
        view, verdicts, near = request.others(state), dict[frozenset[NumaId], bool](), []
        for nodes in found.sets:
            gets = given.intersection(nodes)
            key = gets.intersection(local_node.values()) or frozenset([min(gets)])
            if key not in verdicts and len(verdicts) < _MOST_SEARCHES:
                verdicts[key] = bool(find_allocation(view, replace(strict, fixed_nodes=gets)).allocation)
            near += [nodes] if verdicts.get(key) else []
    else:
        return found
    # The preferred size becomes the fewest nodes that reach the pod's GPUs.
    smallest = min(map(len, found.sets))
    return Hints(near, found.preferred_size + len(near[0]) - smallest) if near else found


def _is_near(state: NodeState, allocation: Allocation, nodes: frozenset[NumaId]) -> bool:
    return all(state.machine.local_node.get(uuid) in (*nodes, None) for uuid in allocation.loads)
