"""Allocating a container's memory. A refusal leaves the state, and any earlier allocation, unchanged."""

from dataclasses import replace
from typing import NamedTuple

from nearfit.model.allocation import QRM, Allocation
from nearfit.model.qrm import Entry, Level, Role, holder
from nearfit.model.state import NodeState
from nearfit.model.units import NumaId, PodUid, join_ids
from nearfit.placement.qrm.hints import require_room
from nearfit.placement.qrm.request import NoRoom, Request, Unsupported
from nearfit.placement.qrm.sets import entries_of

MOST_CONTAINERS = 4096


class Outcome(NamedTuple):
    allocation: Allocation | None
    """What the pod is to hold. None if that does not change."""
    entry: Entry | None
    """None if there is nothing to apply yet."""
    is_new: bool = True


def allocate(state: NodeState, request: Request) -> Outcome:
    request.check(state)
    if request.is_left_alone:
        return Outcome(None, None)
    entries, entry = entries_of(state, request.pod), request.entry
    stored, held = entries.get(request.container), holder(entries)
    if stored and stored.quantity >= entry.quantity and not request.resizing:
        return Outcome(None, stored, is_new=False)
    if stored:
        entry = replace(entry, knobs=entry.knobs | stored.knobs)
    if request.holds_pod_charge(state):
        entry = _bind(state, request, entry)
        if held and entry.role is Role.POD:
            return _store(
                state, request.pod, held[0], replace(held[1], quantity=entry.quantity, charges=entry.charges)
            )
    elif held and held[0] == request.container:
        raise Unsupported(
            "the container is bound, and its annotations no longer say so. Create the pod again."
        )
    elif entry.is_bound and not held:
        return Outcome(None, None)
    elif entry.is_bound or entry.level is not Level.SHARED:
        entry = replace(entry, quantity=0)
    return _store(state, request.pod, request.container, entry)


def _bind(state: NodeState, request: Request, entry: Entry) -> Entry:
    held, nodes = request.held(state), request.hint
    # In pod scope, the kubelet asks for each container afterwards, with no hint.
    follows_pod = held is not None and Role.POD in (held.role, entry.role)
    if held and follows_pod and held.quantity >= request.total and not request.resizing:
        return replace(entry, exclusive=held.exclusive, quantity=held.quantity, charges=held.charges)
    if held and (request.resizing or follows_pod):
        if nodes and not nodes >= held.charges.keys():
            raise Unsupported(
                f"the pod stays on NUMA node {join_ids(held.charges)}, which the hint leaves out"
            )
        nodes = frozenset(held.charges)
    if not nodes:
        raise Unsupported(
            "a bound pod needs a hint. Give the caller a topology policy other than none, "
            "and in pod scope give the pod a memory limit."
        )
    if len(nodes) > 1 and not entry.exclusive:
        raise Unsupported(
            f'the hint has nodes {join_ids(nodes)}, and only a "numa_exclusive" pod can span several'
        )
    if held and request.resizing and request.total <= held.quantity and entry.exclusive == held.exclusive:
        # Shrinking is allowed even on a node that holds more than it has.
        room: dict[NumaId, int] = held.charges
    else:
        room = require_room(state, request, nodes)
    charges = {
        node: room[node] if entry.exclusive else request.total
        for node in sorted(nodes)
        if room.get(node) or len(nodes) == 1
    }
    return replace(entry, quantity=sum(charges.values()), charges=charges)


def _store(state: NodeState, pod: PodUid, container: str, entry: Entry) -> Outcome:
    before = entries_of(state, pod)
    # A pod-scope entry is dropped once a container's entry has taken over whatever it held.
    kept = {n: e for n, e in before.items() if e.role is not Role.POD or (e.charges and not entry.charges)}
    if (entries := kept | {container: entry}) == before:
        return Outcome(None, entry)
    if (
        len(entries) > len(before)
        and sum(len(found.qrm) for found in state.of(QRM).values()) >= MOST_CONTAINERS
    ):
        raise NoRoom(
            f"QRM has {MOST_CONTAINERS} containers, which is the limit. The caller must remove pods."
        )
    return Outcome(Allocation.of_qrm(pod, entries), entry)
