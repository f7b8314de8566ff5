"""A place for every pod of a unit, on as few nodes as will do, or for none."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from nearfit.model import names
from nearfit.model.allocation import Allocation
from nearfit.model.plan import Plan
from nearfit.model.units import PodUid
from nearfit.scheduler.framework.cluster import Cluster
from nearfit.scheduler.framework.effort import OutOfTime
from nearfit.scheduler.framework.framework import Attempt, Profile
from nearfit.scheduler.framework.nodes import View
from nearfit.scheduler.framework.plugins.resources import lack
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.framework.reasons import closest_reason
from nearfit.scheduler.framework.status import Status
from nearfit.scheduler.framework.table import Mask, Numbers, Table

# The arrays overrate a node whose NUMA memory is split badly. So many are passed over for a better one.
_MOST_DOUBTS = 16

Shunned = Mapping[Hashable, Collection[str]]
Proposal = Mapping[PodUid, tuple[str, Plan | None]]
"""By UID, the node and the plan."""


class Spot(NamedTuple):
    pod: Pod
    node: str
    allocation: Allocation | None


class NoRoom(NamedTuple):
    reason: str
    message: str


def size(pod: Pod) -> tuple[int, ...]:
    return pod.whole_gpus, pod.total(names.GPU_MEMORY), pod.total(names.NUMA_MEMORY), pod.cpu, pod.memory


def allowed(table: Table, pod: Pod, shunned: Shunned) -> Mask:
    avoided = shunned.get(pod.shape, ()) if shunned else ()
    return table.alive & ~table.mask([table.columns[name] for name in avoided if name in table.columns])


def plan(
    profile: Profile, cluster: Cluster, pods: Sequence[Pod], shunned: Shunned, among: Mask | None = None
) -> list[Spot] | NoRoom:
    try:
        return _plan(profile, cluster, pods, shunned, among)
    except OutOfTime as error:
        return NoRoom("Searching", str(error))


def _plan(
    profile: Profile, cluster: Cluster, pods: Sequence[Pod], shunned: Shunned, among: Mask | None
) -> list[Spot] | NoRoom:
    alike: dict[Hashable, list[Pod]] = {}
    for pod in sorted(pods, key=size, reverse=True):
        alike.setdefault(pod.shape, []).append(pod)
    with cluster.seen_by(*pods) as table:
        kinds = []
        for some in alike.values():
            attempt, mask = Attempt(profile, some[0], table, cluster.mix), allowed(table, some[0], shunned)
            if attempt.status.failed:
                return NoRoom("BadRequest", f"{some[0].name}: {attempt.status.message}")
            kinds.append(
                _Kind(some, attempt, mask := mask if among is None else mask & among, attempt.filter(mask))
            )
        if len(pods) == 1 and (choice := next(kinds[0].attempt.choices(kinds[0].feasible), None)):
            return [Spot(pods[0], table.view(choice.column).node.name, choice.allocation)]
        # The largest first. If they take the only place for another kind, the choosiest first.
        orders = [kinds, sorted(kinds, key=lambda kind: int(kind.feasible.sum()))]
        for order in orders[: 1 + any(a is not b for a, b in zip(*orders, strict=True))]:
            packing = _Packing(table)
            if (stuck := packing.take_all(order)) is None:
                return packing.spots
        assert stuck
        return packing.why_not(stuck, len(pods))


def check(
    profile: Profile, cluster: Cluster, pods: Sequence[Pod], proposal: Proposal, shunned: Shunned
) -> list[Spot] | None:
    """Someone else's plan against these books. A pod may move to another GPU of its node."""
    views, spots = dict[str, View](), []
    with cluster.seen_by(*pods) as table:
        for pod in sorted(pods, key=size, reverse=True):
            node, wish = proposal.get(pod.uid, ("", None))
            attempt = Attempt(profile, pod, table, cluster.mix)
            if node not in table.columns or node in shunned.get(pod.shape, ()) or attempt.status.failed:
                return None
            view, request = views.get(node) or table.view(table.columns[node]), attempt.cycle.request
            allocation = attempt.what_if(
                view, (), request and replace(request, options=replace(request.options, plan=wish))
            )
            if isinstance(allocation, Status):
                return None
            views[node] = view.plus(pod, allocation)
            spots.append(Spot(pod, node, allocation))
    return spots


class _Kind(NamedTuple):
    pods: list[Pod]
    attempt: Attempt
    allowed: Mask
    feasible: Mask


@dataclass
class _Packing:
    """The table stays as it is, so that each kind is filtered and scored only once."""

    table: Table
    views: dict[int, View] = field(default_factory=dict)
    spots: list[Spot] = field(default_factory=list)

    def take_all(self, kinds: Sequence[_Kind]) -> _Kind | None:
        """Returns the kind for which there was no room."""
        for at, kind in enumerate(kinds):
            if not self._take(kind, [pod for later in kinds[at + 1 :] for pod in later.pods]):
                return kind
        return None

    def _take(self, kind: _Kind, later: list[Pod]) -> bool:
        attempt, left, doubts = kind.attempt.copy(), list(kind.pods), _MOST_DOUBTS
        feasible = attempt.assume(
            [(pod, self.views[self.table.columns[node]]) for pod, node, _ in self.spots], kind.feasible
        )
        holds, scores = attempt.holds(feasible), np.zeros(len(self.table))
        columns, found = attempt.score(feasible)
        scores[columns] = found
        used = [column for column in self.views if feasible[column]]
        while left:
            wanted = np.minimum(holds, len(left))
            if is_used := bool(used):
                column = used.pop()
            else:
                bonus = 200 * self._takes_also(kind.pods[0], wanted, later) if later else 0
                if not wanted[column := int((1000 * wanted + bonus + scores).argmax())]:
                    return False
            view, spots = self._fill(attempt, column, left[: int(wanted[column])])
            if not is_used and 0 < len(spots) < wanted[column] and (doubts := doubts - 1) >= 0:
                holds[column] = len(spots)
                continue
            holds[column] = 0
            if spots:
                self.views[column], left = view, left[len(spots) :]
                self.spots += spots
                holds *= (feasible := attempt.assume([(spot.pod, view) for spot in spots], feasible))
        return True

    def _takes_also(self, pod: Pod, count: Numbers, later: list[Pod]) -> Mask:
        """Whether a node's totals would still hold the rest of the gang."""
        table, enough = self.table, self.table.alive
        frees = table.whole, table.free.sum(axis=0), table.host_all, table.cpu, table.memory
        for free, each, rest in zip(frees, size(pod), zip(*map(size, later), strict=True), strict=True):
            enough = enough & (free - count * each >= sum(rest))
        return enough

    def _fill(self, attempt: Attempt, column: int, pods: list[Pod]) -> tuple[View, list[Spot]]:
        view, spots, request = self.views.get(column) or self.table.view(column), [], attempt.cycle.request
        for pod in pods:
            if lack(pod, view):
                break
            allocation = attempt.settle(view, request and replace(request, pod=pod.uid), pod=pod)
            if isinstance(allocation, Status):
                break
            view = view.plus(pod, allocation)
            spots.append(Spot(pod, view.node.name, allocation))
        return view, spots

    def why_not(self, kind: _Kind, total: int) -> NoRoom:
        """It leaves what was placed in the table's draft."""
        placed = {spot.pod.uid for spot in self.spots}
        for view in self.views.values():
            self.table.put(view)
        attempt = kind.attempt.anew(next(pod for pod in kind.pods if pod.uid not in placed))
        why, most = (
            closest_reason(attempt, kind.allowed),
            int(attempt.holds(attempt.if_empty(), empty=True).sum()),
        )
        if total == 1:
            return NoRoom("WaitingForRoom" if most else "CanNeverFit", why)
        pod, count = attempt.cycle.pod, len(kind.pods)
        if most < count:
            is_cpu = pod.cpu and 0 < (self.table.cpu_total // pod.cpu)[attempt.if_empty()].sum() < count
            limit = (
                f"even empty, the nodes that it may use have {'CPU' if is_cpu else 'room'} for only {most}"
            )
            return NoRoom(
                "CanNeverFit", f"minMember cannot be met: {limit} of its {count} pods like {pod.name}; {why}"
            )
        return NoRoom(
            "WaitingForRoom",
            f"{len(placed)} of its {total} pods fit, and {attempt.cycle.pod.name} does not: {why}",
        )
